"""A client's local steps, as one graph loop."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from federated_opt.algorithms import Algorithm, Client, Step
from federated_opt.core import randomness
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Nest, Weights
from federated_opt.learning.round import hooks
from federated_opt.learning.round.client_optimizer import Descent
from federated_opt.learning.round.state import ClientData
from federated_opt.learning.round.task import Batch, BatchResult, Gradient, Task


class LoopState(NamedTuple):
    """What one step hands to the next, beside the weights that the task holds.

    Attributes:
        position: Where the next batch begins in the client's order.
        optimizer: The optimizer's state. Inside the loop it is only the part that changes.
        memory: The algorithm's `client.memory`.
        scratch: The algorithm's `client.scratch`.
        loss_sum: The sum of the losses of the examples used so far.
    """

    position: tf.Tensor
    optimizer: Nest
    memory: Nest
    scratch: Nest
    loss_sum: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Batches:
    """Cuts a client's epochs into batches. An epoch's last batch is short, never padded."""

    data: ClientData
    epoch_size: tf.Tensor
    begin: tf.Tensor
    end: tf.Tensor
    batch_size: tf.Tensor

    @classmethod
    def of(cls, data: ClientData, batch_size: tf.Tensor) -> "Batches":
        """Unpacks the data's span."""
        epoch_size, begin, end = tf.unstack(data.span)
        return cls(data, epoch_size, begin, end, batch_size)

    def at(self, position: tf.Tensor) -> Batch:
        """Returns the batch that starts after this many examples."""
        size = tf.minimum(self.batch_size, self.epoch_size - position % self.epoch_size)
        rows = tf.slice(self.data.order, [position], [size])
        return self.data.examples.batch(rows, size)

    def mean_over_an_epoch(self, sum_of: Callable[[Batch], tf.Tensor]) -> tf.Tensor:
        """Returns the mean over the examples, given a function for a batch's float64 sum."""

        def add_batch(position: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = self.at(position)
            return position + batch.size, total + sum_of(batch)

        _, total = tf.while_loop(
            lambda position, _: position < self.epoch_size,
            add_batch,
            (0, tf.zeros((), tf.float64)),
            parallel_iterations=1,
        )
        return total / tf.cast(self.epoch_size, tf.float64)

    def count_before(self, position: tf.Tensor) -> tf.Tensor:
        """Returns the number of this round's batches before a position."""
        per_epoch = (self.epoch_size - 1) // self.batch_size + 1
        epochs, rest = position // self.epoch_size, position % self.epoch_size
        return epochs * per_epoch + (rest - self.begin) // self.batch_size


@dataclasses.dataclass(frozen=True)
class ClientLoop:
    """One client's training in one round."""

    task: Task
    algorithm: Algorithm
    client: Client
    batches: Batches

    def run(self, descent: Descent) -> LoopState:
        """Takes a step for every batch."""
        first = LoopState(
            position=self.batches.begin,
            optimizer=descent.first_carried(),
            memory=self.client.memory,
            scratch=self.client.scratch,
            loss_sum=tf.zeros((), tf.float64),
        )
        (last,) = tf.while_loop(
            lambda state: state.position < self.batches.end,
            lambda state: [self._step(state, descent)],
            [first],
            parallel_iterations=1,
        )
        return last._replace(optimizer=descent.whole_state(last.optimizer))

    def _step(self, state: LoopState, descent: Descent) -> LoopState:
        task, algorithm = self.task, self.algorithm
        dtype = hooks.client_dtype(self.client.weights)
        client = dataclasses.replace(
            self.client, memory=state.memory, scratch=state.scratch, _loss=_not_during_the_steps
        )
        steps_taken = self.batches.count_before(state.position)

        # The model gives the batch's gradient.
        batch = self.batches.at(state.position)
        result = task.gradient(batch)
        step = Step(
            number=tf.cast(steps_taken + 1, dtype),
            weights=hooks.floats_as(dtype, result.weights),
            gradient=_filled(result.gradient, result.weights),
            gradient_at=lambda weights: self._gradient_at(weights, result, batch),
            _rate=lambda: tf.cast(descent.rate(steps_taken), dtype),
        )

        with randomness.seeded(self.batches.data.seed, hooks.Noise.STEP, state.position):
            # The algorithm chooses the gradient. A weight that the loss does not reach has none.
            chosen = algorithm.gradient(client, step)
            chosen = hooks.conform(algorithm, "the result of `gradient`", chosen, result.weights)
            pairs = zip(chosen, result.gradient, strict=True)
            gradient = tuple(None if raw is None else tensor for tensor, raw in pairs)

            # The optimizer steps, and then the algorithm may move the weights further.
            optimizer, weights = descent.step(state.optimizer, result.weights, gradient)
            weights = algorithm.after_step(client, step, hooks.floats_as(dtype, weights))
            weights = hooks.conform(
                algorithm, "the result of `after_step`", weights, result.weights
            )

        task.hold(task.constrain(weights))
        return LoopState(
            position=state.position + batch.size,
            optimizer=optimizer,
            memory=hooks.conform(algorithm, "`client.memory`", client.memory, state.memory),
            scratch=hooks.conform(algorithm, "`client.scratch`", client.scratch, state.scratch),
            loss_sum=state.loss_sum + result.loss_sum,
        )

    def _gradient_at(self, weights: Weights, first: BatchResult, batch: Batch) -> Weights:
        what = "the argument of `gradient_at`"
        weights = hooks.conform(self.algorithm, what, weights, first.weights)
        return _filled(self.task.gradient_at(weights, first.buffers, batch), weights)


def _not_during_the_steps() -> tf.Tensor:
    raise InputError(
        "Read `client.loss` in `begin` or `upload`; the steps can get it from `scratch`."
    )


def _filled(gradient: Gradient, weights: Weights) -> Weights:
    """Returns a gradient as an algorithm sees it: in one dtype, with zeros in place of `None`."""
    pairs = zip(gradient, weights, strict=True)
    dense = tuple(tf.zeros_like(weight) if part is None else part for part, weight in pairs)
    return hooks.floats_as(hooks.client_dtype(weights), dense)
