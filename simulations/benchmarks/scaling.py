"""Measures how memory and time scale. Every figure comes from a fresh process."""

import concurrent.futures
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import contenders
import numpy as np
import psutil
from absl import app, flags

import federated_opt as fo


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function in a new process."""
    with concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), contenders.tune_like_the_command
    ) as pool:
        return pool.submit(function, *arguments).result()


def resident() -> float:
    """Returns the MiB that this process and its children hold."""
    me = psutil.Process()
    return sum(process.memory_info().rss for process in (me, *me.children(recursive=True))) / 2**20


def images(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns random examples."""
    rng = np.random.default_rng(0)
    return rng.random((count, 28, 28, 1), np.float32), rng.integers(10, size=count)


def _long_run(engine: str) -> tuple[float, float]:
    sizes = []
    tables = {
        "rounds": 1000,
        "engine": engine,
        "client": {"optimizer": "adamw"},
        "data": {"clients": 50},
    }
    with tempfile.TemporaryDirectory() as out:
        fo.simulation.run(
            tables,
            out=out,
            on_round=lambda row: row["round"] in (100, 1000) and sizes.append(resident()),
        )
    return sizes[0], sizes[1]


def rounds() -> None:
    """Resident memory in round 100 and in round 1,000."""
    for engine in ("local", "tff"):
        early, late = fresh(_long_run, engine)
        print(f"  {engine}: {early:,.0f} MiB, then {late:,.0f} MiB ({late / early - 1:+.1%})")


def _cohort_peak(size: int) -> float:
    tables = {"rounds": 3, "clients_per_round": size, "data": {"clients": 1000, "test_fraction": 0}}
    fo.simulation.run(tables, data=images(20_000))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def cohort() -> None:
    """Peak memory by the number of clients a round."""
    print("  " + ", ".join(f"{n:,}: {fresh(_cohort_peak, n):,.0f} MiB" for n in (10, 100, 1000)))


def _round_time(clients: int) -> float:
    rng = np.random.default_rng(0)
    data = rng.random((20 * clients, 64), np.float32), rng.integers(10, size=20 * clients)
    tables = {
        "rounds": 300,
        "clients_per_round": 50,
        "data": {"clients": clients, "test_fraction": 0},
    }
    return statistics.median(
        row["round_seconds"] for row in fo.simulation.run(tables, data=data).history
    )


def population() -> None:
    """Round time by the number of clients in all."""
    print(
        "  " + ", ".join(f"{n:,}: {fresh(_round_time, n) * 1000:.1f} ms" for n in (1000, 100_000))
    )


def _write_table(path: Path, rows: int) -> None:
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 10)).round(4), columns=list("abcdefghij"))
    frame["kind"] = rng.choice(["red", "green", "blue"], rows)
    frame["site"] = np.char.add("site", rng.integers(rows // 100, size=rows).astype(str))
    frame["label"] = rng.integers(2, size=rows)
    frame.to_csv(path, index=False)


def _load_table(path: Path) -> tuple[float, float]:
    def run_on(table: Path) -> None:
        data = {"source": "csv", "path": table, "client": "site"}
        fo.simulation.run({"rounds": 1, "data": data, "model": {"name": "linear"}})

    run_on(path.with_name("warm_up.csv"))  # Imports are not loading.
    before, start = resident(), time.perf_counter()
    run_on(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return time.perf_counter() - start, peak - before


def csv() -> None:
    """A run of one round on a CSV file of 100,000 rows, and of 1,000,000."""
    with tempfile.TemporaryDirectory() as folder:
        costs = []
        fresh(_write_table, Path(folder, "warm_up.csv"), 1000)
        for rows in (100_000, 1_000_000):
            fresh(_write_table, Path(folder, "table.csv"), rows)
            costs.append(fresh(_load_table, Path(folder, "table.csv")))
    (t1, m1), (t2, m2) = costs
    print(
        f"  {t1:.2f} s, then {t2:.2f} s ({t2 / t1:.1f}x); {m1:.0f} MiB, then {m2:.0f} MiB "
        f"({m2 / m1:.1f}x)"
    )


def _share_between_rounds() -> float:
    tables = {
        "rounds": 200,
        "eval_every": 200,
        "data": {"clients": 20},
        "server": {"optimizer": "adamw"},
    }
    ends = []
    with tempfile.TemporaryDirectory() as out:
        result = fo.simulation.run(
            tables,
            data=images(15_000),
            out=out,
            on_round=lambda _: ends.append(time.perf_counter()),
        )
    # The first round traces, and the last evaluates.
    training = sum(row["round_seconds"] for row in result.history[1:-1])
    return 1 - training / (ends[-2] - ends[0])


def checkpoints() -> None:
    """The share of a run's time that checkpoints and all else between rounds take."""
    print(f"  {fresh(_share_between_rounds):.1%}")


def _long_sweep() -> list[float]:
    sizes = []
    with tempfile.TemporaryDirectory() as out, concurrent.futures.ThreadPoolExecutor(1) as pool:
        tables = {
            "rounds": 5,
            "sweep": {"trials": 200, "space": {"server.optimizer": ["adamw", "sgdm"]}},
        }
        sweep, table = pool.submit(fo.sweep.run, tables, out=out), Path(out, "trials.csv")
        while not sweep.done():
            if not sizes and table.exists() and len(table.read_text().splitlines()) > 20:
                sizes.append(resident())
            last = resident()
            time.sleep(0.2)
        sweep.result()
    return [*sizes, last]


def trials() -> None:
    """Resident memory after 20 trials of a sweep, and after 200."""
    early, late = fresh(_long_sweep)
    print(f"  {early:,.0f} MiB, then {late:,.0f} MiB ({late / early - 1:+.1%})")


PARTS = {part.__name__: part for part in (rounds, cohort, population, csv, checkpoints, trials)}
_PARTS = flags.DEFINE_multi_enum("part", list(PARTS), list(PARTS), "What to measure.")


def main(argv: Sequence[str]) -> None:
    """Prints each part's figures."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    for name in _PARTS.value:
        print(PARTS[name].__doc__, flush=True)
        PARTS[name]()


if __name__ == "__main__":
    app.run(main)
