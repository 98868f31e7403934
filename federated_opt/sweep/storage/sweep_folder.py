"""The files of a sweep, beside its journal. Loads no TensorFlow."""

import contextlib
import itertools
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from federated_opt.experiment import experiment_file, metric_names
from federated_opt.experiment.metric_names import Metric
from federated_opt.migrations import formats, older_settings
from federated_opt.simulation.storage import code_copies, files
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.results import labels, outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import journal

RECORD = "sweep.json"
_OUTPUTS = (
    *(journal.TRIALS, "curves.csv", "leaderboard.csv", "best.toml", "experiment.toml"),
    *("data.json", journal.FILE, journal.REPEATS, code_copies.FOLDER),
)


def claim(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Locks a folder that is new, or holds a sweep."""
    return files.claim(folder, RECORD, _OUTPUTS)


def read_record(folder: Path) -> dict[str, Any]:
    """Returns what `sweep.json` holds: the settings, the metric, the spaces and the hashes."""
    record = files.read_json(folder / RECORD, ("format_version", "experiment", "metric", "spaces"))
    formats.check(folder / RECORD, record["format_version"])
    return older_settings.upgraded(record)


def metric_in(record: Mapping[str, Any], finished: Iterable[Outcome]) -> Metric:
    """Returns the metric by which a folder's trials have been ranked."""
    name, experiment = record["metric"] or outcomes.metric_shown(finished), record["experiment"]
    if "higher_is_better" in record:
        return Metric(name, record["higher_is_better"], is_guessed=record["direction_is_guessed"])
    known = metric_names.higher_is_better(name, metric_names.as_recorded(experiment, {}))
    guess = Metric(name, bool(older_settings.guessed_to_rise(name)), is_guessed=True)
    metric = guess if known is None else Metric(name, known)
    return metric.towards(experiment["sweep"].get("direction"))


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
            "score_std": None if outcome.score is None else outcomes.spread(outcome.scores),
            **({"epsilon": (outcome.privacy or {}).get("epsilon")} if has_privacy else {}),
            **({"dropped_clients": outcome.dropped_clients} if has_dropped else {}),
            "reason": outcome.reason,
            "rounds" if "rounds" not in keys else "rounds_trained": outcome.rounds,
        }
        for outcome in finished
    ]


def curve_rows(ranking: Ranking) -> list[dict[str, Any]]:
    """Returns the rows of `curves.csv`: one for each evaluation of each seed of each trial."""
    rows = []
    for outcome in (*ranking.trials, *ranking.repeats.values()):
        name: Any = {"trial": int(outcome.name)} if ranking.is_sweep else {"run": outcome.name}
        first = {**name, "method": labels.method(outcome)}
        rows += [
            {**first, "seed": seed.seed, "round": n, ranking.metric.name: value, "bytes": size}
            for seed in outcome.seeds
            for (n, value), size in itertools.zip_longest(seed.curve, seed.traffic)
        ]
    return rows


def winner_rows(ranking: Ranking, keys: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the rows of `leaderboard.csv`: each candidate's best trial, with its test figures."""
    rows = trial_rows(ranking.finalists, keys)
    columns = dict.fromkeys(name for w in ranking.winners.values() for name in w.seeds[0].test)
    for row, finalist in zip(rows, ranking.finalists, strict=True):
        for name in columns:
            values = finalist.test_scores(name)
            row[name] = statistics.fmean(values) if values else None
            row[f"{name}_std"] = outcomes.spread(values)
        gap = ranking.gap(finalist)
        low, high = (gap and gap.interval) or (None, None)
        row.update(method=ranking.label(finalist), verdict=ranking.verdict(finalist))
        row.update(gap=gap and gap.size, gap_low=low, gap_high=high)
        if ranking.target is not None:
            row["rounds_to_target"], row["bytes_to_target"] = ranking.cost_of_target(finalist)
            for role in ranking.roles_with_swept_rate:
                low, high = ranking.good_rates(finalist, role) or (None, None)
                row.update({f"good_{role}_rate_low": low, f"good_{role}_rate_high": high})
        if ranking.is_confirmed:
            row.update(search_score=ranking.winners[finalist.name].score, reason=row.pop("reason"))
        else:
            del row["status"], row["reason"]
    return rows


def write_results(folder: Path, ranking: Ranking, keys: Sequence[str]) -> None:
    """Writes the tables and `best.toml`, all of which derive from the journal and the repeats."""
    for name, rows in (
        (journal.TRIALS, trial_rows(ranking.trials, keys)),
        ("curves.csv", curve_rows(ranking)),
        ("leaderboard.csv", winner_rows(ranking, keys)),
    ):
        if rows:
            files.write_text(folder / name, as_csv(rows))
    if ranking.best is not None:
        best = ranking.winners[ranking.best.name]
        first = best.seeds[0].averaged(window=1)
        figure = f"{ranking.metric.name} {'is at best' if first.kept_round else 'ends at'}"
        note = f"# Trial {best.name}. With this seed, {figure} {first.score!r}.\n"
        text = experiment_file.dumps(best.experiment, folder)
        files.write_text(folder / "best.toml", note + text)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns a table whose rows all have the same columns."""

    def cell(value: Any) -> Any:
        if value is None:
            return ""
        return json.dumps(value) if isinstance(value, bool) else dimensions.as_param(value)

    return files.csv_lines([rows[0], *(map(cell, row.values()) for row in rows)])
