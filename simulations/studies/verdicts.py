"""Measures how often a sweep's verdicts and winners are wrong, on problems with a known answer.

Each case makes a new problem for each sweep. Its candidates are equal by construction, or one is
five standard deviations behind, or its best settings lie beside a cliff. A row of CSV is written
for each case.
"""

import argparse
import csv
import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import federated_opt as fo

UNIT = {"low": 0.0, "high": 1.0}
GRID = {**UNIT, "points": 5}
LINEAR = {"threads": 1, "model": {"name": "linear"}, "data": {"clients": 2}}


def noise(*parts: float) -> float:
    """Returns a standard normal number that only these parts decide."""
    return np.random.default_rng([round(part * 1e9) % 2**63 for part in parts]).normal()


def swept(number: int, loss: Callable[[Any, int], float], table: dict[str, Any]) -> Any:
    """Sweeps a pipeline of one round, whose loss follows from its params and its seed."""

    def train(trial: fo.sweep.Trial) -> Iterator[dict[str, float]]:
        yield {"loss": loss(trial.params, trial.seed)}

    sweep = {"confirm_seeds": 5, **table}
    return fo.sweep.run({"seed": 1000 * number, "rounds": 1, "sweep": sweep}, pipeline=train)


def any_is_behind(result: fo.sweep.SweepResult) -> bool:
    """Returns whether any candidate in the whole table got that verdict."""
    return any(row["verdict"] == "behind" for row in result.winners)


def fixed(number: int, deviations: list[float], gap: float = 0, **table: Any) -> Any:
    """Sweeps untuned candidates with these deviations. The first is `gap` worse than the others."""

    def loss(params: Any, seed: int) -> float:
        own = noise(seed, params["id"], params.get("condition", 0))
        return 10 + deviations[params["id"]] * own + gap * (params["id"] == 0)

    candidates = {f"m{n}": {"params.id": [n]} for n in range(len(deviations))}
    return swept(number, loss, {"candidates": candidates, **table})


def tuned(
    number: int, shape: Callable[[np.ndarray], float], keys: int, span: Any = UNIT, **table: Any
) -> bool:
    """Tunes two methods whose optima are equally good, and lie in different places."""
    optima = np.random.default_rng(number).uniform(0.15, 0.85, (2, keys))

    def loss(params: Any, seed: int) -> float:
        point = np.array([params[f"x{n}"] for n in range(keys)])
        return 1 + shape(point - optima[params["id"]]) + 1e-3 * noise(seed, params["id"], *point)

    space = {f"params.x{n}": span for n in range(keys)}
    candidates = {f"m{n}": {"params.id": n} for n in range(2)}
    return any_is_behind(swept(number, loss, {"candidates": candidates, "space": space, **table}))


def bowl(offset: np.ndarray) -> float:
    """A smooth optimum."""
    return float(offset @ offset)


def ridge(offset: np.ndarray) -> float:
    """A narrow valley, as two learning rates make."""
    return 4 * (offset[0] + offset[1]) ** 2 + 0.1 * (offset[0] - offset[1]) ** 2


def well(offset: np.ndarray) -> float:
    """A plateau with a narrow hole, which a search may never see."""
    return 1 - math.exp(-bowl(offset) / 2 / 0.07**2)


def risk_beside_a_cliff(number: int, **table: Any) -> float:
    """Returns the chance that a new seed makes the winner diverge, which is 0 without a winner."""
    edge = stats.norm(0.75, 0.05)

    def loss(params: Any, seed: int) -> float:
        is_lost = params["x"] > edge.mean() + edge.std() * noise(seed)
        return math.nan if is_lost else 1 + (params["x"] - 0.8) ** 2

    best = swept(number, loss, {"space": {"params.x": UNIT}, **table}).best
    return edge.cdf(best["params"]["x"]) if best else 0.0


def table_of(rng: np.random.Generator, rows: int, columns: int, signal: float) -> pd.DataFrame:
    """Returns a table in which every column tells equally much of the label."""
    labels = rng.permutation(np.arange(rows) % 2)
    values = rng.normal(size=(rows, columns)) + signal * labels[:, None]
    return pd.DataFrame(values.round(3)).add_prefix("c").assign(label=labels)


def by_columns(number: int, count: int, seeds: int, signal: float, own_rows: bool = False) -> bool:
    """Compares candidates that each see three other columns."""
    rng = np.random.default_rng(number)
    data, validation = (table_of(rng, rows, 3 * count, signal) for rows in (300, 100))
    candidates = {
        f"m{n}": {
            "data.drop": [[f"c{k}" for k in range(3 * count) if k // 3 != n]],
            "client.learning_rate": [2.0],
        }
        for n in range(count)
    }
    experiment = {**LINEAR, "seed": 1000 * number, "rounds": 3, "client": {"batch_size": 200}}
    experiment["sweep"] = {"confirm_seeds": seeds, "candidates": candidates}
    given = validation if own_rows else None
    return any_is_behind(fo.sweep.run(experiment, data=data, validation_data=given))


def on_a_table(number: int, signal: float, rows: int, keys: dict[str, Any], **table: Any) -> Any:
    """Sweeps a linear model on a new table."""
    data = table_of(np.random.default_rng(number), rows, 6, signal)
    sweep = {"confirm_seeds": 5, **table}
    return fo.sweep.run({**LINEAR, "seed": 1000 * number, **keys, "sweep": sweep}, data=data)


def twins(number: int) -> bool:
    """Tunes the same method twice, and each search has its own luck."""
    rates = {"client.learning_rate": {"low": 1e-3, "high": 10.0, "log": True}}
    table = {"metric": "loss", "trials": 16, "candidates": {"A": rates, "B": rates}}
    return any_is_behind(on_a_table(number, 0.7, 600, {"rounds": 3}, **table))


def best_rounds(number: int) -> bool:
    """Lets a jumpy and a calm run keep their best weights, on labels that are coin flips."""
    keys = {"rounds": 20, "eval_every": 1, "keep_weights": "best", "clients_per_round": 1}
    keys["model"] = {"name": "linear", "metrics": ["accuracy"]}
    rates = {"jumpy": {"client.learning_rate": [1.0]}, "calm": {"client.learning_rate": [0.003]}}
    return any_is_behind(on_a_table(number, 0, 600, keys, candidates=rates))


def fewer_columns(number: int) -> tuple[bool, float, float]:
    """Returns whether half the columns are found behind, the gap, and the scores' variance."""
    rate = {"client.learning_rate": [0.1]}
    candidates = {"m0": {**rate, "data.drop": [["c0", "c1", "c2"]]}, "m1": rate}
    result = on_a_table(number, 0.7, 2000, {"rounds": 3}, metric="loss", candidates=candidates)
    scores = {row["method"]: row["score"] for row in result.winners}
    variance = np.mean([row["score_std"] ** 2 for row in result.winners])
    return finds_the_gap(result), scores["m0"] - scores["m1"], variance


def diverging_seeds(number: int) -> float:
    """Tunes a regression, whose best rates lie near its divergence, and tries ten new seeds."""
    rng = np.random.default_rng(number)
    x = rng.normal(size=(300, 6)) * np.geomspace(0.05, 1, 6)
    data = x, x @ np.geomspace(20, 1, 6) + 0.1 * rng.normal(size=300)
    rates = {"client.learning_rate": {"low": 0.01, "high": 10.0, "log": True}}
    sweep = {"trials": 15, "confirm_seeds": 5, "space": rates}
    experiment = {**LINEAR, "seed": 1000 * number, "rounds": 3, "client": {"batch_size": 8}}
    if (best := fo.sweep.run({**experiment, "sweep": sweep}, data=data).best) is None:
        return 0.0
    new_seeds = {"space": {"rounds": [3]}, "across": {"seed": best["seed"] + np.arange(50, 60)}}
    trials = fo.sweep.run({**best, "sweep": new_seeds}, data=data).trials
    return np.mean([trial["status"] == "diverged" for trial in trials])


def finds_the_gap(result: fo.sweep.SweepResult) -> bool:
    """Returns whether the candidate that is worse was called behind."""
    return any(row["method"] == "m0" and row["verdict"] == "behind" for row in result.winners)


class Case(NamedTuple):
    """What is counted, and a function from a sweep's number to its count."""

    trains: str
    counts: str
    problem: str
    sweep: Callable[[int], Any]
    sweeps: int | None = None  # By default, as many as `SWEEPS` has for what it trains.


WRONG, FOUND, LOST = "any is called behind", "the gap is found", "a new seed diverges"
SWEEPS = {"pipeline": 200, "simulator": 50}
ACROSS = {"params.condition": [1, 2, 3]}
CASES = [
    Case("pipeline", WRONG, "2 equal candidates", lambda n: any_is_behind(fixed(n, [1] * 2))),
    Case("pipeline", WRONG, "8 equal candidates", lambda n: any_is_behind(fixed(n, [1] * 8))),
    Case(
        "pipeline",
        WRONG,
        "8 equal candidates with unlike spreads and 25 seeds",
        lambda n: any_is_behind(fixed(n, list(np.geomspace(0.1, 10, 8)), confirm_seeds=25)),
    ),
    Case(
        "pipeline",
        WRONG,
        "4 equal candidates under 3 conditions",
        lambda n: any_is_behind(fixed(n, [1] * 4, across=ACROSS)),
    ),
    Case("pipeline", WRONG, "2 tuned by TPE on a bowl", lambda n: tuned(n, bowl, 1)),
    Case("pipeline", WRONG, "2 tuned by TPE on a narrow hole", lambda n: tuned(n, well, 1)),
    Case("pipeline", WRONG, "2 tuned by a grid", lambda n: tuned(n, well, 1, span=GRID)),
    Case(
        "pipeline", WRONG, "2 tuned by a budget on a ridge", lambda n: tuned(n, ridge, 2, budget=30)
    ),
    Case(
        "simulator",
        WRONG,
        "2 sets of noise columns with 25 seeds",
        lambda n: by_columns(n, 2, 25, 0),
        sweeps=200,
    ),
    Case(
        "simulator",
        WRONG,
        "The same with given validation rows",
        lambda n: by_columns(n, 2, 25, 0, own_rows=True),
        sweeps=100,
    ),
    Case("simulator", WRONG, "8 equally good sets of columns", lambda n: by_columns(n, 8, 5, 0.7)),
    Case("simulator", WRONG, "2 tuned by TPE", twins),
    Case("simulator", WRONG, "The best weights on coin flips", best_rounds),
    Case("pipeline", FOUND, "2 candidates", lambda n: finds_the_gap(fixed(n, [1] * 2, gap=5))),
    Case("pipeline", FOUND, "8 candidates", lambda n: finds_the_gap(fixed(n, [1] * 8, gap=5))),
    Case("pipeline", FOUND, "20 candidates", lambda n: finds_the_gap(fixed(n, [1] * 20, gap=5))),
    Case("simulator", FOUND, "2 candidates", fewer_columns),
    Case("pipeline", LOST, "A budget beside a cliff", lambda n: risk_beside_a_cliff(n, budget=15)),
    Case("pipeline", LOST, "TPE beside a cliff", lambda n: risk_beside_a_cliff(n, trials=30)),
    Case("simulator", LOST, "A regression's rate", diverging_seeds),
]


def measured(case: Case, sweeps: int) -> list[Any]:
    """Returns the row of one case."""
    found, problem = np.array(list(map(case.sweep, range(sweeps)))), case.problem
    if found.ndim > 1:  # The simulator's gap is measured, since no setting decides it exactly.
        found, gap, variance = found.T
        problem += f" that are {gap.mean() / variance.mean() ** 0.5:.1f} deviations apart"
    return [case.trains, case.counts, problem, sweeps, f"{found.mean():.3f}"]


def main() -> None:
    """Runs the cases, which takes about an hour and a half."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, help="for every case, in place of its own number")
    sweeps = parser.parse_args().sweeps
    logging.disable(logging.WARNING)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["trains", "counts", "problem", "sweeps", "share"])
    for case in CASES:
        writer.writerow(measured(case, sweeps or case.sweeps or SWEEPS[case.trains]))
        sys.stdout.flush()


if __name__ == "__main__":
    fo.simulation.tune_process()
    main()
