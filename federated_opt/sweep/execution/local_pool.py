"""Runs trials in this process."""

import concurrent.futures
import threading
from typing import Any

import tensorflow as tf

from federated_opt.simulation.resources import Resources
from federated_opt.sweep.execution.trial_runner import Observation, TrialQueue, TrialRunner


def run(queue: TrialQueue, resources: Resources, metric: str, side_by_side: bool) -> None:
    """Runs the queue's trials in turn or, if `side_by_side`, one on each core.

    That keeps the cores busier than sharing out a cohort does: a round waits for its largest
    client, and for the server.
    """
    queue_lock = threading.Lock()

    def work(runner: TrialRunner) -> None:
        while True:
            with queue_lock:
                trial = queue.ask()
            if trial is None:
                return
            answer = runner.start(trial)
            while isinstance(answer, Observation):
                answer = runner.advance(queue.should_prune(trial.name, answer))
            with queue_lock:
                queue.finish(answer)

    lanes = min(resources.cores, queue.remaining) if side_by_side else 1
    if lanes <= 1:
        return work(TrialRunner(resources, queue.seeds, metric))
    runners = [
        TrialRunner(resources.for_thread(resources.cores // lanes), queue.seeds, metric)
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


def _adopt(policy: Any) -> None:
    """Keras 3 keeps its global precision policy per thread."""
    if tf.keras.mixed_precision.global_policy().name != policy.name:
        tf.keras.mixed_precision.set_global_policy(policy)
