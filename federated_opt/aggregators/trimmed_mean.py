"""The coordinate-wise trimmed mean."""

import tensorflow as tf

from federated_opt.aggregators.robust import Voting, mean_without
from federated_opt.core.errors import log
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Nest, Server, Weights, each
from federated_opt.core.validation import Range


@register
class TrimmedMean(Voting):
    """In each coordinate, the plain mean without the highest and the lowest values.

    Of `m` clients, `floor(fraction * m)` are left out at each end. It holds every update at once.
    """

    name = "trimmed_mean"
    source = "Flower's `aggregate_trimmed_avg`"

    fraction: Value = hparam(0.1, Range(0, 0.5))

    def check_cohort(self, size: int) -> None:
        if not callable(self.fraction) and 0 < self.fraction * size < 1:
            log.warning(
                "Of %d clients, a `fraction` of %g trims none, which is the plain mean. Raise it.",
                size,
                self.fraction,
            )

    def decode(self, server: Server, messages: Nest) -> Weights:
        # The fraction was rounded to 32 bits, which must not turn 0.35 * 20 into 6.
        count = tf.floor(self.fraction * server.clients * (1 + 2**-23))
        count = tf.minimum(count, (server.clients - 1) // 2)
        return each(lambda rows: mean_without(rows, count), messages)
