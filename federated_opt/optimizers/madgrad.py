"""MADGRAD."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class Madgrad(Rule):
    """Adagrad by dual averaging, with momentum and a cube root.

        g = g + weight_decay * w
        k = (learning_rate + epsilon) * sqrt(t)
        s = s + k * g
        v = v + k * g**2
        w = momentum * w + (1 - momentum) * (w0 - s / (v**(1 / 3) + epsilon))

    `w0` is the weight at the first step. Every step is measured from there, so a change that is
    made to `w` from outside fades away. That includes the server's, for a client that keeps its
    state. The weights move a little even at a rate of 0.

    Args:
        learning_rate: Weights each gradient in the two sums.
        momentum: The share of `w` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Adds this multiple of the weights to the gradient.

    References:
        Defazio and Jelassi, Adaptivity without Compromise, https://arxiv.org/abs/2101.11075

    Example:
        >>> server = fo.build_madgrad(0.1)
    """

    name = "madgrad"
    source = "`optax.contrib.madgrad`"
    differences = "The authors' `madgrad` does not add `epsilon` to a rate of 0."
    elementwise = True
    is_anchored = True

    learning_rate: Value = hparam(
        client=(3e-4, 1.0), server=(1e-3, 1.0), role_defaults={"client": 3e-3, "server": 3e-2}
    )
    momentum: Value = hparam(0.9, BELOW_ONE)
    epsilon: Value = hparam(1e-6)
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return (*moments.moment_slots(), "first_weights")

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"first_weights": weight}

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return {"share": (self.learning_rate + self.epsilon) * tf.sqrt(time.step)}

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        gradient += self.weight_decay * weight
        slots.accumulator += c.share * gradient
        slots.preconditioner += c.share * tf.square(gradient)
        way = moments.divide(slots.accumulator, slots.preconditioner ** (1 / 3) + self.epsilon)
        return weight + (1 - self.momentum) * (slots.first_weights - weight - way)


build_madgrad = register(Madgrad)
