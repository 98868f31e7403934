"""Rectified Adam."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class RAdam(Rule):
    """Adam with a built-in warm-up that follows the variance of its second moment.

        rho_inf = 2 / (1 - beta_2) - 1
        rho = rho_inf - 2 * t * beta_2**t / c2
        R = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        w = w - learning_rate * (R * (m / c1) / (sqrt(v / c2) + epsilon) if rho >= 5 else m / c1)

    `m`, `v`, `c1` and `c2` are Adam's. On a client the warm-up restarts every round.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.

    References:
        Liu et al., On the Variance of the Adaptive Learning Rate and Beyond,
        https://arxiv.org/abs/1908.03265

    Example:
        >>> server = fo.build_radam(0.03, beta_2=0.99)
    """

    name = "radam"
    source = "`optax.radam`"
    differences = "PyTorch adds `epsilon` before the bias correction."
    elementwise = True

    learning_rate: Value = hparam(1e-3, client=(3e-4, 3e-1), server=(1e-3, 1.0))
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-8, server=(1e-8, 1e-2))

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return moments.rectified(time, self.beta_1, self.beta_2, self.epsilon, threshold=5.0)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        moments.update_moments(slots, gradient, self.beta_1, self.beta_2)
        scale = moments.divide(c.adaptive, tf.sqrt(slots.preconditioner) + c.offset) + c.plain
        return weight - self.learning_rate * scale * slots.accumulator


build_radam = register(RAdam)
