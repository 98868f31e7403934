"""Reads a sweep folder, or several run folders, into the one form that a report shows."""

import csv
import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from federated_opt.core.errors import InputError, listing
from federated_opt.experiment import experiment_file, metric_names, settings, verdicts
from federated_opt.experiment.metric_names import Metric
from federated_opt.simulation.storage import code_copies, files
from federated_opt.sweep.planning.dimensions import Sweep
from federated_opt.sweep.reporting import notes
from federated_opt.sweep.reporting.notes import Note
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import directions, journal, repeats, sweep_folder


class ClientScores(NamedTuple):
    """The figures of `clients.csv`: by run and then by client, and a sentence on the best run."""

    metric: Metric
    scores: dict[str, dict[str, float]]
    summary: str


@dataclasses.dataclass(frozen=True)
class ReportInput:
    """Ranked outcomes, and the content of `data.json`."""

    title: str
    ranking: Ranking
    notes: list[Note]
    data: dict[str, Any]
    clients: ClientScores | None = None


def read(folders: Sequence[Path]) -> ReportInput:
    """Reads one sweep, or any number of runs."""
    sweeps = [folder for folder in folders if (folder / sweep_folder.RECORD).exists()]
    if not folders or (sweeps and len(folders) > 1):
        raise InputError("A report covers one sweep folder, or one or more run folders.")
    return _read_sweep(sweeps[0]) if sweeps else _read_runs(folders)


def _read_sweep(folder: Path) -> ReportInput:
    record, finished = sweep_folder.read_record(folder), journal.read_outcomes(folder)
    if not finished:
        raise InputError(f"No trial in {folder} has finished yet.")
    sweep = Sweep.parse(record["experiment"]["sweep"])
    repeated = repeats.read(folder, sweep.confirm_seeds)
    metric = directions.from_record(record, finished)
    ranking = Ranking.of_sweep(sweep, metric, finished, repeated)
    data = files.read_json(folder / "data.json")
    return ReportInput(
        folder.resolve().name, ranking, notes.of_sweep(ranking, record["spaces"]), data
    )


def _read_runs(folders: Sequence[Path]) -> ReportInput:
    """Runs that differ only in their seed become one outcome."""
    runs = {folder: _read_run(folder) for folder in dict.fromkeys(f.resolve() for f in folders)}
    known = {folder: _directions_in(folder, run[0]) for folder, run in runs.items()}
    of_the_first = next(iter(known.values()))
    metric = _shared_metric(list(runs.values()), of_the_first)
    ignored = {"seed", *settings.FREE_KEYS} - {
        "rounds",
        "data.task",
        "data.reader",
        *settings.PATH_KEYS,
    }
    flat = {
        f: {k: v for k, v in experiment_file.flatten(run[0]) if k not in ignored}
        for f, run in runs.items()
    }
    names = dict.fromkeys(name for one in flat.values() for name in one)
    differing = [name for name in names if _differs(name, list(flat.values()))]
    code = {folder: code_copies.fingerprint(folder) for folder in runs}
    unique = len({folder.name for folder in runs}) == len(runs)

    groups: dict[tuple[str, str], Outcome] = {}
    first_folders: dict[str, Path] = {}
    repeated = []
    # In the order of their seeds, so that the scores of two outcomes pair up.
    for folder, (experiment, result, rows) in sorted(runs.items(), key=lambda r: r[1][0]["seed"]):
        point = {name: flat[folder][name] for name in differing if name in flat[folder]}
        fresh = Outcome(folder.name if unique else str(folder), point, experiment)
        fresh.directions = known[folder]
        outcome = groups.setdefault((json.dumps(flat[folder], sort_keys=True), code[folder]), fresh)
        if experiment["seed"] in outcome.seeds:
            repeated.append(folder.name)
            continue
        outcome.seeds.append(experiment["seed"])
        _add_curve(outcome, rows, metric, folder)
        hashes = files.read_json(folder / "data.json").get("held_out_rows", {})
        outcome.rows += [hashes[name] for name in hashes if metric.startswith(name)]
        outcome.tests.append(_defined(metric_names.after_fine_tuning(result["metrics"])))
        outcome.privacy = result.get("privacy")
        outcome.scores.append(outcome.tests[-1].get(metric, outcome.curves[-1][-1][1]))
        outcome.baselines.append(_defined(result.get("baseline", {})))
        first_folders.setdefault(outcome.name, folder)
        if result["status"] != "completed":
            outcome.status, outcome.reason = result["status"], result["reason"]

    judge = Metric(metric, metric_names.higher_is_better(metric, of_the_first))
    ranking = Ranking(list(groups.values()), judge, is_sweep=False)
    found = notes.of_any(ranking)
    if question := verdicts.without_direction(of_the_first):
        found.append(Note(question, False))
    if len(groups) > 1 and not metric.startswith("validation"):
        text = f"These runs have no validation data, so they are ranked on {metric}, which"
        found.append(Note(f"{text} flatters the winner."))
    if repeated:
        text = f"A seed counts once, so these repeats are left out: {listing(repeated, most=8)}."
        found.append(Note(text, False))
    if any(name.startswith("data.") for name in differing):
        # Folders of format 1 do not record their rows, so this may be all that can be said.
        is_all = not all(outcome.rows for outcome in groups.values())
        text = "These runs differ in their data settings; the first run's clients are shown."
        found.append(Note(text, is_all))
    if len({setting for setting, _ in groups}) < len(groups):
        text = "Some runs have the same settings but other code, so they stand apart."
        found.append(Note(text, False))
    title = next(iter(runs)).name if len(runs) == 1 else f"{len(runs)} runs"
    data = files.read_json(folders[0] / "data.json", files.DATA_KEYS)
    return ReportInput(title, ranking, found, data, _client_scores(ranking, first_folders))


def _directions_in(folder: Path, experiment: Mapping[str, Any]) -> dict[str, bool | None]:
    """Returns which way is better for a run's metrics, without running the user's code."""
    path = folder / "model.json"
    recorded = files.read_json(path).get("directions", {}) if path.exists() else {}
    return metric_names.as_recorded(experiment, recorded)


def _add_curve(outcome: Outcome, rows: Sequence[dict[str, str]], metric: str, folder: Path) -> None:
    try:
        sent = [
            float(row.get("bytes_up") or "nan") + float(row.get("bytes_down") or "nan")
            for row in rows
        ]
        evaluated = [
            (row, total)
            for row, total in zip(rows, itertools.accumulate(sent), strict=True)
            if row[metric]
        ]
        outcome.curves.append([[int(row["round"]), float(row[metric])] for row, _ in evaluated])
        for row in rows:
            outcome.count_dropped(row)
    except ValueError as error:
        raise _changed(folder / "metrics.csv") from error
    outcome.traffic.append([] if math.isnan(sum(sent)) else [int(total) for _, total in evaluated])


def _shared_metric(
    runs: Sequence[tuple[dict[str, Any], Any, list[dict[str, str]]]], known: metric_names.Directions
) -> str:
    """Returns the column to rank by, on validation data if every run has any."""
    completed = [rows for _, result, rows in runs if result["status"] == "completed"]
    undefined = {name for rows in completed for name, cell in rows[-1].items() if cell == "nan"}
    columns = set.intersection(*(set(rows[0]) for *_, rows in runs)) - undefined
    columns = {name for name in columns if metric_names.higher_is_better(name, known) is not None}
    asked = list(map(metric_names.column_of, runs[0][0].get("model", {}).get("metrics", [])))
    for held_out in ("validation_", "test_"):
        shared = {name.removeprefix(held_out) for name in columns if name.startswith(held_out)}
        name = metric_names.headline([entry for entry in asked if entry in shared], shared)
        if name in shared:
            return held_out + name
    return "train_loss"


def _client_scores(ranking: Ranking, folders: Mapping[str, Path]) -> ClientScores | None:
    metric = dataclasses.replace(ranking.metric, name=ranking.metric.on_test)
    scores, summaries = {}, []
    for outcome in outcomes.ranked(ranking.trials, ranking.metric):
        path = folders[outcome.name] / "clients.csv"
        table = map(metric_names.after_fine_tuning, _read_table(path) if path.exists() else ())
        rows = sorted((r for r in table if r.get(metric.name)), key=lambda r: r.get("client", ""))
        try:
            for row in rows:
                row.update({name: float(row[name]) for name in (metric.name, "test_examples")})
            summary = verdicts.about_clients(rows, metric.name, outcome.directions)
        except (KeyError, ValueError) as error:
            raise _changed(path) from error
        if summary:
            scores[ranking.label(outcome)] = {row["client"]: row[metric.name] for row in rows}
            summaries.append(f"{ranking.label(outcome)}: {summary}")
    return ClientScores(metric, scores, summaries[0]) if scores else None


def _defined(figures: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if value is not None}


def _differs(key: str, experiments: Sequence[dict[str, Any]]) -> bool:
    """A keyword that some optimizers lack is no difference, but any other missing key is."""
    table, _, name = key.partition(".")
    counts_absence = table not in settings.ROLES or name in settings.Client.own_keys()
    return len({repr(one.get(key)) for one in experiments if key in one or counts_absence}) > 1


def _read_run(folder: Path) -> tuple[dict[str, Any], dict[str, Any], list[dict[str, str]]]:
    if not any((folder / name).is_file() for name in ("metrics.csv", "checkpoint.npz")):
        raise InputError(f"{folder} is neither a run folder nor a sweep folder.")
    if not (folder / "result.json").exists():
        raise InputError(f"The run in {folder} has not finished; resume it with `fedopt run`.")
    result = files.read_json(folder / "result.json", files.RESULT_KEYS)
    rows = _read_table(folder / "metrics.csv")
    # A spreadsheet may have sorted the rows otherwise.
    by_round = {row.get("round"): row for row in rows}
    numbers = [str(number) for number in range(1, result["rounds"] + 1)]
    if not numbers or by_round.keys() != set(numbers) or "train_loss" not in rows[0]:
        raise _changed(folder / "metrics.csv")
    rows = [by_round[number] for number in numbers]
    path = folder / "experiment.toml"
    return (
        files.with_keys(path, experiment_file.read_toml(path), files.EXPERIMENT_KEYS),
        result,
        rows,
    )


def _read_table(path: Path) -> list[dict[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if any(row.values())]
    except (FileNotFoundError, UnicodeError, csv.Error) as error:
        raise _changed(path) from error
    if not rows or None in rows[-1].values():  # It is cut short.
        raise _changed(path)
    return rows


def _changed(path: Path) -> InputError:
    return InputError(f"{path} was changed or damaged; repeat the run's command to restore it.")
