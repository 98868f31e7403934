"""DoG."""

from collections.abc import Sequence

import tensorflow as tf

from federated_opt.toolkit import (
    POSITIVE,
    ModelTensor,
    Namespace,
    Rule,
    Time,
    Value,
    hparam,
    moments,
    register,
)

# About how long the distance takes to grow tenfold, for an MLP on the digits.
_STEPS_PER_DECADE = 15


class DoG(Rule):
    """SGD that finds its own rate: the distance travelled, over the gradients so far.

        g = g + weight_decay * w
        r = max(r, norm(w - w0))              (from initial_relative_distance * (1 + norm(w0)))
        v = v + norm(g)**2
        w = w - learning_rate * r * g / sqrt(v + epsilon)

    `w0` is the weight at the first step, and `norm` runs over the whole model. Leave the rate
    at 1. The paper also averages the weights, which `fo.average_weights` can add.

    From the authors' `initial_relative_distance`, `r` takes dozens of steps to grow: more than a
    client has in a round, or a server in a short run. So experiments start it higher.

    Args:
        learning_rate: Scales the rate that the rule finds.
        initial_relative_distance: The length of the first step, relative to the weights.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Adds this multiple of the weights to the gradient.

    References:
        Ivgi et al., DoG is SGD's Best Friend: A Parameter-Free Dynamic Step Size Schedule,
        https://arxiv.org/abs/2302.12022

    Example:
        >>> server = fo.build_dog()
    """

    name = "dog"
    source = "`optax.contrib.dog`"
    differences = "Equals the authors' `dog-optimizer`."
    elementwise = True

    learning_rate: Value = hparam(1.0, search=(1e-1, 10.0))
    initial_relative_distance: Value = hparam(
        1e-6, POSITIVE, search=(1e-6, 1e-1), role_defaults={"client": 3e-2, "server": 1e-1}
    )
    epsilon: Value = hparam(1e-8)
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return ("first_weights",)

    def model_slots(self) -> tuple[str, ...]:
        return ("distance", "squared_gradients")

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"first_weights": weight}

    def idle_steps(self) -> int:
        pace = _STEPS_PER_DECADE / max(1, self.learning_rate)
        return moments.steps_to_grow(self.initial_relative_distance, pace)

    def model_coefficients(
        self, time: Time, model_slots: Namespace, tensors: Sequence[ModelTensor]
    ) -> dict[str, tf.Tensor]:
        first_norm = tf.sqrt(_squared_norm([t.slots.first_weights for t in tensors]))
        travelled = tf.sqrt(_squared_norm([t.weight - t.slots.first_weights for t in tensors]))
        least = self.initial_relative_distance * (1 + first_norm)
        model_slots.distance = tf.maximum(model_slots.distance, tf.maximum(travelled, least))
        model_slots.squared_gradients += _squared_norm(
            [t.gradient + t.hparams.weight_decay * t.weight for t in tensors]
        )
        root = tf.sqrt(model_slots.squared_gradients + self.epsilon)
        return {"unit_step": moments.divide(model_slots.distance, root)}

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        return weight - self.learning_rate * c.unit_step * (gradient + self.weight_decay * weight)


def _squared_norm(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.square(tensor)) for tensor in tensors])


build_dog = register(DoG)
