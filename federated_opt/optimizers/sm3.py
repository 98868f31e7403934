"""SM3."""

import functools

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Value, hparam, moments, register


class SM3(Rule):
    """Adagrad with momentum that keeps one sum for each row, column and so on.

    Each axis `i` of a tensor has a vector `a_i`, which is broadcast along the other axes:

        u = g**2 + min(a_0, a_1, ...)
        a_i = max of u over all axes but i
        m = momentum * m + (1 - momentum) * g / sqrt(u + epsilon)
        w = w - learning_rate * m

    This is the paper's SM3-II. The slot `axis_preconditioners` holds the vectors end to end.

    Args:
        learning_rate: Scales each step.
        momentum: The share of `m` that each step keeps.
        epsilon: Keeps the denominator away from zero.

    References:
        Anil et al., Memory-Efficient Adaptive Optimization, https://arxiv.org/abs/1901.11150

    Example:
        >>> client = fo.build_sm3(0.1)
    """

    name = "sm3"
    source = "`optax.sm3`"
    differences = "Optax fails on a scalar, which here is a vector of one element."

    learning_rate: Value = hparam(
        client=(1e-3, 1.0), server=(3e-3, 3.0), role_defaults={"client": 1e-2, "server": 0.1}
    )
    momentum: Value = hparam(0.9, BELOW_ONE)
    epsilon: Value = hparam(1e-8)

    def slots(self) -> tuple[str, ...]:
        return ("accumulator", "axis_preconditioners")

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (sum(shape),) if name == "axis_preconditioners" and len(shape) > 1 else shape

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        sums = _add_squares(gradient, slots)
        direction = moments.divide(gradient, tf.sqrt(sums + self.epsilon))
        slots.accumulator = moments.decayed(slots.accumulator, direction, self.momentum)
        return weight - self.learning_rate * slots.accumulator


def _add_squares(gradient: tf.Tensor, slots: Namespace) -> tf.Tensor:
    """Returns `u`, and advances the vectors."""
    axes = range(gradient.shape.rank)
    if len(axes) <= 1:
        slots.axis_preconditioners += tf.square(gradient)
        return slots.axis_preconditioners
    vectors = tf.split(slots.axis_preconditioners, gradient.shape.as_list())
    spread = [
        tf.reshape(vector, [vector.shape[0] if other == axis else 1 for other in axes])
        for axis, vector in enumerate(vectors)
    ]
    sums = tf.square(gradient) + functools.reduce(tf.minimum, spread)
    maxima = [tf.reduce_max(sums, [other for other in axes if other != axis]) for axis in axes]
    # The maximum over an empty tensor is minus infinity.
    slots.axis_preconditioners = tf.nn.relu(tf.concat(maxima, 0))
    return sums


build_sm3 = register(SM3)
