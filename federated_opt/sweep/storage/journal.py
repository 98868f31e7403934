"""The stored outcomes: the trials in an Optuna study, and the finalists' repeats on fresh seeds."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend

from federated_opt.core.errors import InputError
from federated_opt.experiment.metric_names import Metric
from federated_opt.migrations import older_sweeps
from federated_opt.simulation.storage import files
from federated_opt.sweep.results.outcomes import Outcome, SeedResult

FILE = "journal.log"
REPEATS = "confirmation.json"
SCOUTS = "scouts.json"
TRIALS = "trials.csv"
_STUDY = "sweep"
_OUTCOME = "outcome"  # The user attribute that holds a trial's record.
_REMEDY = "Restore it from a copy, or start again with another `--out`."

# A record has these fields of `Outcome` as they are, and a list for each field of `SeedResult`.
_FIELDS = (
    *("name", "point", "experiment", "status", "reason"),
    *("rounds", "dropped_clients", "privacy", "metric", "directions"),
)
_LISTS = {
    "curve": "curves",
    "traffic": "traffic",
    "score": "scores",
    "test": "tests",
    "trivial": "baselines",
    "kept_round": "kept_rounds",
    "rows": "rows",
    "partition": "partitions",
    "shifts": "shifts",
    "loss": "losses",
    "fair_score": "fair_scores",
    "rates": "rates",
}


def _to_record(outcome: Outcome) -> dict[str, Any]:
    record = {name: getattr(outcome, name) for name in _FIELDS}
    for field, key in _LISTS.items():
        # Seeds that an older release trained lack some fields, which later seeds have.
        values = [getattr(seed, field) for seed in outcome.seeds]
        record[key] = values if any(value is not None for value in values) else []
    return record


def _from_record(stored: Mapping[str, Any]) -> Outcome:
    record = older_sweeps.upgraded_trial(stored)
    first, lists = (
        record["experiment"].get("seed", 0),
        {f: record.get(k, ()) for f, k in _LISTS.items()},
    )
    seeds = [
        SeedResult(
            (first + n) % 2**31, **{f: each[n] for f, each in lists.items() if n < len(each)}
        )
        for n in range(len(record["curves"]))
    ]
    return Outcome(seeds=seeds, **{name: record[name] for name in _FIELDS if name in record})


class _FolderLock:
    """The folder is locked already. Optuna's own lock file would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _open_storage(folder: Path) -> optuna.storages.JournalStorage:
    try:
        return optuna.storages.JournalStorage(JournalFileBackend(str(folder / FILE), _FolderLock()))  # type: ignore[arg-type]
    except (KeyError, ValueError) as error:
        raise InputError(f"{folder / FILE} is damaged. {_REMEDY}") from error


def drop_torn_line(folder: Path) -> None:
    """Cuts off a last line that a crash left unfinished, so that new lines do not join it."""
    if (path := folder / FILE).exists():
        with path.open("r+b") as file:
            file.truncate(file.read().rfind(b"\n") + 1)


def read_outcomes(folder: Path) -> list[Outcome]:
    """Returns the finished trials in order. Of one that ran again, the later run counts."""
    if not ((path := folder / FILE).exists() and path.stat().st_size):
        if (folder / TRIALS).exists():
            raise InputError(
                f"{path} is missing or empty, and it is the only record of the trials. {_REMEDY}"
            )
        return []
    if not optuna.get_all_study_names(storage := _open_storage(folder)):
        return []
    trials = optuna.load_study(study_name=_STUDY, storage=storage).get_trials(deepcopy=False)
    stored = (trial.user_attrs[_OUTCOME] for trial in trials if _OUTCOME in trial.user_attrs)
    by_number = {int(record["name"]): record for record in stored}
    return [_from_record(by_number[number]) for number in sorted(by_number)]


@dataclasses.dataclass
class Writer:
    """Adds each trial in one line when it ends, so that a kill leaves it whole or absent."""

    _folder: Path
    _study: optuna.Study | None = None

    def add(self, trial: optuna.trial.FrozenTrial, outcome: Outcome, metric: Metric) -> None:
        """Stores Optuna's view of a trial, with its whole outcome."""
        self._study = self._study or optuna.create_study(
            storage=_open_storage(self._folder),
            study_name=_STUDY,
            direction="maximize" if metric.higher_is_better else "minimize",
            load_if_exists=True,
        )
        trial.set_user_attr(_OUTCOME, _to_record(outcome))
        self._study.add_trial(trial)


def read_repeats(folder: Path) -> dict[str, Outcome]:
    """Returns the runs on fresh seeds, by their trial's name."""
    if not (path := folder / REPEATS).exists():
        return {}
    try:
        return {record["name"]: _from_record(record) for record in files.read_json(path)["repeats"]}
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and repeat the sweep.") from error


def read_scouts(folder: Path) -> list[dict[str, Any]]:
    """Returns a `candidate` and its `rates`, for each candidate whose scout has ended."""
    path = folder / SCOUTS
    return files.read_json(path, ["scouts"])["scouts"] if path.exists() else []


def write_scouts(folder: Path, scouts: Iterable[Mapping[str, Any]]) -> None:
    """Replaces those records."""
    files.write_json(folder / SCOUTS, {"scouts": list(scouts)})


def write_repeats(folder: Path, repeats: Iterable[Outcome]) -> None:
    """Replaces the folder's repeats."""
    files.write_text(
        folder / REPEATS, json.dumps({"repeats": list(map(_to_record, repeats))}) + "\n"
    )
