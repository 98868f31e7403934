"""Top-k sparsification with error feedback."""

import math

import tensorflow as tf

from federated_opt.aggregators.base import Aggregator
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Weights, each
from federated_opt.core.validation import Range


@register
class TopK(Aggregator):
    """Each client sends the largest values of each tensor, and keeps the rest for its next round.

        v = d_i + r_i;  it sends the k = ceil(fraction * L) largest of v;  r_i is the rest

    `L` is the tensor's size. Beside the values, their positions count as 4 bytes each or as a mask
    of `L` bits, whichever is less.
    """

    name = "top_k"
    source = "epfml/sparsifiedSGD"

    fraction: Value = hparam(0.1, Range(0, 1, include_low=False, include_high=True))

    def memory(self, weights: Weights) -> Weights:
        return each(tf.zeros_like, weights)

    def encode(self, client: Client, update: Weights) -> Nest:
        owed = each(tf.add, update, client.memory)
        sent = each(self._largest, owed)
        client.memory = each(tf.subtract, owed, sent)
        return sent

    def bytes_sent(self, message: Nest) -> tf.Tensor:
        def size(tensor: tf.Tensor) -> tf.Tensor:
            kept, mask = self._count(tensor), math.ceil(tensor.shape.num_elements() / 8)
            return tensor.dtype.size * kept + tf.minimum(4 * kept, mask)

        return tf.add_n(each(size, message))

    def _count(self, tensor: tf.Tensor) -> tf.Tensor:
        # The fraction was rounded to 32 bits, which must not turn 0.1 * 10 into 2.
        share = tf.cast(self.fraction, tf.float64)
        share = tf.where(share < 1, share * (1 - 2**-23), share)
        return tf.math.ceil(share * tensor.shape.num_elements())

    def _largest(self, tensor: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(tensor, [-1])
        count = tf.cast(self._count(tensor), tf.int32)
        positions = tf.math.top_k(tf.abs(flat), count, sorted=False).indices
        sparse = tf.scatter_nd(positions[:, None], tf.gather(flat, positions), flat.shape)
        return tf.reshape(sparse, tensor.shape)
