"""Lion."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Value, hparam, moments, register


class Lion(Rule):
    """Steps by the sign of an interpolated momentum, with a single slot.

        w = w - learning_rate * (sign(beta_1 * m + (1 - beta_1) * g) + weight_decay * w)
        m = beta_2 * m + (1 - beta_2) * g

    Every element moves by the full rate, so use a third to a tenth of AdamW's, and decay it.

    Args:
        learning_rate: How far each element moves in a step.
        beta_1: The weight of `m` in the sign.
        beta_2: The share of `m` that each step keeps.
        weight_decay: Shrinks the weights by this times the rate.

    References:
        Chen et al., Symbolic Discovery of Optimization Algorithms, https://arxiv.org/abs/2302.06675

    Example:
        >>> server = fo.build_lion(fo.schedules.Cosine(3e-3, decay_steps=200))
    """

    name = "lion"
    source = "`optax.lion`"
    differences = "Optax's default `weight_decay` is 1e-3."
    elementwise = True

    learning_rate: Value = hparam(1e-4, client=(1e-5, 1e-2), server=(1e-4, 3e-2))
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.99, BELOW_ONE)
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return ("accumulator",)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        direction = tf.sign(moments.decayed(slots.accumulator, gradient, self.beta_1))
        slots.accumulator = moments.decayed(slots.accumulator, gradient, self.beta_2)
        return weight - self.learning_rate * (direction + self.weight_decay * weight)


build_lion = register(Lion)
