"""Stochastic uniform quantization."""

import tensorflow as tf

from federated_opt.aggregators.base import Aggregator
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.randomness import random_seed
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Weights, each
from federated_opt.core.validation import Range


@register
class Quantize(Aggregator):
    """Rounds each tensor to `2**bits` levels between its extremes, at random and without bias.

        t = (d - min) / (max - min) * (2**bits - 1), rounded up with probability t - floor(t)

    A tensor of `L` values counts as `ceil(bits * L / 8) + 8` bytes.
    """

    name = "quantize"
    source = "FedJAX's `uniform_stochastic_quantize`"

    bits: Value = hparam(8, Range(1, 16, include_high=True, integer=True))

    def encode(self, client: Client, update: Weights) -> Nest:
        def rounded(values: tf.Tensor) -> tf.Tensor:
            low, high = tf.reduce_min(values), tf.reduce_max(values)
            steps = 2 ** tf.cast(self.bits, values.dtype) - 1
            position = tf.math.divide_no_nan(values - low, high - low) * steps
            draw = tf.random.stateless_uniform(values.shape, random_seed(), dtype=values.dtype)
            level = tf.floor(position) + tf.cast(draw < position % 1, values.dtype)
            # The message holds the levels' values, so that the server can keep a running sum.
            return tf.where(level >= steps, high, low + level / steps * (high - low))

        return each(rounded, update)

    def bytes_sent(self, message: Nest) -> tf.Tensor:
        bits = tf.cast(self.bits, tf.float64)
        return tf.add_n([tf.math.ceil(bits * t.shape.num_elements() / 8) + 8 for t in message])
