"""Runs trials in this process."""

import concurrent.futures
import threading
import typing
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from federated_opt.simulation.resources import Resources
from federated_opt.sweep.execution.trial_runner import (
    Observation,
    Training,
    TrialQueue,
    TrialRunner,
)
from federated_opt.sweep.results.outcomes import Outcome


def run(
    queue: TrialQueue,
    resources: Resources,
    training: Callable[[Resources], Training],
    side_by_side: bool,
) -> None:
    """Runs the queue's trials in turn or, if `side_by_side`, one on each core.

    That keeps the cores busier than sharing out a cohort does: a round waits for its largest
    client, and for the server.
    """
    # A lane with nothing to do waits for the running trials, whose ends may bring more.
    changed, busy = threading.Condition(), set[TrialRunner]()

    def next_trial(runner: TrialRunner) -> Outcome | None:
        with changed:
            while not runner.interrupted:
                if (trial := queue.ask()) is not None:
                    busy.add(runner)
                    return trial
                if not busy:
                    break
                changed.wait()
        return None

    def work(runner: TrialRunner) -> None:
        while (trial := next_trial(runner)) is not None:
            answer = runner.start(trial)
            while isinstance(answer, Observation):
                with changed:
                    reason = queue.should_prune(trial.name, answer)
                answer = runner.advance(reason)
            with changed:
                queue.finish(typing.cast(Outcome, answer))
                busy.remove(runner)
                changed.notify_all()

    lanes = min(resources.cores, queue.most_at_once) if side_by_side else 1
    if lanes <= 1:
        return work(TrialRunner(training(resources), queue.seeds))
    runners = [
        TrialRunner(training(resources.for_thread(resources.cores // lanes)), queue.seeds)
        for _ in range(lanes)
    ]
    policy = tf.keras.mixed_precision.global_policy()
    with concurrent.futures.ThreadPoolExecutor(lanes, "federated_opt", _adopt, (policy,)) as pool:
        try:
            for lane in concurrent.futures.as_completed([pool.submit(work, r) for r in runners]):
                lane.result()
        finally:
            for runner in runners:
                runner.interrupted = True
            with changed:
                changed.notify_all()


def _adopt(policy: Any) -> None:
    """Keras 3 keeps its global precision policy per thread."""
    if tf.keras.mixed_precision.global_policy().name != policy.name:
        tf.keras.mixed_precision.set_global_policy(policy)
