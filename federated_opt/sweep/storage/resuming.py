"""Decides whether a folder holds this sweep, and records the sweep there."""

import json
from pathlib import Path
from typing import Any

import tomli_w

from federated_opt.simulation.experiment import experiment_file, settings
from federated_opt.simulation.storage import files, run_folder
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.storage import journal, sweep_folder

_FREE_KEYS = (*dimensions.FREE_KEYS, *(key for key in settings.FREE_KEYS if key != "rounds"))
_SPACE_KEYS = ("sweep.space", "sweep.candidates")


def open_folder(folder: Path, plan: Plan, metric: str, fingerprint: str) -> Plan:
    """Returns the plan to follow in a claimed folder, after refusing one that does not fit it."""
    experiment = {
        **settings.Experiment.parse(plan.base).to_dict(),
        "sweep": plan.settings.to_dict(),
    }
    if (folder / sweep_folder.RECORD).exists():
        plan = _continue(folder, plan, experiment, fingerprint)
    record = {
        "format_version": sweep_folder.FORMAT_VERSION,
        "experiment": experiment,
        "metric": metric,
        "spaces": [arm.to_plain() for arm in plan.arms],
        "earlier_spaces": [[arm.to_plain() for arm in arms] for arms in plan.earlier_arms],
        "fingerprint": fingerprint,
        "versions": run_folder.versions(),
    }
    files.write_text(folder / sweep_folder.RECORD, json.dumps(record, indent=1) + "\n")
    files.write_text(folder / "experiment.toml", tomli_w.dumps(experiment))
    return plan


def _continue(folder: Path, plan: Plan, experiment: dict[str, Any], fingerprint: str) -> Plan:
    stored = sweep_folder.read_record(folder)
    recorded = [*stored.get("earlier_spaces", []), stored["spaces"]]
    changes = experiment_file.changes(stored["experiment"], experiment, _FREE_KEYS)
    widened = None
    if changes and all(change.startswith(_SPACE_KEYS) for change in changes):
        widened = plan.widened(recorded)
        changes = [] if widened else changes
    if not changes and stored["fingerprint"] != fingerprint:
        changes.append("the data or the model has changed")
    if (plan.settings.trials or 0) < (stored["experiment"]["sweep"].get("trials") or 0):
        done = max((int(trial.name) + 1 for trial in journal.read_outcomes(folder)), default=0)
        if done > (plan.settings.trials or done):
            changes.append(f"it has run {done} trials, and `sweep.trials` is now lower")
    files.refuse_changes(folder, "sweep", changes)
    return widened or plan.resumed(recorded)
