"""Trains one trial, on this machine or on a worker."""

import dataclasses
import math
import threading
from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

from federated_opt.core.errors import InputError
from federated_opt.simulation.experiment import metric_names, settings, user_code
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.round.progress import Row
from federated_opt.simulation.trainer import Trainer
from federated_opt.sweep.results.outcomes import Outcome

# Keras's seed is global, and so is the data that the threads share.
_SETTING_UP = threading.Lock()


class Observation(NamedTuple):
    """The first seed's metric part-way through, on which a trial may be pruned."""

    round: int
    value: float


class TrialQueue(Protocol):
    """Hands out trials, each to be run with `seeds` seeds, and takes their outcomes back."""

    seeds: int
    total: int
    on_finish: Callable[[], object]

    @property
    def remaining(self) -> int:
        """The number of trials that have not finished."""

    def ask(self) -> Outcome | None:
        """Returns the next trial to run, as an outcome with no results yet, or `None`."""

    def should_prune(self, name: str, observation: Observation) -> bool:
        """Reports a trial's progress, and returns whether to stop it."""

    def finish(self, outcome: Outcome) -> None:
        """Records a trial's end, and calls `on_finish`."""


class TrialRunner:
    """Runs trials one after another, pausing at each observation.

    Attributes:
        interrupted: Set from another thread to raise `KeyboardInterrupt` before the next round.
    """

    def __init__(self, resources: Resources, seeds: int, metric: str) -> None:
        self._resources, self._seeds, self._metric = resources, seeds, metric
        self.interrupted = False

    def start(self, trial: Outcome) -> Observation | Outcome:
        """Runs a trial, given its name, point and experiment, up to the first pause."""
        self._outcome = Outcome(trial.name, trial.point, trial.experiment)
        self._steps = self._train(self._outcome)
        return self.advance(prune=False)

    def advance(self, prune: bool) -> Observation | Outcome:
        """Runs to the next pause or to the end, unless told to prune."""
        outcome = self._outcome
        if prune:
            self._steps.close()
            outcome.status = "pruned"
            outcome.reason = f"below the median trial in round {outcome.curves[0][-1][0]}"
            return outcome
        try:
            with user_code.exit_is_failure():
                return next(self._steps, outcome)
        except (ConnectionError, MemoryError):
            raise  # The machine's fault, not the trial's: it stays open, to be resumed.
        except Exception as error:
            outcome.status = "failed"
            outcome.reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            return outcome

    def _train(self, outcome: Outcome) -> Generator[Observation, None, None]:
        first = settings.Experiment.parse(outcome.experiment)
        for repeat in range(self._seeds):
            experiment = dataclasses.replace(first, seed=(first.seed + repeat) % 2**31)
            with _SETTING_UP:
                trainer = Trainer(experiment, self._resources, test_while_training=False)
                trainer.engine()
                baseline = trainer.evaluator.baseline
            if repeat == 0:
                outcome.experiment = trainer.experiment.to_dict()
            outcome.curves.append([])
            while not trainer.finished:
                if self.interrupted:
                    raise KeyboardInterrupt
                row = trainer.step()
                if _has_diverged(trainer, outcome):
                    return
                if "validation_loss" in row:
                    outcome.curves[-1].append([row["round"], self._value_in(row)])
                    if repeat == 0 and not trainer.finished:
                        yield Observation(row["round"], row[self._metric])
            figures = trainer.metrics()
            if fine_tuned := trainer.fine_tuned():
                figures, last = fine_tuned[1], trainer.kept().round
                if _has_diverged(trainer, outcome):
                    return
                point = next(point for point in outcome.curves[-1] if point[0] == last)
                point[1] = figures[self._metric]
            outcome.scores.append(figures[self._metric])
            outcome.tests.append(metric_names.of_set("test", figures))
            outcome.baselines.append(baseline)
            outcome.privacy = trainer.privacy(experiment.rounds)
            if trainer.progress.best is not None:
                outcome.kept_rounds.append(trainer.progress.best.round)

    def _value_in(self, row: Row) -> float:
        if self._metric not in row:
            raise InputError(f"This model has no {self._metric}; change `sweep.metric`.")
        if not math.isfinite(row[self._metric]):
            raise InputError(
                f"{self._metric} is undefined in round {row['round']}. The validation rows may "
                "lack a class; raise `data.validation_fraction`."
            )
        return row[self._metric]


def _has_diverged(trainer: Trainer, outcome: Outcome) -> bool:
    """Returns whether the run has blown up, and marks the outcome if so."""
    if reason := trainer.progress.divergence:
        outcome.status = "diverged"
        outcome.reason = (
            f"round {trainer.progress.rounds}, seed {trainer.experiment.seed}: {reason}"
        )
    return reason is not None
