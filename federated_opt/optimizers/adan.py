"""Adan."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class Adan(Rule):
    """Adaptive Nesterov momentum, which also averages how the gradient changes.

        e = 0 if t == 1 else g - (the previous g)
        a = beta_2 * a + (1 - beta_2) * e
        s = beta_3 * s + (1 - beta_3) * (g + beta_2 * e)**2
        d = (m / c1 + beta_2 * a / c2) / (sqrt(s / (1 - beta_3**t)) + epsilon)
        w = w - learning_rate * (d + weight_decay * w)

    `m`, `c1` and `c2` are Adam's.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `a` that each step keeps.
        beta_3: The share of `s` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.

    References:
        Xie et al., Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models,
        https://arxiv.org/abs/2208.06677

    Example:
        >>> server = fo.build_adan(0.02)
    """

    name = "adan"
    source = "The authors' `adan.Adan(no_prox=True)`"
    differences = (
        "By default the authors divide by `1 + learning_rate * weight_decay`. Optax 0.2.9 weights "
        "`e` and `a` by `1 - beta_2`."
    )
    elementwise = True

    learning_rate: Value = hparam(
        client=(3e-4, 1e-1), server=(1e-3, 1.0), role_defaults={"client": 3e-3, "server": 1e-2}
    )
    beta_1: Value = hparam(0.98, BELOW_ONE)
    beta_2: Value = hparam(0.92, BELOW_ONE)
    beta_3: Value = hparam(0.99, BELOW_ONE)
    epsilon: Value = hparam(1e-8, server=(1e-8, 1e-2))
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return (*moments.moment_slots(), "mean_change", "previous_gradient")

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        root_c3 = tf.sqrt(1 - self.beta_3**time.step)
        rate = self.learning_rate * root_c3
        return {
            "has_previous": moments.after_first_step(time),
            "of_momentum": rate / (1 - self.beta_1**time.step),
            "of_change": rate * self.beta_2 / (1 - self.beta_2**time.step),
            "offset": self.epsilon * root_c3,
            "shrink": 1 - self.learning_rate * self.weight_decay,
        }

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        change = c.has_previous * (gradient - slots.previous_gradient)
        slots.previous_gradient = gradient
        slots.accumulator = moments.decayed(slots.accumulator, gradient, self.beta_1)
        slots.mean_change = moments.decayed(slots.mean_change, change, self.beta_2)
        slots.preconditioner = moments.decayed(
            slots.preconditioner, tf.square(gradient + self.beta_2 * change), self.beta_3
        )
        ahead = c.of_momentum * slots.accumulator + c.of_change * slots.mean_change
        return c.shrink * weight - moments.divide(ahead, tf.sqrt(slots.preconditioner) + c.offset)


build_adan = register(Adan)
