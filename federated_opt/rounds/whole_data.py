"""The loss and the gradient over all of one client's examples, in float64.

Both set the task to the given weights, so neither can be read during the local steps.
"""

import tensorflow as tf

from federated_opt.core.round_part import Weights, each
from federated_opt.rounds import hooks
from federated_opt.rounds.batches import Batches
from federated_opt.rounds.task import Batch, Task


def loss(task: Task, all_weights: Weights, batches: Batches) -> tf.Tensor:
    """Returns the mean loss, without dropout."""
    _reset(task, all_weights, batches)
    zero = tf.zeros((), tf.float64)
    total = batches.fold(lambda sum, batch, *_: sum + task.loss_sum(batch), zero, each_once=True)
    return total / tf.cast(batches.examples, tf.float64)


def gradient(task: Task, all_weights: Weights, batches: Batches) -> Weights:
    """Returns the mean gradient of training passes."""
    trainable = _reset(task, all_weights, batches)

    def add(total: Weights, batch: Batch, *_: tf.Tensor) -> Weights:
        own = hooks.filled(task.gradient(batch).gradient, trainable)
        share = batch.size / batches.examples
        return each(lambda sum, part: sum + share * tf.cast(part, tf.float64), total, own)

    zero = each(lambda weight: tf.zeros(weight.shape, tf.float64), trainable)
    return batches.fold(add, zero, each_once=True)


def _reset(task: Task, all_weights: Weights, batches: Batches) -> Weights:
    task.start(all_weights, batches.seed)
    task.hold(trainable := tuple(all_weights[i] for i in task.trainable))
    return trainable
