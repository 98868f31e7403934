"""Runs trials in this process."""

import concurrent.futures
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from federated_opt.sweep.execution.trials import TrialQueue, TrialRunner, TrialSpec
from federated_opt.sweep.results.outcomes import Outcome


def run(queue: TrialQueue, runners: Sequence[TrialRunner]) -> None:
    """Runs the queue's trials. Several runners get a thread each.

    That keeps the cores busier than sharing out a cohort does: a round waits for its largest
    client, and for the server.
    """
    # A runner with nothing to do waits for the running trials, whose ends may bring more.
    changed, busy = threading.Condition(), set[TrialRunner]()

    def next_trial(runner: TrialRunner) -> TrialSpec | None:
        with changed:
            while not runner.interrupted:
                if (spec := queue.ask()) is not None:
                    busy.add(runner)
                    return spec
                if not busy:
                    break
                changed.wait()
        return None

    def work(runner: TrialRunner) -> None:
        while (spec := next_trial(runner)) is not None:
            answer = runner.start(spec)
            while not isinstance(answer, Outcome):
                with changed:
                    reason = queue.answer(spec, answer)
                answer = runner.advance(reason)
            with changed:
                queue.finish(answer)
                busy.remove(runner)
                changed.notify_all()

    if (count := len(runners)) == 1:
        return work(runners[0])
    policy = tf.keras.mixed_precision.global_policy()
    with concurrent.futures.ThreadPoolExecutor(count, "federated_opt", _adopt, (policy,)) as pool:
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
