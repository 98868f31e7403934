"""Runs many trials round by round together, so that their clients share blocks."""

import contextlib

import tensorflow as tf

from federated_opt.engines import local
from federated_opt.engines.base import PendingRound
from federated_opt.sweep.execution.trial_runner import (
    Answer,
    Observation,
    Training,
    TrialQueue,
    TrialRunner,
)

# More would hardly be faster, and an interruption loses the trials that are under way.
_MOST_CLIENTS = 256
_MOST_BYTES = 2**28  # Of clients' states. One trial may take a group past it.


def run(queue: TrialQueue, training: Training) -> None:
    """Runs the queue's trials, which must not learn from each other.

    They start in groups, since a trial that joined later would train on another seed's data
    whenever its group moved on. A trial that cannot be batched runs to its end as it starts.
    """
    while waiting := _start_group(queue, training):
        while waiting:
            # A round that is left without a result runs by itself, and so only its own trial fails.
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                local.run_together(list(waiting.values()))
            waiting = {
                runner: pending
                for runner in waiting
                if (pending := _next_round(queue, runner, runner.advance(reason_to_stop=None)))
            }


def _start_group(queue: TrialQueue, training: Training) -> dict[TrialRunner, PendingRound]:
    """Returns each new trial's first round."""
    group, clients, size = {}, 0, 0
    while clients < _MOST_CLIENTS and size < _MOST_BYTES and (trial := queue.ask()) is not None:
        runner = TrialRunner(training, queue.seeds, offers_rounds=True)
        if pending := _next_round(queue, runner, runner.start(trial)):
            group[runner] = pending
            clients += max(1, len(pending.cohort.assignments))
            size += pending.state_bytes
    return group


def _next_round(queue: TrialQueue, runner: TrialRunner, answer: Answer) -> PendingRound | None:
    """Takes a trial on to its next round, or else records its end."""
    while isinstance(answer, Observation):
        answer = runner.advance(reason_to_stop=None)
    if isinstance(answer, PendingRound):
        return answer
    queue.finish(answer)
    return None
