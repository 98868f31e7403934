"""A model replica per thread, and evaluation on them."""

import concurrent.futures
import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.simulation.data import examples
from federated_opt.simulation.tasks.keras_task import KerasTask
from federated_opt.simulation.tasks.models import DataShape

_T = TypeVar("_T")
_EVALUATION_BATCH = 256


def specs_of(structure: Any) -> Any:
    """Returns the `tf.TensorSpec` of every tensor in a structure."""
    return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), structure)


def trace(function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    """Traces a function once. The result cannot retrace."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


class TaskPool:
    """Replicas of one model, each used by one thread at a time."""

    def __init__(self, make_model: Callable[[], Any], task: DataShape, threads: int) -> None:
        self.make_model, self.task = make_model, task
        self.first = KerasTask(make_model(), task)
        self.all = [self.first, *(self.new_replica() for _ in range(threads - 1))]
        self._pool = concurrent.futures.ThreadPoolExecutor(threads, "federated_opt")
        self._initial_weights: dict[int, tuple[tf.Tensor, ...]] = {}

    def new_replica(self) -> KerasTask:
        """Builds another replica, in the current graph if there is one."""
        replica = KerasTask(self.make_model(), self.task, self.first.probabilities)
        if {id(w) for w in replica.model.weights} & {id(w) for w in self.first.model.weights}:
            raise InputError("The model function must build new layers every time it is called.")
        return replica

    def initial_weights(self, seed: int) -> tuple[tf.Tensor, ...]:
        """Returns the weights of a model built under this seed."""
        if seed not in self._initial_weights:
            python_state, numpy_state = random.getstate(), np.random.get_state()
            tf.keras.utils.set_random_seed(seed)
            try:
                self._initial_weights[seed] = self.new_replica().read()
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)
        return self._initial_weights[seed]

    def fingerprint(self, seed: int) -> str:
        """Returns a hash of the initial weights and of the layers' plain settings."""
        settings = [
            (
                type(layer).__name__,
                layer.trainable,
                getattr(layer, "rate", None),
                getattr(getattr(layer, "activation", None), "__name__", None),
            )
            for layer in self.first.model.layers
        ]
        return examples.digest([weight.numpy() for weight in self.initial_weights(seed)], settings)

    def run(self, jobs: Sequence[Callable[[], _T]]) -> list[_T]:
        """Runs the jobs side by side, the first of them on this thread."""
        others = [self._pool.submit(job) for job in jobs[1:]]
        try:
            return [jobs[0](), *(future.result() for future in others)]
        finally:
            concurrent.futures.wait(others)  # No replica may still be in use after an error.

    def evaluate(
        self,
        weights: Sequence[tf.Tensor],
        x: tf.Tensor,
        y: tf.Tensor,
        rows: np.ndarray,
        target_scale: float,
    ) -> dict[str, float]:
        """Returns the loss and the task's metrics over `rows`."""
        batches = np.split(rows, range(_EVALUATION_BATCH, len(rows), _EVALUATION_BATCH))

        def lane(index: int, evaluator: Callable[..., tf.Tensor]) -> list[np.ndarray]:
            return [
                evaluator(weights, x, y, batch).numpy() for batch in batches[index :: len(self.all)]
            ]

        lanes = self.run([functools.partial(lane, *job) for job in enumerate(self._evaluators)])
        # Sorted, so that the sum does not depend on the number of threads.
        count, loss, score = (
            np.sort([sums for one in lanes for sums in one], axis=0).sum(0).tolist()
        )
        loss, score = loss / max(count, 1), score / max(count, 1)
        if not self.task.is_regression:
            return {"loss": loss, "accuracy": score}
        return {"loss": loss, "rmse": math.sqrt(loss) * target_scale, "mae": score * target_scale}

    @functools.cached_property
    def _evaluators(self) -> list[Callable[..., tf.Tensor]]:
        def sums(
            replica: KerasTask, weights: Any, x: tf.Tensor, y: tf.Tensor, rows: tf.Tensor
        ) -> tf.Tensor:
            replica.load(weights)
            return replica.evaluation_sums(tf.gather(x, rows), tf.gather(y, rows))

        specs = specs_of(self.first.read()), *self.task.specs(), tf.TensorSpec([None], tf.int32)
        return [trace(functools.partial(sums, replica), *specs) for replica in self.all]
