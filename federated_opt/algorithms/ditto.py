"""Ditto."""

from federated_opt.algorithms.base import Algorithm, Step
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Weights, each


@register
class Ditto(Algorithm):
    """FedAvg, beside which each client trains a model of its own that is pulled towards it.

        the client optimizer steps v_i on g(v_i) + mu * (v_i - x)

    `x` is the shared model as the client received it. Its own `v_i` starts as the initial weights,
    and never travels. With `mu = 0` it trains alone. A step costs twice as much as in FedAvg. It
    gives [personal models](personal-models.md).
    """

    name = "ditto"
    source = "Li et al. 2021"

    mu: Value = hparam(0.1, search=(0.01, 2.0))

    def personal_gradient(self, client: Client, step: Step) -> Weights:
        return each(
            lambda g, v, x: g + self.mu * (v - x), step.gradient, step.weights, client.weights
        )
