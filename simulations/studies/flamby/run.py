"""Runs FLamby's methods on five seeds, and writes each run's accuracy to results.csv."""

import argparse
from pathlib import Path

import pandas as pd

import federated_opt as fo

FOLDER = Path(__file__).parent
SEEDS = range(42, 47)
ADAPTIVE = {"server.learning_rate": 0.01, "server.beta_2": 0.999, "server.tau": 1e-8}
METHODS = {
    "FedAvg": {},
    "FedProx": {"client.proximal.mu": 0.01},
    "SCAFFOLD": {"algorithm.name": "scaffold"},
    "FedAdam": {"server.optimizer": "fed_adam", "client.learning_rate": 0.01, **ADAPTIVE},
    "FedYogi": {"server.optimizer": "fed_yogi", "client.learning_rate": 0.003162, **ADAPTIVE},
    "FedAvg before fine-tuning": {"client.learning_rate": 0.003162},
    "FedAvg after fine-tuning": {"client.learning_rate": 0.003162, "fine_tune.steps": 100},
}


def accuracy(method: str, seed: int) -> float:
    """Returns FLamby's figure, the plain mean of the hospitals' final test accuracies."""
    overrides = {**METHODS[method], "seed": seed}
    result = fo.simulation.run(FOLDER / "experiment.toml", overrides=overrides)
    column = "fine_tuned_test_accuracy" if "fine_tune.steps" in overrides else "test_accuracy"
    return float(pd.DataFrame(result.clients)[column].mean())


def main() -> None:
    """Writes a row for each method and seed."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    fo.simulation.tune_process()
    rows = [(method, seed, accuracy(method, seed)) for method in METHODS for seed in SEEDS]
    results = pd.DataFrame(rows, columns=["method", "seed", "accuracy"])
    results.to_csv(FOLDER / "results.csv", index=False, float_format="%.4f")
    print(results.groupby("method", sort=False)["accuracy"].agg(["mean", "std"]))


if __name__ == "__main__":
    main()
