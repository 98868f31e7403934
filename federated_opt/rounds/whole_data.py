"""The loss and the gradient over all of one client's examples."""

import dataclasses

import tensorflow as tf

from federated_opt.core.round_part import Weights, each
from federated_opt.rounds import hooks
from federated_opt.rounds.batches import Batches
from federated_opt.rounds.task import Batch, Task


@dataclasses.dataclass(frozen=True)
class WholeData:
    """Passes over a client's examples in float64. Each resets the task, so it cannot be training.

    Attributes:
        weights: All of the model's weights, as the client received them.
    """

    task: Task
    weights: tuple[tf.Tensor, ...]
    batches: Batches

    def loss(self) -> tf.Tensor:
        """Returns the mean loss, without dropout."""
        self._reset()
        total = self.batches.sum_over_examples(self.task.loss_sum, tf.zeros((), tf.float64))
        return total / tf.cast(self.batches.examples, tf.float64)

    def gradient(self) -> Weights:
        """Returns the mean gradient of training passes."""
        trainable = self._reset()

        def share_of(batch: Batch) -> Weights:
            gradient = hooks.filled(self.task.gradient(batch).gradient, trainable)
            share = batch.size / self.batches.examples
            return each(lambda part: share * tf.cast(part, tf.float64), gradient)

        zero = each(lambda weight: tf.zeros(weight.shape, tf.float64), trainable)
        return self.batches.sum_over_examples(share_of, zero)

    def _reset(self) -> Weights:
        trainable = tuple(self.weights[i] for i in self.task.trainable)
        self.task.start(self.weights, self.batches.seed)
        self.task.hold(trainable)
        return trainable
