"""Adadelta."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Value, hparam, moments, register


class Adadelta(Rule):
    """RMSprop whose step size follows that of its own recent steps.

        g = g + weight_decay * w
        v = decay * v + (1 - decay) * g**2
        d = g * sqrt(a + epsilon) / sqrt(v + epsilon)
        a = decay * a + (1 - decay) * d**2
        w = w - learning_rate * d

    The first steps are about `sqrt(epsilon)` long, so with `epsilon=0` it would never move. The
    paper has no rate, which is a rate of 1.

    Args:
        learning_rate: Scales each step.
        decay: The share of each average that a step keeps.
        epsilon: Sets the size of the first steps.
        weight_decay: Adds this multiple of the weights to the gradient.

    References:
        Zeiler, ADADELTA: An Adaptive Learning Rate Method, https://arxiv.org/abs/1212.5701

    Example:
        >>> client = fo.build_adadelta(1.0)
    """

    name = "adadelta"
    source = "`optax.adadelta`"
    differences = "Equals PyTorch's. Both call `decay` `rho`."
    elementwise = True

    learning_rate: Value = hparam(1.0, client=(1e-1, 30.0), server=(3e-1, 100.0))
    decay: Value = hparam(0.9, BELOW_ONE)
    epsilon: Value = hparam(1e-6)
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return ("preconditioner", "squared_steps")

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        gradient += self.weight_decay * weight
        slots.preconditioner = moments.decayed(
            slots.preconditioner, tf.square(gradient), self.decay
        )
        direction = moments.divide(
            gradient * tf.sqrt(slots.squared_steps + self.epsilon),
            tf.sqrt(slots.preconditioner + self.epsilon),
        )
        slots.squared_steps = moments.decayed(slots.squared_steps, tf.square(direction), self.decay)
        return weight - self.learning_rate * direction


build_adadelta = register(Adadelta)
