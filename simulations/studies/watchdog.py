"""Counts how often the simulator misjudges a run: a healthy one, or a broken one.

A run's settings alone make it one or the other. Healthy rates are those that work on the task, or
0. Broken rates are at least 30 times the highest of those. Each run is written as a row of CSV, and
the two error rates go to stderr.
"""

import argparse
import collections
import csv
import itertools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import federated_opt as fo

ROUNDS = (3, 9, 30)
DP = {"name": "dp", "clip_norm": 1.0, "delta": 1e-5}
HEALTHY = {
    "at rest": {"client.learning_rate": 0.0},
    "slow": {"client.learning_rate": 1e-3},
    "usual": {"client.learning_rate": 0.02},
    "server momentum": {"client.learning_rate": 0.02, "server.momentum": 0.9},
    "server adam": {
        "client.learning_rate": 0.02,
        "server.optimizer": "adam",
        "server.learning_rate": 0.01,
    },
    "one step": {"client.learning_rate": 0.02, "client.steps": 1, "clients_per_round": 1},
    "dp": {"client.learning_rate": 0.02, "aggregator": {**DP, "noise_multiplier": 0.1}},
    "noisy dp": {
        "client.learning_rate": 0.02,
        "aggregator": {**DP, "clip_norm": 0.1, "noise_multiplier": 1.0},
    },
}
BROKEN = {
    "client rate 30": {"client.learning_rate": 30.0},
    "client rate 1000": {"client.learning_rate": 1e3},
    "server rate 100": {"server.learning_rate": 100.0},
    "server rate 10000": {"server.learning_rate": 1e4},
    "server adam at 10": {"server.optimizer": "adam", "server.learning_rate": 10.0},
    "drowned dp": {"aggregator": {**DP, "noise_multiplier": 100.0}},
}


def tasks() -> Iterator[tuple[str, dict[str, Any], pd.DataFrame | None]]:
    """Yields each task's name, settings and data."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(4000, 3)), columns=list("abc"))
    claims = np.exp(6 + 0.8 * table["a"] + 2 * rng.normal(size=len(table)))
    is_rare = table["a"] + rng.normal(size=len(table)) > 3
    yield "digits", {"data.alpha": 0.3, "data.clients": 30}, None
    yield (
        "heart_disease",
        {
            "data": {
                "source": "csv",
                "path": "simulations/data/heart_disease.csv",
                "label": "num",
                "threshold": 0,
                "client": "hospital",
            },
            "model.name": "linear",
        },
        None,
    )
    yield "heavy tail", {"data.clients": 400, "model.name": "linear"}, table.assign(y=claims)
    yield "rare class", {"data.clients": 40}, table.assign(y=is_rare)


def main() -> None:
    """Runs every setting on every task, at each length and seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    seeds = range(parser.parse_args().seeds)
    logging.getLogger("federated_opt").setLevel(logging.ERROR)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["task", "setting", "kind", "rounds", "seed", "status", "beats_trivial"])
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for task, common, data in tasks():
        for (setting, own), rounds, seed in itertools.product(
            {**HEALTHY, **BROKEN}.items(), ROUNDS, seeds
        ):
            overrides = {**common, **own, "rounds": rounds, "seed": seed}
            result = fo.simulation.run(overrides=overrides, data=data)
            name, sign = (
                ("test_accuracy", 1) if "test_accuracy" in result.metrics else ("test_rmse", -1)
            )
            beats = sign * result.metrics[name] > sign * result.baseline[name]
            kind = "healthy" if setting in HEALTHY else "broken"
            counts[kind, result.status] += 1
            writer.writerow([task, setting, kind, rounds, seed, result.status, beats])
    for kind, wrong in (("healthy", "diverged"), ("broken", "completed")):
        total = counts[kind, "diverged"] + counts[kind, "completed"]
        print(f"{counts[kind, wrong]} of {total} {kind} runs are called {wrong}.", file=sys.stderr)


if __name__ == "__main__":
    fo.simulation.tune_process()
    main()
