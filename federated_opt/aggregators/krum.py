"""Krum."""

import tensorflow as tf

from federated_opt.aggregators.robust import Voting
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Nest, Server, Weights, each
from federated_opt.core.validation import Range


@register
class Krum(Voting):
    """Takes the one update that is closest to its neighbours.

        score_i = the sum of |d_i - d_j|**2 over the m - attackers - 2 nearest other updates

    Of the `m` updates, the one with the lowest score wins. A cohort needs `2 * attackers + 3`
    clients. In a round in which fewer report, `attackers` is lowered to fit. It holds every update
    at once.
    """

    name = "krum"
    source = "Blanchard et al. 2017"

    attackers: Value = hparam(1, Range(integer=True))

    def check_cohort(self, size: int) -> None:
        if size < (needed := 2 * int(self.attackers) + 3):
            raise InputError(
                f"Against {self.attackers} attackers, Krum needs cohorts of {needed} clients, but "
                f"these have {size}. Lower `attackers`, or raise `clients_per_round`."
            )

    def decode(self, server: Server, messages: Nest) -> Weights:
        count = tf.shape(messages[0])[0]
        rows = [tf.reshape(stacked, [count, -1]) for stacked in messages]
        products = tf.add_n([tf.matmul(row, row, transpose_b=True) for row in rows])
        norms = tf.linalg.diag_part(products)
        distances = norms[:, None] + norms - 2 * products
        attackers = tf.minimum(tf.cast(self.attackers, tf.int32), tf.maximum(count - 3, 0) // 2)
        # Each update's nearest is itself, which adds nothing.
        scores = tf.reduce_sum(tf.sort(distances, 1)[:, : count - attackers - 1], 1)
        return each(lambda stacked: stacked[tf.argmin(scores)], messages)
