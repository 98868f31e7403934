"""Yogi."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class Yogi(Rule):
    """Adam whose second moment changes additively, so the step cannot grow suddenly. As in TFF.

        v = v + (1 - beta_2) * sign(g**2 - v) * g**2          (from initial_preconditioner_value)
        w = w - learning_rate * sqrt(c2) / c1 * m / (sqrt(v) + epsilon)

    `m`, `c1` and `c2` are Adam's. For the FedYogi of the literature, see `build_fed_yogi`.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The nearer to 1, the slower `v` changes.
        epsilon: Keeps the denominator away from zero.
        initial_preconditioner_value: Where `v` starts.

    References:
        Zaheer et al., Adaptive Methods for Nonconvex Optimization,
        https://papers.nips.cc/paper/8186-adaptive-methods-for-nonconvex-optimization

    Example:
        >>> server = fo.build_yogi(0.03, beta_2=0.99)
    """

    name = "yogi"
    source = "TFF's `build_yogi`"
    differences = "Optax adds `epsilon` after the bias correction."
    elementwise = True

    learning_rate: Value = hparam(
        client=(3e-4, 1e-1), server=(1e-3, 1.0), role_defaults={"client": 1e-2, "server": 1e-2}
    )
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-3, server=(1e-5, 1e-1))
    initial_preconditioner_value: Value = hparam(1e-6)

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"preconditioner": tf.fill(weight.shape, self.initial_preconditioner_value)}

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return moments.bias_corrected(time, self.beta_1, self.beta_2, self.epsilon, True)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.accumulator = moments.decayed(slots.accumulator, gradient, self.beta_1)
        slots.preconditioner = moments.yogi_moment(slots.preconditioner, gradient, self.beta_2)
        direction = moments.divide(slots.accumulator, tf.sqrt(slots.preconditioner) + c.offset)
        return weight - self.learning_rate * c.correction * direction


build_yogi = register(Yogi)
