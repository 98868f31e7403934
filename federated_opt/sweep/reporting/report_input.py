"""The one form in which a report takes a sweep or some runs."""

from pathlib import Path
from typing import Any, NamedTuple

from federated_opt.core.errors import InputError
from federated_opt.experiment.metric_names import Metric
from federated_opt.simulation.storage import files
from federated_opt.sweep.planning.dimensions import Sweep
from federated_opt.sweep.reporting import notes
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import journal, sweep_folder


class ClientScores(NamedTuple):
    """The figures of `clients.csv`: by run and then by client, and a sentence on the best run."""

    metric: Metric
    scores: dict[str, dict[str, float]]
    summary: str


class ReportInput(NamedTuple):
    """Ranked outcomes, and the content of `data.json`."""

    title: str
    ranking: Ranking
    notes: list[notes.Note]
    data: dict[str, Any]
    clients: ClientScores | None = None


def of_sweep(folder: Path) -> ReportInput:
    """Reads a sweep folder."""
    record, finished = sweep_folder.read_record(folder), journal.read_outcomes(folder)
    if not finished:
        raise InputError(f"No trial in {folder} has finished yet.")
    sweep = Sweep.parse(record["experiment"]["sweep"])
    repeats = journal.read_repeats(folder, sweep.confirm_seeds)
    ranking = Ranking.of_sweep(sweep, sweep_folder.metric_in(record, finished), finished, repeats)
    found, data = notes.of_sweep(ranking, record["spaces"]), files.read_json(folder / "data.json")
    return ReportInput(folder.resolve().name, ranking, found, data)
