"""The direction in which a sweep folder ranks its trials. It holds for as long as the folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from federated_opt.experiment import metric_names
from federated_opt.experiment.metric_names import Metric
from federated_opt.migrations import older_settings
from federated_opt.simulation.storage import files
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.storage import journal, sweep_folder


def to_record(metric: Metric | None) -> dict[str, Any]:
    """Returns what `sweep.json` holds of the metric. A pipeline may have yet to show it."""
    if metric is None:
        return {"metric": None}
    return {
        "metric": metric.name,
        "higher_is_better": metric.higher_is_better,
        "direction_is_guessed": metric.is_guessed,
    }


def from_record(record: Mapping[str, Any], finished: Iterable[Outcome]) -> Metric:
    """Returns the metric by which a folder's trials have been ranked."""
    name, experiment = record["metric"] or outcomes.metric_shown(finished), record["experiment"]
    if "higher_is_better" in record:
        return Metric(name, record["higher_is_better"], is_guessed=record["direction_is_guessed"])
    known = metric_names.higher_is_better(name, metric_names.as_recorded(experiment, {}))
    guess = Metric(name, bool(older_settings.guessed_to_rise(name)), is_guessed=True)
    metric = guess if known is None else Metric(name, known)
    return metric.towards(experiment["sweep"].get("direction"))


def settled(metric: Metric | None, direction: str | None, folder: Path) -> Metric | None:
    """Returns the metric to rank by: as the folder's trials were ranked, if it has any.

    Args:
        metric: What the experiment asks for, with the direction that is known without a folder.
        direction: The value of `sweep.direction`.
        folder: The sweep folder, which need not exist.
    """
    stored = _in_folder(folder)
    if stored is None or (metric or stored).name != stored.name:
        return metric and metric.towards(direction).for_ranking()
    wanted = (metric or Metric(stored.name, None)).towards(direction)
    if wanted.higher_is_better == stored.higher_is_better:
        return wanted
    if direction or (wanted.higher_is_better is not None and not stored.is_guessed):
        end = "highest" if stored.higher_is_better else "lowest"
        files.refuse_changes(folder, "sweep", [f"it sought the {end} {stored.name}"])
    return stored


def _in_folder(folder: Path) -> Metric | None:
    if not (folder / sweep_folder.RECORD).exists():
        return None
    record = sweep_folder.read_record(folder)
    kept = [trial for trial in journal.read_outcomes(folder) if trial.status != "failed"]
    is_named = record["metric"] or any(trial.metric for trial in kept)
    return from_record(record, kept) if kept and is_named else None
