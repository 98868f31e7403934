"""LAMB."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class Lamb(Rule):
    """AdamW with each tensor's step scaled to the size of that tensor.

        d = (m / c1) / (sqrt(v / c2) + epsilon) + weight_decay * w
        w = w - learning_rate * norm(w) / norm(d) * d         (the ratio is 1 if a norm is 0)

    `m`, `v`, `c1` and `c2` are Adam's. The rate is the fraction by which a tensor changes in a
    step, so good values are higher than Adam's.

    Args:
        learning_rate: The fraction by which a tensor changes in a step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Adds this multiple of the weights to `d`.

    References:
        You et al., Large Batch Optimization for Deep Learning: Training BERT in 76 minutes,
        https://arxiv.org/abs/1904.00962

    Example:
        >>> server = fo.build_lamb(0.05)
    """

    name = "lamb"
    source = "`optax.lamb`"
    differences = "Keras applies weight decay outside the trust ratio."

    learning_rate: Value = hparam(1e-3, client=(1e-3, 1e-1), server=(3e-3, 5e-1))
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-6)
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return moments.bias_corrected(time, self.beta_1, self.beta_2, self.epsilon)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        moments.update_moments(slots, gradient, self.beta_1, self.beta_2)
        adam = moments.divide(slots.accumulator, tf.sqrt(slots.preconditioner) + c.offset)
        direction = c.correction * adam + self.weight_decay * weight
        trust = moments.divide(moments.norm(weight), moments.norm(direction))
        trust = tf.where(tf.equal(trust, 0), tf.ones_like(trust), trust)
        return weight - self.learning_rate * trust * direction


build_lamb = register(Lamb)
