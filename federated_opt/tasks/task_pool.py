"""A task, the threads that train it, and variables for each of them."""

import concurrent.futures
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, log
from federated_opt.data import examples
from federated_opt.experiment import settings
from federated_opt.rounds.graphs import FlatFunction
from federated_opt.tasks import personal_weights, weights_file
from federated_opt.tasks.data_shape import DataShape
from federated_opt.tasks.keras_task import KerasTask

_T = TypeVar("_T")


class TaskPool:
    """One task, whose graphs are traced once and then run by each thread on its own variables.

    Attributes:
        task: The task. Its own variables are the first thread's.
        threads: The number of threads.
    """

    def __init__(
        self,
        make_model: Callable[[], tf.keras.Model],
        shape: DataShape,
        chosen: settings.Model,
        threads: int,
    ) -> None:
        self._make_model, self._chosen = make_model, chosen
        self.task, self.threads = KerasTask(make_model(), shape, chosen), threads
        self._copies = [
            {id(v.handle): tf.Variable(tf.convert_to_tensor(v)) for v in self.task.own_variables}
            for _ in range(threads - 1)
        ]
        self._pool = concurrent.futures.ThreadPoolExecutor(threads, "federated_opt")
        self._initial_weights: dict[int, tuple[tf.Tensor, ...]] = {}

    def for_each_thread(self, function: FlatFunction) -> list[FlatFunction]:
        """Returns a graph of the task in a form for each thread."""
        handles = [{key: v.handle for key, v in copies.items()} for copies in self._copies]
        return [function, *map(function.with_variables, handles)]

    def _new_task(self) -> KerasTask:
        task = KerasTask(self._make_model(), self.task.shape, self._chosen, self.task)
        if {id(w) for w in task.model.weights} & {id(w) for w in self.task.model.weights}:
            raise InputError("The model function must build new layers every time it is called.")
        return task

    def initial_weights(self, seed: int) -> tuple[tf.Tensor, ...]:
        """Returns the weights of a model built under this seed, or those of `model.weights`."""
        if seed not in self._initial_weights:
            python_state, numpy_state = random.getstate(), np.random.get_state()
            tf.keras.utils.set_random_seed(seed)
            try:
                task = self._new_task()
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)
            if self._chosen.weights is not None:
                source = Path(self._chosen.weights)
                weights_file.load_into(task.model, source)
                if (source / personal_weights.IN_RUN_FOLDER).exists():
                    log.warning(
                        "The weights that clients kept to themselves in %s start untrained here; "
                        "only the shared ones are taken over.",
                        source,
                    )
            self._initial_weights[seed] = task.read()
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
            for layer in self.task.model.layers
        ]
        return examples.digest([weight.numpy() for weight in self.initial_weights(seed)], settings)

    def run(self, jobs: Sequence[Callable[[], _T]]) -> list[_T]:
        """Runs the jobs side by side, the first of them on this thread."""
        others = [self._pool.submit(job) for job in jobs[1:]]
        try:
            return [jobs[0](), *(future.result() for future in others)]
        finally:
            concurrent.futures.wait(others)  # No variable may still be in use after an error.
