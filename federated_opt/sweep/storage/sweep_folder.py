"""The files of a sweep, beside its journal. Loads no TensorFlow."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from federated_opt.experiment import experiment_file, metric_names
from federated_opt.experiment.metric_names import Metric
from federated_opt.migrations import formats, older_settings
from federated_opt.simulation.storage import code_copies, files
from federated_opt.sweep.planning import conditions
from federated_opt.sweep.planning.dimensions import Point
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.standings import Standings
from federated_opt.sweep.storage import journal, result_rows

RECORD = "sweep.json"
_BEST, _CONDITIONS = "best.toml", "conditions"
_OUTPUTS = (
    *(journal.TRIALS, "curves.csv", "leaderboard.csv", _BEST, "experiment.toml"),
    *("data.json", journal.FILE, journal.REPEATS, journal.SCOUTS, code_copies.FOLDER, _CONDITIONS),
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


def write_results(folder: Path, standings: Standings, keys: Sequence[str]) -> None:
    """Writes the tables and each `best.toml`, which all derive from the journal and the repeats."""
    for name, rows in (
        (journal.TRIALS, result_rows.of_trials(standings.trials, keys)),
        ("curves.csv", result_rows.of_curves(standings)),
        ("leaderboard.csv", result_rows.of_winners(standings, keys)),
    ):
        if rows:
            files.write_text(folder / name, result_rows.as_csv(rows))
    winners = {folder / _best_file(r.condition): r.winner for r in standings.rankings if r.winner}
    # The search's best may not have held, and a condition that is a path may have moved.
    for stale in {folder / _BEST, *folder.glob(f"{_CONDITIONS}/*/{_BEST}")} - winners.keys():
        stale.unlink(missing_ok=True)
    for path, best in winners.items():
        first = best.seeds[0].averaged(window=1)
        figure = f"{standings.metric.name} {'is at best' if first.kept_round else 'ends at'}"
        note = f"# Trial {best.name}. With this seed, {figure} {first.score!r}.\n"
        note += "# It is the best so far, of an unfinished sweep.\n" * bool(standings.unfinished)
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, note + experiment_file.dumps(best.experiment, path.parent))


def _best_file(condition: Point) -> Path:
    return Path(_CONDITIONS, conditions.file_name(condition), _BEST) if condition else Path(_BEST)
