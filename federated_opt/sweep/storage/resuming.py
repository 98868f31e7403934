"""Decides whether a folder holds this sweep, and records the sweep there."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from federated_opt.core.errors import InputError
from federated_opt.data import examples
from federated_opt.experiment import experiment_file, moves, settings
from federated_opt.experiment.code_record import CodeRecord
from federated_opt.experiment.metric_names import Metric
from federated_opt.migrations import formats
from federated_opt.simulation.storage import code_copies, files, run_folder
from federated_opt.sweep.planning import dimensions, pipelines
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.storage import directions, journal, repeats, sweep_folder

_FREE_KEYS = (
    *dimensions.FREE_KEYS,
    *(key for key in settings.FREE_KEYS if key != "rounds"),
    "sweep.direction",  # `directions.settled` compares it with the direction in use.
)
_SPACE_KEYS = ("sweep.space", "sweep.candidates")


class Inputs(NamedTuple):
    """What decides a sweep's results, beside its settings.

    Attributes:
        hashes: A hash of each source's data, and of a model that was given in Python.
        code: The user's code.
    """

    hashes: list[str]
    code: CodeRecord


def open_folder(folder: Path, plan: Plan, metric: Metric | None, inputs: Inputs) -> Plan:
    """Returns the plan to follow in a claimed folder, after refusing one that does not fit it."""
    parsed, pipeline = settings.Experiment.parse(plan.base), plan.settings.pipeline
    tables = parsed.to_dict() if pipeline is None else pipelines.settings_of(parsed, pipeline)
    experiment = {**tables, "sweep": plan.settings.to_dict()}
    experiment_file.map_values(experiment, _refuse_none)
    if (folder / sweep_folder.RECORD).exists():
        journal.check_present(folder)
        journal.drop_torn_line(folder)
        if any(trial.status != "failed" for trial in journal.read_outcomes(folder)):
            plan = _continue(folder, plan, experiment, inputs)
        else:
            # Nothing would be lost, and mending what failed may take other settings or code.
            sweep_folder.read_record(folder)
            for name in (journal.TRIALS, journal.FILE):
                (folder / name).unlink(missing_ok=True)
    record = {
        "format_version": formats.NEWEST,
        "experiment": experiment,
        **directions.to_record(metric),
        "spaces": plan.spaces(),
        "earlier_spaces": [
            [candidate.to_plain() for candidate in candidates]
            for candidates in plan.earlier_candidates
        ],
        "fingerprint": examples.digest([], inputs.hashes),
        "code": code_copies.digests(inputs.code),
        "versions": run_folder.versions(),
    }
    files.write_text(folder / sweep_folder.RECORD, json.dumps(record, indent=1) + "\n")
    code_copies.write(folder, inputs.code)
    files.write_text(folder / "experiment.toml", experiment_file.dumps(experiment, folder))
    return plan


def _refuse_none(key: str, value: Any) -> None:
    if value is None:
        raise InputError(
            f"`{key}` is None, which an experiment file cannot hold. Leave it out, or use "
            "[sweep.candidates] to compare trials with and without it."
        )


def _continue(folder: Path, plan: Plan, experiment: dict[str, Any], inputs: Inputs) -> Plan:
    as_stored = sweep_folder.read_record(folder)
    moved = moves.find(as_stored["experiment"], experiment)
    stored = json.loads(moves.follow_in_json(json.dumps(as_stored), moved))
    recorded = [*stored.get("earlier_spaces", []), stored["spaces"]]

    differences = experiment_file.changes(stored["experiment"], experiment, _FREE_KEYS)
    only_the_space = differences and all(key.startswith(_SPACE_KEYS) for key in differences)
    widened = plan.widened(recorded) if only_the_space else None
    changes = [] if widened else list(differences.values())
    if not changes:
        changes = code_copies.edits(folder, stored.get("code"), inputs.code, widened is not None)
    if not changes and stored["fingerprint"] != _fingerprint_for(stored, plan, inputs):
        changes.append("the data or the model has changed")
    if (plan.settings.trials or 0) < (stored["experiment"]["sweep"].get("trials") or 0):
        done = max((int(trial.name) + 1 for trial in journal.read_outcomes(folder)), default=0)
        if done > (plan.settings.trials or done):
            changes.append(f"it has run {done} trials, and `sweep.trials` is now lower")
    if (plan.settings.budget or 0) < (budget := stored["experiment"]["sweep"].get("budget", 0)):
        changes.append(f"it had a `sweep.budget` of {budget}, which can be raised but not lowered")
    elif plan.settings.budget and not budget:
        changes.append("it was counted in trials, and now has a `sweep.budget`")
    files.refuse_changes(folder, "sweep", changes)

    # The record is rewritten last, so a crash here leaves a move that is found again.
    for path in (folder / journal.FILE, folder / repeats.FILE):
        if moved and path.exists():
            files.write_text(path, moves.follow_in_json(path.read_text(encoding="utf-8"), moved))
    return widened or plan.resumed(recorded)


def _fingerprint_for(stored: dict[str, Any], plan: Plan, inputs: Inputs) -> str:
    """Hashes the inputs as the stored record's format did. Format 1 included the models' files."""
    if stored["format_version"] > 1:
        return examples.digest([], inputs.hashes)
    paths = {probe.model.name.rpartition(":")[0] for probe in plan.probes()}
    texts = [Path(path).read_bytes() for path in sorted(paths) if path.endswith(".py")]
    return examples.digest([], (inputs.hashes, texts))
