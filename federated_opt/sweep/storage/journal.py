"""The Optuna study of a sweep folder, which is the record of its trials."""

import copy
import dataclasses
import json
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend

from federated_opt.core.errors import InputError
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.results.outcomes import Outcome

FILE = "journal.log"
TRIALS = "trials.csv"
STUDY = "sweep"
OUTCOME = "outcome"  # The user attribute that holds a trial's `Outcome`.


class _FolderLock:
    """The folder is locked already. Optuna's own lock file would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def open_storage(folder: Path) -> optuna.storages.JournalStorage:
    """Replays the journal."""
    try:
        return optuna.storages.JournalStorage(JournalFileBackend(str(folder / FILE), _FolderLock()))  # type: ignore[arg-type]
    except (json.JSONDecodeError, KeyError, ValueError) as error:
        raise InputError(
            f"{folder / FILE} is damaged. Restore it from a copy, or start again with another "
            "`--out`."
        ) from error


def drop_torn_line(folder: Path) -> None:
    """Cuts off a last line that a crash left unfinished, so that new lines do not join it."""
    if (path := folder / FILE).exists():
        with path.open("r+b") as file:
            file.truncate(file.read().rfind(b"\n") + 1)


def check_present(folder: Path) -> None:
    """Refuses a folder whose tables show trials of which the journal is gone."""
    path = folder / FILE
    if (folder / TRIALS).exists() and not (path.exists() and path.stat().st_size):
        raise InputError(
            f"{path} is missing or empty, and it is the only record of the trials. Restore it from "
            "a copy, or start again with another `--out`."
        )


def read_outcomes(folder: Path) -> list[Outcome]:
    """Returns the finished trials in order. Of one that ran again, the later run counts."""
    check_present(folder)
    storage = open_storage(folder) if (folder / FILE).exists() else None
    if storage is None or not optuna.get_all_study_names(storage):
        return []
    trials = optuna.load_study(study_name=STUDY, storage=storage).get_trials(deepcopy=False)
    stored = (trial.user_attrs[OUTCOME] for trial in trials if OUTCOME in trial.user_attrs)
    by_number = {int(fields["name"]): Outcome(**fields) for fields in stored}
    return [by_number[number] for number in sorted(by_number)]


class Writer:
    """Adds each trial in one line when it ends, so that a kill leaves it whole or absent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._study: optuna.Study | None = None

    def add(self, trial: optuna.trial.FrozenTrial, outcome: Outcome, metric: Metric) -> None:
        """Stores Optuna's view of a trial, with its whole outcome."""
        if self._study is None:
            self._study = optuna.create_study(
                storage=open_storage(self._folder),
                study_name=STUDY,
                direction="maximize" if metric.higher_is_better else "minimize",
                load_if_exists=True,
            )
        trial = copy.copy(trial)
        trial.user_attrs = {OUTCOME: dataclasses.asdict(outcome)}
        self._study.add_trial(trial)
