"""Delta-SGD."""

import tensorflow as tf

from federated_opt.algorithms.base import Algorithm, Step
from federated_opt.algorithms.setup import Setup
from federated_opt.core.hparams import POSITIVE, Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Weights, each, squared_norm


@register
class DeltaSGD(Algorithm):
    """Each client sets its own rate at every step, from the smoothness that it has just met.

        new = min(rate * sqrt(1 + delta * theta), |y - y'| / (damping * |g(y) - g(y')|)) + 1e-8
        theta = new / rate;  rate = new;  y' = y;  y = y - rate * g(y)

    Every round starts from the client's `learning_rate`, with `theta = 1`; the authors' is 0.2.
    Where a norm is 0, as in the first step, the first term stands alone. Both gradients are of the
    same batch and dropout mask, so a step costs twice as much. Clients must use plain `sgdm`.
    """

    name = "delta_sgd"
    title = "Delta-SGD"
    source = "jlylekim/auto-tuned-FL"

    delta: Value = hparam(0.02)
    damping: Value = hparam(1.0, POSITIVE)

    def check_setup(self, setup: Setup) -> None:
        setup.require_sgd("client", "Delta-SGD takes the clients' steps itself")

    def begin(self, client: Client) -> Weights:
        rate = client.rate
        client.scratch = {"rate": rate, "theta": tf.ones_like(rate), "previous": client.weights}
        return client.weights

    def after_step(self, client: Client, step: Step, weights: Weights) -> Weights:
        rate, theta, previous = (client.scratch[key] for key in ("rate", "theta", "previous"))
        distance = tf.sqrt(squared_norm(each(tf.subtract, step.weights, previous)))
        change = tf.sqrt(squared_norm(each(tf.subtract, step.gradient, step.gradient_at(previous))))
        grown = rate * tf.sqrt(1 + self.delta * theta)
        safe = tf.minimum(grown, distance / (self.damping * change))
        new = tf.where((distance > 0) & (change > 0), safe + 1e-8, grown)
        client.scratch = {
            "rate": new,
            "theta": tf.math.divide_no_nan(new, rate),
            "previous": step.weights,
        }
        return each(lambda y, g: y - new * g, step.weights, step.gradient)
