"""Scores weights on held-out rows. It runs in this process, whatever the engine."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from federated_opt.simulation.data.store import Inputs
from federated_opt.simulation.tasks.graphs import specs_of, trace
from federated_opt.simulation.tasks.keras_task import KerasTask
from federated_opt.simulation.tasks.task_pool import TaskPool

_BATCH_SIZE = 256


class Evaluator:
    """Shares the batches of an evaluation among a pool's threads."""

    def __init__(self, tasks: TaskPool) -> None:
        self._tasks = tasks
        first = tasks.first
        specs = specs_of(first.read()), *first.shape.specs(), tf.TensorSpec([None], tf.int32)
        self._lanes = [trace(functools.partial(_batch_sums, task), *specs) for task in tasks.all]

    def evaluate(
        self, weights: Sequence[tf.Tensor], inputs: Inputs, rows: np.ndarray
    ) -> dict[str, float]:
        """Returns the loss and the task's metrics over `rows`."""
        batches = np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE))

        def run_lane(index: int, lane: Callable[..., tf.Tensor]) -> list[np.ndarray]:
            share = batches[index :: len(self._lanes)]
            return [lane(weights, inputs.x, inputs.y, batch).numpy() for batch in share]

        jobs = [functools.partial(run_lane, *job) for job in enumerate(self._lanes)]
        by_batch = [sums for lane in self._tasks.run(jobs) for sums in lane]
        # Sorting makes the sum independent of the number of threads.
        count, loss, score = np.sort(by_batch, axis=0).sum(0).tolist()
        loss, score = loss / max(count, 1), score / max(count, 1)
        if not self._tasks.first.shape.is_regression:
            return {"loss": loss, "accuracy": score}
        scale = inputs.data.encoded.target_scale
        return {"loss": loss, "rmse": math.sqrt(loss) * scale, "mae": score * scale}


def held_out_metrics(row: dict[str, float]) -> dict[str, float]:
    """Returns the validation and test figures in a row of metrics."""
    return {name: value for name, value in row.items() if name.startswith(("validation_", "test_"))}


def _batch_sums(
    task: KerasTask, weights: Sequence[tf.Tensor], x: tf.Tensor, y: tf.Tensor, rows: tf.Tensor
) -> tf.Tensor:
    task.load(weights)
    return task.evaluation_sums(tf.gather(x, rows), tf.gather(y, rows))
