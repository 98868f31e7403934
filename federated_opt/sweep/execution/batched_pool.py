"""Runs many trials round by round together, so that their clients share blocks."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from federated_opt.engines.base import Engine, Request, RoundResult
from federated_opt.sweep.execution import trial_runner
from federated_opt.sweep.execution.simulated import SeedRun, Simulation
from federated_opt.sweep.execution.trial_runner import TrialQueue
from federated_opt.sweep.results.outcomes import Outcome

# More would hardly be faster, and an interruption loses the trials that are under way.
_CLIENTS_FOR_ONE_ENGINE = 256
_MOST_CLIENTS = 1024
_MOST_BYTES = 2**28  # Of clients' states. One trial may take a group past it.


class _Trial:
    """A trial that goes through its seeds, and tells the queue when it has ended.

    Attributes:
        run: The seed that is in training.
        is_live: Whether it has not ended.
    """

    run: SeedRun

    def __init__(self, asked: Outcome, queue: TrialQueue, simulation: Simulation) -> None:
        self._queue, self._simulation, self.is_live = queue, simulation, True
        self._outcome = trial_runner.unstarted(asked)
        self._seeds = trial_runner.seeds_of(self._outcome, queue.seeds)
        with self._advancing():
            self.run = SeedRun(simulation, next(self._seeds), self._outcome)

    def request(self) -> Request | None:
        """Returns its next round, unless drawing that ends it."""
        with self._advancing():
            return self.run.trainer.request(self.run.state)
        return None

    def take(self, request: Request, result: RoundResult) -> None:
        """Records a round that was run together with others."""
        with self._advancing():
            self.run.record(self.run.trainer.after(self.run.state, request, result, seconds=0))

    def step(self) -> None:
        """Runs a round by itself."""
        with self._advancing():
            self.run.step()

    @contextlib.contextmanager
    def _advancing(self) -> Iterator[None]:
        """Moves on to the next seed, or to the end, if the enclosed work has led there."""
        outcome = self._outcome
        with trial_runner.failing(outcome):
            yield
            if self.run.is_over and (experiment := next(self._seeds, None)):
                self.run = SeedRun(self._simulation, experiment, outcome)
        if outcome.status != "completed" or self.run.is_over:
            self.is_live = False
            self._queue.finish(outcome)


def run(queue: TrialQueue, simulation: Simulation) -> None:
    """Runs the queue's trials, which must not learn from each other.

    They start in groups, since a trial that joined later would train on another seed's data
    whenever its group moved on. A trial that cannot be batched runs to its end as it starts.
    """
    while group := _start_group(queue, simulation):
        while group := [trial for trial in group if trial.is_live]:
            by_engine = collections.defaultdict(list)
            for trial in group:
                by_engine[trial.run.engine].append(trial)
            for engine, trials in by_engine.items():
                _run_round(engine, trials)


def _start_group(queue: TrialQueue, simulation: Simulation) -> list[_Trial]:
    group, clients, size = [], collections.Counter[Engine](), 0
    while (asked := queue.ask()) is not None:
        trial = _Trial(asked, queue, simulation)
        while trial.is_live and not trial.run.engine.is_batched:
            trial.step()
        if trial.is_live:
            group.append(trial)
            clients[trial.run.engine] += trial.run.trainer.experiment.clients_per_round
            size += trial.run.trainer.bytes_of_states
            is_full = clients[trial.run.engine] >= _CLIENTS_FOR_ONE_ENGINE
            if is_full or clients.total() >= _MOST_CLIENTS or size >= _MOST_BYTES:
                break
    return group


def _run_round(engine: Engine, trials: Sequence[_Trial]) -> None:
    requests = {trial: request for trial in trials if (request := trial.request()) is not None}
    try:
        results = engine.run(list(requests.values())) if requests else []
    except tf.errors.InvalidArgumentError:
        for trial in requests:  # Then only the trial that is at fault fails.
            trial.step()
        return
    for (trial, request), result in zip(requests.items(), results, strict=True):
        trial.take(request, result)
