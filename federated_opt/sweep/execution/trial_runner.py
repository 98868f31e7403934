"""Trains one trial, on this machine or on a worker."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from federated_opt.core.errors import InputError
from federated_opt.experiment import settings, user_code
from federated_opt.sweep.results.outcomes import Outcome

if TYPE_CHECKING:
    from federated_opt.engines.base import PendingRound


class SweepError(InputError):
    """A fault that every trial would have, so it ends the sweep."""


class Observation(NamedTuple):
    """The first seed's `[round, metric]` so far, on which a trial may be stopped."""

    curve: list[list[float]]


Answer: TypeAlias = "Observation | PendingRound | Outcome"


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
    ) -> Generator["PendingRound | None", None, None]:
        """Pauses after each round, and adds to the outcome's last curve, its rounds and scores.

        Before a round it may offer that round, to be run together with those of other trials.
        """


class TrialRunner:
    """Runs trials one after another, pausing at each observation.

    Attributes:
        interrupted: Set from another thread to raise `KeyboardInterrupt` before the next round.
    """

    def __init__(self, training: Training, seeds: int, offers_rounds: bool = False) -> None:
        """With `offers_rounds`, it also pauses at each round that the training offers."""
        self._training, self._seeds, self._offers_rounds = training, seeds, offers_rounds
        self.interrupted = False

    def start(self, trial: Outcome) -> Answer:
        """Runs a trial, given its name, point and experiment, up to the first pause."""
        self._outcome = Outcome(trial.name, trial.point, trial.experiment, rounds=0)
        self._steps = self._train(self._outcome)
        return self.advance(reason_to_stop=None)

    def advance(self, reason_to_stop: str | None) -> Answer:
        """Runs on to the next pause or to the end, unless told to stop."""
        outcome = self._outcome
        try:
            with user_code.exit_is_failure():
                if reason_to_stop is None:
                    return next(self._steps, outcome)
                self._steps.close()
                outcome.status, outcome.reason = "pruned", reason_to_stop
        except (ConnectionError, MemoryError, SweepError):
            raise  # This is no fault of the trial's, so it stays open, to be resumed.
        except Exception as error:
            outcome.status = "failed"
            outcome.reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        return outcome

    def _train(self, outcome: Outcome) -> Generator[Answer, None, None]:
        tables = {name: table for name, table in outcome.experiment.items() if name != "sweep"}
        first = settings.Experiment.parse(tables)
        for repeat in range(self._seeds):
            experiment = dataclasses.replace(first, seed=(first.seed + repeat) % 2**31)
            curve: list[list[float]] = []
            outcome.curves.append(curve)
            with contextlib.closing(self._training(experiment, outcome)) as rounds:
                number = 0
                for pending in rounds:
                    if self.interrupted:
                        raise KeyboardInterrupt
                    if pending is not None:
                        yield from [pending] if self._offers_rounds else []
                        continue
                    number += 1
                    if repeat == 0 and curve and curve[-1][0] == number < experiment.rounds:
                        yield Observation(list(curve))
            if outcome.status != "completed":
                return
