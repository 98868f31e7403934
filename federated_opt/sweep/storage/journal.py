"""The Optuna study of a sweep folder, which is the record of its trials."""

import json
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend

from federated_opt.core.errors import InputError
from federated_opt.sweep.results.outcomes import Outcome

FILE = "journal.log"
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


def outcomes_in(study: optuna.Study) -> list[Outcome]:
    """Returns the finished trials, in order."""
    trials = study.get_trials(deepcopy=False)
    return [Outcome(**trial.user_attrs[OUTCOME]) for trial in trials if OUTCOME in trial.user_attrs]


def read_outcomes(folder: Path) -> list[Outcome]:
    """Returns the finished trials of a folder, which may be in use."""
    storage = open_storage(folder) if (folder / FILE).exists() else None
    if storage is None or not optuna.get_all_study_names(storage):
        return []
    return outcomes_in(optuna.load_study(study_name=STUDY, storage=storage))
