"""The files of a sweep, beside its journal. Loads no TensorFlow."""

import contextlib
import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from federated_opt.core.errors import InputError
from federated_opt.experiment import experiment_file
from federated_opt.migrations import formats, older_settings
from federated_opt.simulation.storage import code_copies, files
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.results import labels, outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import journal, repeats

RECORD = "sweep.json"
_OUTPUTS = (
    journal.TRIALS,
    "curves.csv",
    "leaderboard.csv",
    "best.toml",
    "experiment.toml",
    "data.json",
    journal.FILE,
    repeats.FILE,
    code_copies.FOLDER,
)


def claim(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Locks a folder that is new, or holds a sweep."""
    return files.claim(folder, RECORD, _OUTPUTS)


def read_record(folder: Path) -> dict[str, Any]:
    """Returns what `sweep.json` holds: the settings, the metric, the spaces and the hashes."""
    record = files.read_json(folder / RECORD)
    if not {"format_version", "experiment", "metric", "spaces"} <= record.keys():
        raise InputError(f"{folder / RECORD} is damaged. Restore it from a copy.")
    formats.check(folder / RECORD, record["format_version"])
    return older_settings.upgraded(record)


def trial_rows(finished: Sequence[Outcome], keys: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the rows of `trials.csv`. They hold no timing, so equal sweeps give equal tables."""
    has_privacy = any(outcome.privacy for outcome in finished)
    has_dropped = any(outcome.dropped_clients for outcome in finished)
    return [
        {
            "trial": int(outcome.name),
            "status": outcome.status,
            "score": outcome.score,
            **{key: outcome.point.get(key) for key in keys},
            "score_std": outcome.spread,
            **({"epsilon": (outcome.privacy or {}).get("epsilon")} if has_privacy else {}),
            **({"dropped_clients": outcome.dropped_clients} if has_dropped else {}),
            "reason": outcome.reason,
            "rounds" if "rounds" not in keys else "rounds_trained": outcome.rounds_trained,
        }
        for outcome in finished
    ]


def curve_rows(ranking: Ranking) -> list[dict[str, Any]]:
    """Returns the rows of `curves.csv`: one for each evaluation of each seed of each trial."""
    rows = []
    for outcome in (*ranking.trials, *ranking.repeats.values()):
        name: Any = {"trial": int(outcome.name)} if ranking.is_sweep else {"run": outcome.name}
        first = {**name, "method": labels.method(outcome)}
        traffic = outcome.traffic + [[]] * len(outcome.curves)
        for seed, curve, sent in zip(outcome.seed_numbers, outcome.curves, traffic, strict=False):
            rows += [
                {**first, "seed": seed, "round": number, ranking.metric.name: value, "bytes": size}
                for (number, value), size in itertools.zip_longest(curve, sent)
            ]
    return rows


def winner_rows(ranking: Ranking, keys: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the rows of `leaderboard.csv`: each optimizer's best trial, with its test figures."""
    rows = trial_rows(ranking.finalists, keys)
    for row, finalist in zip(rows, ranking.finalists, strict=True):
        winner = ranking.winners[finalist.name]
        for name in winner.tests[0]:
            values = [t[name] for t in finalist.tests if finalist.score is not None and name in t]
            row[name] = statistics.fmean(values) if values else None
            row[f"{name}_std"] = outcomes.spread(values)
        gap = ranking.gap(finalist)
        low, high = (gap and gap.interval) or (None, None)
        is_tested = finalist is ranking.best and len(finalist.scores) > 1
        row["clearly_behind"] = False if is_tested else gap and gap.is_clear
        row.update(method=ranking.label(finalist), verdict=ranking.verdict(finalist))
        row.update(gap=gap and gap.size, gap_low=low, gap_high=high)
        if ranking.target is not None:
            row["rounds_to_target"] = ranking.rounds_to_target(finalist)
            row["bytes_to_target"] = ranking.bytes_to_target(finalist)
            for role in ranking.roles_with_swept_rate:
                low, high = ranking.good_rates(finalist, role) or (None, None)
                row.update({f"good_{role}_rate_low": low, f"good_{role}_rate_high": high})
        if ranking.is_confirmed:
            row.update(search_score=winner.score, reason=row.pop("reason"))
        else:
            del row["status"], row["reason"]
    return rows


def write_results(folder: Path, ranking: Ranking, keys: Sequence[str]) -> None:
    """Writes the tables and `best.toml`, all of which derive from the journal and the repeats."""
    _write_table(folder / journal.TRIALS, trial_rows(ranking.trials, keys))
    _write_table(folder / "curves.csv", curve_rows(ranking))
    _write_table(folder / "leaderboard.csv", winner_rows(ranking, keys))
    if ranking.best is not None:
        best = ranking.winners[ranking.best.name]
        final = best.averaged(window=1).scores[0]
        verb = "is at best" if best.kept_rounds else "ends at"
        note = f"# Trial {best.name}. With this seed, {ranking.metric.name} {verb} {final!r}.\n"
        files.write_text(
            folder / "best.toml", note + experiment_file.dumps(best.experiment, folder)
        )


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns a table with the columns of its first row."""

    def cell(value: Any) -> Any:
        if value is None:
            return ""
        return json.dumps(value) if isinstance(value, bool) else dimensions.as_param(value)

    columns = list(rows[0])
    return files.csv_lines([columns, *([cell(row.get(c)) for c in columns] for row in rows)])


def _write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        files.write_text(path, as_csv(rows))
