"""What the aggregators share that compare the clients' updates with each other."""

import dataclasses

import tensorflow as tf

from federated_opt.aggregators.base import Aggregator
from federated_opt.core.errors import InputError


class Voting(Aggregator):
    """Sees all updates at once, and gives each client the same say."""

    stacks = True
    estimates_mean = False

    _: dataclasses.KW_ONLY
    weighting: str = "uniform"

    def check(self) -> None:
        super().check()
        if self.weighting != "uniform":
            raise InputError(f"{self.name} gives every client one vote; remove `weighting`.")


def mean_without(rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns the mean along the first axis, without this many values at each end."""
    count = tf.cast(count, tf.int32)
    return tf.reduce_mean(tf.sort(rows, 0)[count : tf.shape(rows)[0] - count], 0)


def median(rows: tf.Tensor) -> tf.Tensor:
    """Returns the median along the first axis."""
    return mean_without(rows, tf.maximum(tf.shape(rows)[0] - 1, 0) // 2)
