"""Tries rules at rates far to both sides of their declared ranges, in both roles.

For each task it writes the best rate and its validation loss. The other role runs plain SGD.
Prodigy and DoG start from a distance of 0.01.
"""

import argparse
import csv
import sys

import federated_opt as fo

TASKS = {
    "digits": {"data": {"partition": "dirichlet", "clients": 30, "alpha": 0.3}},
    "heart_disease": "simulations/heart_disease.toml",
    "fashion_mnist": {
        "clients_per_round": 5,
        "data": {"source": "fashion_mnist", "partition": "dirichlet", "clients": 200, "alpha": 0.5},
    },
}
RATES = [float(f"{digit}e{power}") for power in range(-6, 4) for digit in (1, 3)]
MARGIN = 12  # The rates reach this factor past each end of the range.
# With its default, a rule that finds its own rate has hardly started when a short run ends.
FIRST_DISTANCES = {"prodigy": "initial_distance", "dog": "initial_relative_distance"}


def best_trial(task: str, role: str, rule: str, low: float, high: float, more: dict) -> dict:
    """Returns the trial with the lowest validation loss."""
    rates = [rate for rate in RATES if low / MARGIN <= rate <= high * MARGIN]
    overrides = {
        "rounds": 50,
        "eval_every": 5,
        "sweep.metric": "loss",
        "sweep.confirm_seeds": 1,
        "sweep.finalists": 1,
        "sweep.space": {f"{role}.optimizer": [rule], f"{role}.learning_rate": rates},
        **more,
    }
    if rule in FIRST_DISTANCES:
        overrides[f"{role}.{FIRST_DISTANCES[rule]}"] = 1e-2
    trials = fo.sweep.run(TASKS[task], overrides=overrides).trials
    return min((t for t in trials if t["status"] == "completed"), key=lambda t: t["score"])


def main() -> None:
    """Writes a row for each rule, role and task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="+")
    parser.add_argument("--fashion", help="the folder of Fashion-MNIST's IDX files")
    arguments = parser.parse_args()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["optimizer", "role", "task", "best_rate", "validation_loss"])
    for rule in arguments.rules:
        ranges = fo.list_optimizers()[rule]["keywords"]["learning_rate"]["search"]
        for role, (low, high) in ranges.items():
            for task in TASKS:
                has_path = task == "fashion_mnist" and arguments.fashion
                more = {"data.path": arguments.fashion} if has_path else {}
                best = best_trial(task, role, rule, low, high, more)
                rate = best[f"{role}.learning_rate"]
                writer.writerow([rule, role, task, rate, f"{best['score']:.3f}"])
                sys.stdout.flush()


if __name__ == "__main__":
    main()
