"""What the aggregators that sort the clients' values share."""

import dataclasses

import tensorflow as tf

from federated_opt.aggregators.base import Aggregator
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import (
    Nest,
    Weights,
    each,
)


class Sorting(Aggregator):
    """Takes, for each coordinate, the mean of the clients' values without the most extreme."""

    stacks = True
    estimates_mean = False

    _: dataclasses.KW_ONLY
    weighting: str = "uniform"

    def check(self) -> None:
        super().check()
        if self.weighting != "uniform":
            raise InputError(f"{self.name} gives every client one vote; remove `weighting`.")

    def _mean_without(self, messages: Nest, count: tf.Tensor) -> Weights:
        """Leaves out this many values at each end."""
        count = tf.cast(count, tf.int32)
        return each(
            lambda rows: tf.reduce_mean(tf.sort(rows, 0)[count : tf.shape(rows)[0] - count], 0),
            messages,
        )
