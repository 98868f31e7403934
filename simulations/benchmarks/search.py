"""Compares a budgeted sweep with a full grid of rates, and with other samplers on its budget."""

import logging
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

import federated_opt as fo

DATA = Path(__file__).parents[1] / "data"
GRID_POINTS = 10
TASKS: dict[str, dict[str, Any]] = {
    "digits": {
        "rounds": 30,
        "data": {"partition": "dirichlet", "clients": 30, "alpha": 0.3},
    },
    "digits_fedadam": {
        "rounds": 30,
        "data": {"partition": "dirichlet", "clients": 30, "alpha": 0.3},
        "server": {"optimizer": "fed_adam"},
    },
    "heart_disease": {
        "rounds": 30,
        "data": {
            "source": "csv",
            "path": str(DATA / "heart_disease.csv"),
            "label": "num",
            "threshold": 0,
            "client": "hospital",
        },
        "model": {"name": "linear"},
    },
    "parkinsons": {
        "rounds": 30,
        "data": {
            "source": "csv",
            "path": str(DATA / "parkinsons_telemonitoring.csv"),
            "label": "total_UPDRS",
            "drop": ["motor_UPDRS"],
            "client": "subject#",
            "task": "regression",
        },
        "model": {"units": 32},
        "server": {"optimizer": "fed_yogi"},
    },
}

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "The tasks to run.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "How many seeds.", lower_bound=1)
_FIRST_SEED = flags.DEFINE_integer("first_seed", 0, "The first of them.", lower_bound=0)


def best_loss(task: dict[str, Any], seed: int, points: int | None = None, **sweep: Any) -> float:
    """Returns the lowest validation loss of a sweep over the two rates' declared ranges."""
    space, grid = {}, {"points": points} if points else {}
    for role in ("client", "server"):
        rule = fo.list_optimizers()[task.get(role, {}).get("optimizer", "sgdm")]
        low, high = rule["keywords"]["learning_rate"]["search"][role]
        space[f"{role}.learning_rate"] = {"low": low, "high": high, "log": True, **grid}
    result = fo.sweep.run(
        {**task, "seed": seed, "sweep": {"metric": "loss", "space": space, **sweep}}
    )
    return result.winners[0]["score"] if result.winners else float("inf")


def main(argv: Sequence[str]) -> None:
    """Prints, for each task, the median over seeds of the loss found over the grid's best."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    logging.getLogger("federated_opt").setLevel(logging.ERROR)
    seeds = range(_FIRST_SEED.value, _FIRST_SEED.value + _SEEDS.value)
    print("| Task | Grid's loss | Share of its rounds | Budgeted | TPE | Random |")
    for name in _TASKS.value:
        task = TASKS[name]
        grids = [best_loss(task, seed, GRID_POINTS) for seed in seeds]
        for part in (5, 10):
            budget, cells = GRID_POINTS**2 * task["rounds"] // part, []
            for sampler in ("gp", "tpe", "random"):
                found = [best_loss(task, seed, sampler=sampler, budget=budget) for seed in seeds]
                ratios = [ours / grid for ours, grid in zip(found, grids, strict=True)]
                cells.append(f"{statistics.median(ratios):.3f}")
            start = f"| {name} | {statistics.median(grids):.3f} | 1/{part} |"
            print(start, " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    fo.simulation.tune_process()  # Importing TensorFlow 2.14 inside `app.run` breaks Keras.
    app.run(main)
