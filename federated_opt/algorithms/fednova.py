"""FedNova."""

from collections.abc import Mapping

import tensorflow as tf

from federated_opt.algorithms.base import Algorithm
from federated_opt.algorithms.setup import AUTO_RATE, Setup
from federated_opt.core import clipping
from federated_opt.core.errors import InputError
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Server, Weights, each


@register
class FedNova(Algorithm):
    """Averages the updates per unit of local work, so clients that take more steps gain no say.

        D = mean(a_i) * mean(d_i / a_i)
        a_i = K_i                                            (plain SGD, for K_i steps)
        a_i = (K_i - r * (1 - r**K_i) / (1 - r)) / (1 - r)   (with momentum r)
        a_i = (1 - (1 - rate * mu)**K_i) / (rate * mu)       (with `proximal`)

    With `proximal`, the first factor is `mean(K_i)`. Clients must use `sgdm`, at a rate that is
    fixed within a round. The aggregator is given `d_i / a_i`.
    """

    name = "fednova"
    source = "JYWa/FedNova"

    def check_setup(self, setup: Setup) -> None:
        reason = "FedNova has to know the weight of each gradient in a client's update"
        allowed = ("momentum", "proximal", "weight_decay", "freeze", AUTO_RATE, *clipping.KEYWORDS)
        additions = setup.require_sgd("client", reason, allowed)
        if "momentum" in additions and ("proximal" in additions or setup.keeps_state):
            raise InputError(f"{reason}, so momentum cannot go with `proximal` or `keep_state`.")

    def upload(self, client: Client, update: Weights) -> Mapping[str, Nest]:
        hparams = client.optimizer_hparams
        # In float32, the differences below would lose most of their digits.
        steps, rate, r, mu = (
            tf.cast(value, tf.float64)
            for value in (client.steps, client.rate, hparams["momentum"], hparams.get("mu", 0))
        )
        with_momentum = tf.where(
            r < 1, (steps - r * (1 - r**steps) / (1 - r)) / (1 - r), steps * (steps + 1) / 2
        )
        pull = rate * mu
        work = tf.where(
            pull > 0, tf.math.divide_no_nan(1 - (1 - pull) ** steps, pull), with_momentum
        )
        dtype = client.steps.dtype
        return {
            "update": each(lambda d: d / tf.cast(work, dtype), update),
            "work": tf.cast(tf.where(pull > 0, steps, work), dtype),
        }

    def pseudo_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        return each(lambda d: mean["work"] * d, mean["update"])
