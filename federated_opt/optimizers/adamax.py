"""Adamax."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class Adamax(Rule):
    """AdamW that divides by the largest recent gradient, in place of a root mean square.

        u = max(beta_2 * u, abs(g) + epsilon)
        w = w - learning_rate * ((m / c1) / u + weight_decay * w)

    `m` and `c1` are Adam's. Its steps are smaller than Adam's, so good rates are a little higher.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `u` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.

    References:
        Kingma and Ba, Adam: A Method for Stochastic Optimization, https://arxiv.org/abs/1412.6980

    Example:
        >>> server = fo.build_adamax(0.02)
    """

    name = "adamax"
    source = "`optax.adamaxw`"
    differences = "PyTorch adds the decay to the gradient, and defaults it to 0."
    elementwise = True

    learning_rate: Value = hparam(
        client=(3e-4, 1e-1), server=(1e-3, 1.0), role_defaults={"client": 3e-3, "server": 1e-2}
    )
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-8, server=(1e-8, 1e-2))
    weight_decay: Value = hparam(1e-4)

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return {
            "step_size": self.learning_rate / (1 - self.beta_1**time.step),
            "shrink": 1 - self.learning_rate * self.weight_decay,
        }

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.accumulator = moments.decayed(slots.accumulator, gradient, self.beta_1)
        slots.preconditioner = tf.maximum(
            self.beta_2 * slots.preconditioner, tf.abs(gradient) + self.epsilon
        )
        direction = moments.divide(slots.accumulator, slots.preconditioner)
        return c.shrink * weight - c.step_size * direction


build_adamax = register(Adamax)
