"""FedSAM."""

import tensorflow as tf

from federated_opt.algorithms.base import Algorithm, Step
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Weights, each, squared_norm


@register
class FedSAM(Algorithm):
    """Clients step on the gradient at a point a little uphill, which favours flat minima.

        e = rho * g(y) / (|g(y)| + 1e-16)
        the client optimizer steps from y on g(y + e)

    Both gradients are of the same batch and dropout mask, so a step costs twice as much. The
    reported loss and BatchNorm's statistics are those at `y`.
    """

    name = "fedsam"
    source = "debcaldarola/fedsam"

    rho: Value = hparam(0.05, search=(0.005, 0.5))

    def gradient(self, client: Client, step: Step) -> Weights:
        scale = self.rho / (tf.sqrt(squared_norm(step.gradient)) + 1e-16)
        return step.gradient_at(each(lambda y, g: y + scale * g, step.weights, step.gradient))
