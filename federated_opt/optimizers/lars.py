"""LARS."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Value, hparam, moments, register


class Lars(Rule):
    """Momentum SGD with each tensor's step scaled to the size of that tensor.

        g = g + weight_decay * w
        trust = trust_coefficient * norm(w) / (norm(g) + epsilon)     (1 if a norm is 0)
        m = momentum * m + learning_rate * trust * g
        w = w - (learning_rate * trust * g + momentum * m if nesterov else m)

    A tensor that is all zero, such as a new bias, steps by the whole of `learning_rate * g`. At a
    high rate, leave such tensors to another optimizer with `fo.partition`.

    Args:
        learning_rate: Scales each step.
        momentum: The share of `m` that each step keeps.
        nesterov: Whether to step along the momentum as it will be one step later.
        weight_decay: Adds this multiple of the weights to the gradient.
        trust_coefficient: The fraction by which a tensor changes in a step, at a rate of 1.
        epsilon: Keeps the denominator away from zero.

    References:
        You et al., Large Batch Training of Convolutional Networks, https://arxiv.org/abs/1708.03888

    Example:
        >>> server = fo.build_lars(1.0, trust_coefficient=0.02)
    """

    name = "lars"
    source = "`optax.lars`"
    differences = "The paper divides by `norm(g) + weight_decay * norm(w)`, of the raw gradient."

    learning_rate: Value = hparam(
        client=(3e-1, 100.0), server=(3e-1, 100.0), role_defaults={"client": 3.0, "server": 10.0}
    )
    momentum: Value = hparam(0.9, BELOW_ONE)
    nesterov: bool = False
    weight_decay: Value = hparam(0.0)
    trust_coefficient: Value = hparam(1e-3)
    epsilon: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return ("accumulator",)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        gradient += self.weight_decay * weight
        weight_norm, gradient_norm = moments.norm(weight), moments.norm(gradient)
        trust = moments.divide(self.trust_coefficient * weight_norm, gradient_norm + self.epsilon)
        has_a_zero_norm = tf.equal(tf.minimum(weight_norm, gradient_norm), 0)
        step = self.learning_rate * tf.where(has_a_zero_norm, tf.ones_like(trust), trust) * gradient
        slots.accumulator = self.momentum * slots.accumulator + step
        if self.nesterov:
            return weight - (step + self.momentum * slots.accumulator)
        return weight - slots.accumulator


build_lars = register(Lars)
