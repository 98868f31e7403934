"""Trains one trial, on this machine or on a worker."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, Protocol, TypeAlias

from federated_opt.core.errors import InputError
from federated_opt.experiment import settings, user_code
from federated_opt.sweep.results.outcomes import Outcome


class SweepError(InputError):
    """A fault that every trial would have, so it ends the sweep."""


class Observation(NamedTuple):
    """The first seed's `[round, metric]` so far, on which a trial may be stopped."""

    curve: list[list[float]]


Answer: TypeAlias = Observation | Outcome


class TrialQueue(Protocol):
    """Hands out trials, each to be run with `seeds` seeds, and takes their outcomes back."""

    seeds: int
    on_finish: Callable[..., object]

    @property
    def progress(self) -> tuple[int, int]:
        """The work that is done, and all the work."""

    @property
    def most_at_once(self) -> int:
        """How many trials could run side by side. It is 0 if none is left."""

    def ask(self) -> Outcome | None:
        """Returns the next trial as an outcome with no results yet.

        After `None`, only the end of a running trial can bring another.
        """

    def should_prune(self, name: str, observation: Observation) -> str | None:
        """Returns the reason to stop a trial, if there is one."""

    def finish(self, outcome: Outcome) -> None:
        """Records a trial's end, and calls `on_finish` with it."""


class Training(Protocol):
    """Trains one seed of a trial."""

    def __call__(
        self, experiment: settings.Experiment, outcome: Outcome
    ) -> Generator[None, None, None]:
        """Pauses after each round, and adds to the outcome's last curve, its rounds and scores."""


class TrialRunner:
    """Runs trials one after another, pausing at each observation.

    Attributes:
        interrupted: Set from another thread to raise `KeyboardInterrupt` before the next round.
    """

    def __init__(self, training: Training, seeds: int) -> None:
        self._training, self._seeds, self.interrupted = training, seeds, False

    def start(self, trial: Outcome) -> Answer:
        """Runs a trial, given its name, point and experiment, up to the first pause."""
        self._outcome = unstarted(trial)
        self._steps = self._train(self._outcome)
        return self.advance(reason_to_stop=None)

    def advance(self, reason_to_stop: str | None) -> Answer:
        """Runs on to the next pause or to the end, unless told to stop."""
        with failing(outcome := self._outcome):
            if reason_to_stop is None:
                return next(self._steps, outcome)
            self._steps.close()
            outcome.status, outcome.reason = "pruned", reason_to_stop
        return outcome

    def _train(self, outcome: Outcome) -> Generator[Observation, None, None]:
        for experiment in seeds_of(outcome, self._seeds):
            with contextlib.closing(self._training(experiment, outcome)) as rounds:
                for number, _ in enumerate(rounds, 1):
                    if self.interrupted:
                        raise KeyboardInterrupt
                    curve, is_first_seed = outcome.curves[-1], len(outcome.curves) == 1
                    is_running = outcome.status == "completed" and not outcome.scores
                    is_evaluated = curve and curve[-1][0] == number < experiment.rounds
                    if is_first_seed and is_running and is_evaluated:
                        yield Observation(list(curve))


def unstarted(trial: Outcome) -> Outcome:
    """Returns the outcome to which a trial's training adds."""
    return Outcome(trial.name, trial.point, trial.experiment, rounds=0)


def seeds_of(outcome: Outcome, count: int) -> Iterator[settings.Experiment]:
    """Yields a trial's experiment for each seed, and opens its curve, until one goes wrong."""
    tables = {name: table for name, table in outcome.experiment.items() if name != "sweep"}
    first = settings.Experiment.parse(tables)
    for repeat in range(count):
        if outcome.status == "completed":
            outcome.curves.append([])
            yield dataclasses.replace(first, seed=(first.seed + repeat) % 2**31)


@contextlib.contextmanager
def failing(outcome: Outcome) -> Iterator[None]:
    """Has an error fail this trial, and not the sweep."""
    try:
        with user_code.exit_is_failure():
            yield
    except (ConnectionError, MemoryError, SweepError):
        raise  # This is no fault of the trial's, so it stays open, to be resumed.
    except Exception as error:
        outcome.status = "failed"
        outcome.reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
