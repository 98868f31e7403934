"""q-FedAvg."""

from collections.abc import Mapping

import tensorflow as tf

from federated_opt.algorithms.base import Algorithm
from federated_opt.algorithms.setup import Setup
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Server, Weights, each, squared_norm


@register
class QFedAvg(Algorithm):
    """Gives more say to the clients that the model serves worst, which evens out their results.

        h_i = F_i**q + q * F_i**(q - 1) * |d_i|**2 / rate
        D = mean(F_i**q * d_i) / mean(h_i)

    `F_i` is the loss of the received weights on all of the client's training examples, plus 1e-10.
    With `q = 0` this is FedAvg. The authors sample clients by size and average uniformly; here
    cohorts are uniform, so by default the means are weighted. Clients must use plain `sgdm`.
    """

    name = "qfedavg"
    title = "q-FedAvg"
    source = "litian96/fair_flearn"

    q: Value = hparam(1.0, search=(0.01, 5.0))

    def check_setup(self, setup: Setup) -> None:
        reason = "q-FedAvg takes the inverse of the clients' rate for their loss's smoothness"
        setup.require_sgd("client", reason, allowed=("weight_decay", "freeze"))
        setup.require_mean("q-FedAvg divides the mean of the scaled updates by another mean")

    def upload(self, client: Client, update: Weights) -> Mapping[str, Nest]:
        loss = client.loss + 1e-10
        say = loss**self.q
        curvature = tf.math.divide_no_nan(self.q * squared_norm(update), loss * client.rate)
        return {"update": each(lambda d: say * d, update), "h": say * (1 + curvature)}

    def pseudo_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        return each(lambda d: tf.math.divide_no_nan(d, mean["h"]), mean["update"])
