"""A client's local steps, as one graph loop."""

import dataclasses
import functools
from typing import NamedTuple

import tensorflow as tf

from federated_opt.algorithms import Algorithm, Client, Step
from federated_opt.core import randomness
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Nest, Weights
from federated_opt.rounds import hooks
from federated_opt.rounds.batches import Batches, Place
from federated_opt.rounds.client_optimizer import Descent
from federated_opt.rounds.logs import Logbook
from federated_opt.rounds.task import Batch, BatchResult, Task


class LoopState(NamedTuple):
    """What one step hands to the next, beside the weights that the task holds.

    Attributes:
        optimizer: The optimizer's state. Inside the loop it is only the part that changes.
        memory: The algorithm's `client.memory`.
        scratch: The algorithm's `client.scratch`.
        loss_sum: The sum of the losses of the examples used so far.
        log_sums: The sums of the logged values.
    """

    optimizer: Nest
    memory: Nest
    scratch: Nest
    loss_sum: tf.Tensor
    log_sums: tf.Tensor


@dataclasses.dataclass(frozen=True)
class ClientLoop:
    """The training of one model on one client in one round."""

    task: Task
    algorithm: Algorithm
    client: Client
    batches: Batches
    logbook: Logbook
    is_second_model: bool = False

    def run(self, descent: Descent, log_sums: tf.Tensor) -> LoopState:
        """Takes a step for every batch, from the weights that the task holds."""
        client, no_loss = self.client, tf.zeros((), tf.float64)
        first = LoopState(descent.first_carried(), client.memory, client.scratch, no_loss, log_sums)
        last = self.batches.train(functools.partial(self._step, descent), first)
        return last._replace(optimizer=descent.whole_state(last.optimizer))

    def _step(self, descent: Descent, state: LoopState, batch: Batch, place: Place) -> LoopState:
        task, algorithm = self.task, self.algorithm
        dtype, page = hooks.client_dtype(self.client.weights), self.logbook.page()
        client = dataclasses.replace(
            self.client,
            memory=state.memory,
            scratch=state.scratch,
            _log=page,
            _loss=functools.partial(_not_during_the_steps, "loss"),
            _full_gradient=functools.partial(_not_during_the_steps, "full_gradient"),
        )

        # The model gives the batch's gradient.
        result = task.gradient(batch)
        step = Step(
            number=tf.cast(place.steps_taken + 1, dtype),
            weights=hooks.floats_as(dtype, result.weights),
            gradient=hooks.filled(result.gradient, result.weights),
            gradient_at=lambda weights: self._gradient_at(weights, result, batch),
            _rate=lambda: tf.cast(descent.rate(place.steps_taken), dtype),
        )

        with randomness.seeded(self.batches.seed, hooks.Noise.STEP, place.position):
            # The algorithm chooses the gradient. A weight that the loss does not reach has none.
            method = "personal_gradient" if self.is_second_model else "gradient"
            chosen = getattr(algorithm, method)(client, step)
            chosen = hooks.conform(algorithm, f"the result of `{method}`", chosen, result.weights)
            pairs = zip(chosen, result.gradient, strict=True)
            gradient = tuple(None if raw is None else tensor for tensor, raw in pairs)

            # The optimizer steps, and then the algorithm may move the weights further.
            optimizer, weights = descent.step(state.optimizer, result.weights, gradient)
            if not self.is_second_model:
                moved = algorithm.after_step(client, step, hooks.floats_as(dtype, weights))
                weights = hooks.conform(algorithm, "the result of `after_step`", moved, weights)

        task.hold(task.constrain(weights))
        return LoopState(
            optimizer=optimizer,
            memory=hooks.conform(algorithm, "`client.memory`", client.memory, state.memory),
            scratch=hooks.conform(algorithm, "`client.scratch`", client.scratch, state.scratch),
            loss_sum=state.loss_sum + result.loss_sum,
            log_sums=self.logbook.with_step(state.log_sums, page.values),
        )

    def _gradient_at(self, weights: Weights, first: BatchResult, batch: Batch) -> Weights:
        what = "the argument of `gradient_at`"
        weights = hooks.conform(self.algorithm, what, weights, first.weights)
        return hooks.filled(self.task.gradient_at(weights, first.buffers, batch), weights)


def _not_during_the_steps(name: str) -> tf.Tensor:
    raise InputError(
        f"Read `client.{name}` in `begin` or `upload`; the steps can get it from `scratch`."
    )
