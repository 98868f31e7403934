"""Compares one run of `auto` with tuned and untuned methods, and adds each run to curves.csv.

It leaves out the runs that the file has, so delete a method's rows to measure it again. Set
FASHION_MNIST to the folder of that data set's IDX files, or Keras downloads them.
"""

import argparse
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import curves
import numpy as np
import pandas as pd
from tasks import TASKS

import federated_opt as fo

_COSINE = {"server.learning_rate.schedule": "cosine", "server.learning_rate.value": 1.0}
TUNED = {
    "FedAvg": _COSINE,
    "FedAdam": {**_COSINE, "server.optimizer": "fed_adam", "server.tau": 1e-4},
    "RMSprop": {**_COSINE, "server.optimizer": "rmsprop"},
}
UNTUNED: dict[str, dict[str, Any]] = {
    "Default": {},
    "Delta-SGD": {"algorithm.name": "delta_sgd"},
    "Prodigy server": {"server.optimizer": "prodigy"},
    "Prodigy clients": {"client.optimizer": "prodigy"},
    "DoG server": {"server.optimizer": "dog"},
    "DoG clients": {"client.optimizer": "dog"},
    "auto": {"server.optimizer": "auto", "client.learning_rate": "auto"},
    "auto server": {"server.optimizer": "auto"},
    "auto clients": {"client.learning_rate": "auto"},
}
Cell = tuple[int, int]  # Each rate is 10 ** (DECADES * its number).
DECADES = 0.4
_FINALISTS = 3


class Runs:
    """The runs of one task, each of which is trained once and then read from the file."""

    def __init__(self, task: str, path: Path, stack: contextlib.ExitStack) -> None:
        self._task, self._path, self._stack = task, path, stack
        self._arguments = TASKS[task].arguments()
        self._sessions: dict[tuple[str, int], fo.simulation.Session] = {}
        stored = curves.read(path).query("task == @task").set_index(curves.KEYS[1:])
        self._losses = stored[curves.LOSSES[-1]].to_dict()

    def tuned(self, method: str, cell: Cell, seeds: Iterable[int]) -> float:
        """Returns the mean final loss at one pair of rates."""
        client, server = (float(f"{10 ** (DECADES * number):.3g}") for number in cell)
        hparams = {"client": {"learning_rate": client}, "server": {"learning_rate": server}}
        losses = []
        for seed in seeds:
            if (key := (method, client, server, seed)) not in self._losses:
                if (method, seed) not in self._sessions:
                    self._sessions[method, seed] = self._start(TUNED[method], seed)
                session = self._sessions[method, seed].fork()  # A fork traces no graph.
                session.set_hparams(hparams)
                self._train(key, session)
            # Capping at the trivial predictor here would leave a search no slope to follow.
            losses.append(np.nan_to_num(self._losses[key], nan=math.inf))
        return float(np.mean(losses))

    def untuned(self, method: str) -> None:
        """Trains every seed of a method that has no rate to choose."""
        settings = dict(UNTUNED[method])
        # Under privacy the clients' "auto" is refused, so they keep their default rate.
        is_private = "aggregator" in TASKS[self._task].settings
        if is_private and settings.pop("client.learning_rate", None) and not settings:
            return
        for seed in curves.SEEDS:
            if (key := (method, 0, 0, seed)) not in self._losses:
                self._train(key, self._start(settings, seed))

    def _start(self, settings: dict[str, Any], seed: int) -> fo.simulation.Session:
        overrides = {**settings, "seed": seed, "threads": 1}
        session = fo.simulation.start(**self._arguments, overrides=overrides)
        return self._stack.enter_context(session)

    def _train(self, key: tuple[str, float, float, int], session: fo.simulation.Session) -> None:
        start, result = time.perf_counter(), session.finish()
        losses = [row["test_loss"] for row in result.history if "test_loss" in row]
        is_whole = result.status == "completed"
        losses = losses if is_whole else [*losses[:-1], *[math.nan] * 5][:5]
        accuracy = result.metrics.get("test_accuracy") if is_whole else None
        self._add(key, losses, accuracy, time.perf_counter() - start)
        if (trivial := (curves.TRIVIAL, 0, 0, key[-1])) not in self._losses:
            figures = result.baseline
            self._add(trivial, [figures["test_loss"]] * 5, figures.get("test_accuracy"), 0)

    def _add(self, key: tuple, losses: list[float], accuracy: float | None, seconds: float) -> None:
        values = [self._task, *key, *losses, accuracy, round(seconds, 1)]
        row, is_first = pd.DataFrame([values], columns=curves.COLUMNS), not self._path.exists()
        row.to_csv(self._path, mode="a", header=is_first, index=False, float_format="%.6g")
        self._losses[key] = float(f"{losses[-1]:.6g}")


def climb(loss: Callable[[Cell], float], cells: Iterable[Cell]) -> list[Cell]:
    """Tries the best cell's eight neighbours until none is better. Returns all, best first."""
    tried = {cell: loss(cell) for cell in cells}
    while True:
        client, server = min(tried, key=tried.__getitem__)
        around = itertools.product(range(client - 1, client + 2), range(server - 1, server + 2))
        if not (new := [cell for cell in around if cell not in tried]):
            return sorted(tried, key=tried.__getitem__)
        tried.update({cell: loss(cell) for cell in new})


def tune(runs: Runs, task: str, method: str) -> None:
    """Searches both rates on the first seed, and gives the best cells the other seeds."""

    def on_first_seed(cell: Cell) -> float:
        return runs.tuned(method, cell, curves.SEEDS[:1])

    if starts := TASKS[task].starts:
        client, server = (round(math.log10(rate) / DECADES) for rate in starts[method])
        for cell in climb(on_first_seed, [(client, server)])[:_FINALISTS]:
            runs.tuned(method, cell, curves.SEEDS)
        return
    # A quick task gets a coarse grid over many decades, and then a second climb on all seeds.
    servers = range(-3, 7, 3) if method == "FedAvg" else range(-9, 3, 3)
    best = climb(on_first_seed, itertools.product(range(-13, 4, 4), servers))[:_FINALISTS]
    climb(lambda cell: runs.tuned(method, cell, curves.SEEDS), best)


def main() -> None:
    """Runs what is missing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=[*TUNED, *UNTUNED])
    parser.add_argument("--out", type=Path, default=curves.FILE)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    fo.simulation.tune_process()
    for task in options.tasks:
        with contextlib.ExitStack() as stack:
            runs = Runs(task, options.out, stack)
            for method in options.methods or [*TUNED, *UNTUNED]:
                if method in TUNED:
                    tune(runs, task, method)
                else:
                    runs.untuned(method)
        print(task, "is done.", flush=True)


if __name__ == "__main__":
    main()
