"""The files of a sweep, beside its journal. Loads no TensorFlow."""

import contextlib
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from federated_opt.core.errors import InputError
from federated_opt.simulation import files
from federated_opt.sweep import dimensions, journal, outcomes
from federated_opt.sweep.outcomes import Outcome

FORMAT_VERSION = 1
RECORD = "sweep.json"
_OUTPUTS = (
    "trials.csv",
    "leaderboard.csv",
    "best.toml",
    "experiment.toml",
    "data.json",
    journal.FILE,
)


def claim(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Locks a folder that is new, or holds a sweep."""
    return files.claim(folder, RECORD, _OUTPUTS)


def read_record(folder: Path) -> dict[str, Any]:
    """Returns what `sweep.json` holds: the settings, the metric, the spaces and the data's hash."""
    record = files.read_json(folder / RECORD)
    if not {"format_version", "experiment", "metric", "spaces"} <= record.keys():
        raise InputError(f"{folder / RECORD} is damaged. Restore it from a copy.")
    files.check_format(folder / RECORD, record["format_version"], FORMAT_VERSION)
    return record


def trial_rows(finished: Sequence[Outcome], keys: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the rows of `trials.csv`. They hold no timing, so equal sweeps give equal tables."""
    return [
        {
            "trial": int(outcome.name),
            "status": outcome.status,
            "score": outcome.score,
            **{key: outcome.point.get(key) for key in keys},
            "score_std": outcome.spread,
            "reason": outcome.reason,
        }
        for outcome in finished
    ]


def winner_rows(
    finished: Sequence[Outcome], keys: Sequence[str], metric: str
) -> list[dict[str, Any]]:
    """Returns the rows of `leaderboard.csv`: each optimizer's best trial, with its test figures."""
    winners = outcomes.winners(finished, metric)
    rows = trial_rows(winners, keys)
    for row, winner in zip(rows, winners, strict=True):
        del row["status"], row["reason"]
        for name in winner.tests[0]:
            values = [test[name] for test in winner.tests]
            row.update({name: statistics.fmean(values), f"{name}_std": outcomes.spread(values)})
    return rows


def write_results(
    folder: Path, finished: Sequence[Outcome], keys: Sequence[str], metric: str
) -> None:
    """Writes the tables and `best.toml`, all of which derive from the journal."""
    _write_table(folder / "trials.csv", trial_rows(finished, keys))
    _write_table(folder / "leaderboard.csv", winner_rows(finished, keys, metric))
    for best in outcomes.ranked(finished, metric)[:1]:
        note = f"# Trial {best.name}. With this seed, {metric} is {best.scores[0]!r}.\n"
        files.write_text(folder / "best.toml", note + tomli_w.dumps(best.experiment))


def _write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        if value is None:
            return ""
        return json.dumps(value) if isinstance(value, bool) else dimensions.as_param(value)

    if rows:
        columns = list(rows[0])
        files.write_text(
            path, files.csv_lines([columns, *([cell(row.get(c)) for c in columns] for row in rows)])
        )
