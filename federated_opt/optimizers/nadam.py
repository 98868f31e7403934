"""NAdam."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class NAdam(Rule):
    """AdamW with Nesterov momentum.

        d = beta_1 * m / (1 - beta_1**(t + 1)) + (1 - beta_1) * g / c1
        w = w - learning_rate * (d / (sqrt(v / c2) + epsilon) + weight_decay * w)

    `m`, `v`, `c1` and `c2` are Adam's. Tune it as you would AdamW.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.

    References:
        Dozat, Incorporating Nesterov Momentum into Adam,
        https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ

    Example:
        >>> client = fo.build_nadam(1e-3)
    """

    name = "nadam"
    source = "`optax.nadamw`"
    differences = "PyTorch raises the momentum on a schedule, and defaults the decay to 0."
    elementwise = True

    learning_rate: Value = hparam(
        client=(1e-4, 1e-1), server=(1e-3, 3e-1), role_defaults={"client": 1e-3, "server": 3e-2}
    )
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-8, server=(1e-8, 1e-2))
    weight_decay: Value = hparam(1e-4)

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        root_c2 = tf.sqrt(1 - self.beta_2**time.step)
        rate = self.learning_rate * root_c2
        return {
            "of_momentum": rate * self.beta_1 / (1 - self.beta_1 ** (time.step + 1)),
            "of_gradient": rate * (1 - self.beta_1) / (1 - self.beta_1**time.step),
            "offset": self.epsilon * root_c2,
            "shrink": 1 - self.learning_rate * self.weight_decay,
        }

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        moments.update_moments(slots, gradient, self.beta_1, self.beta_2)
        ahead = c.of_momentum * slots.accumulator + c.of_gradient * gradient
        return c.shrink * weight - moments.divide(ahead, tf.sqrt(slots.preconditioner) + c.offset)


build_nadam = register(NAdam)
