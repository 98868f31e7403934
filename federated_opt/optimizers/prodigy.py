"""Prodigy."""

from collections.abc import Sequence

import tensorflow as tf

from federated_opt.toolkit import (
    BELOW_ONE,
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
_STEPS_PER_DECADE = 7


class Prodigy(Rule):
    """AdamW that finds its own rate, from an estimate `d` of the distance to the solution.

        a = d * learning_rate * sqrt(c2) / c1                 (d from d0 = initial_distance)
        m = beta_1 * m + (1 - beta_1) * d * g
        v = beta_2 * v + (1 - beta_2) * (d * g)**2
        r = sqrt(beta_2) * r + d / d0 * a * sum(g * (w0 - w))
        s = sqrt(beta_2) * s + d / d0 * (d if safeguard_warmup else a) * g
        d = max(d, distance_coefficient * r / sum(abs(s)))
        w = w - a * (m / (sqrt(v) + d * epsilon) + weight_decay * w)

    `c1` and `c2` are Adam's, `w0` is the weight at the first step, and `sum` runs over the whole
    model. Leave the rate at 1, or give it a schedule from 1.

    From the authors' `initial_distance`, `d` takes dozens of steps to grow: more than a client has
    in a round. So experiments start it higher.

    Args:
        learning_rate: Scales the rate that the rule finds.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.
        initial_distance: Where `d` starts.
        distance_coefficient: Scales the estimate of `d`.
        safeguard_warmup: Set it if the rate warms up, so that `d` is not overestimated meanwhile.

    References:
        Mishchenko and Defazio, Prodigy: An Expeditiously Adaptive Parameter-Free Learner,
        https://arxiv.org/abs/2306.06101

    Example:
        >>> server = fo.build_prodigy()
    """

    name = "prodigy"
    source = "`optax.contrib.prodigy`"
    differences = (
        "The authors' `prodigyopt` agrees with `use_bias_correction=True`. Optax gives NaN if the "
        "first gradient is all zero."
    )
    elementwise = True

    learning_rate: Value = hparam(1.0, search=(1e-1, 10.0))
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-8)
    weight_decay: Value = hparam(0.0)
    initial_distance: Value = hparam(
        1e-6, POSITIVE, search=(1e-6, 1e-1), role_defaults={"client": 3e-3, "server": 1e-2}
    )
    distance_coefficient: Value = hparam(1.0)
    safeguard_warmup: bool = False

    def slots(self) -> tuple[str, ...]:
        return (*moments.moment_slots(), "weighted_gradients", "first_weights")

    def model_slots(self) -> tuple[str, ...]:
        return ("distance", "progress")

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"first_weights": weight}

    def idle_steps(self) -> int:
        pace = _STEPS_PER_DECADE / max(1, self.learning_rate)
        return moments.steps_to_grow(self.initial_distance, pace)

    def model_coefficients(
        self, time: Time, model_slots: Namespace, tensors: Sequence[ModelTensor]
    ) -> dict[str, tf.Tensor]:
        distance = tf.maximum(model_slots.distance, self.initial_distance)
        correction = moments.bias_corrected(time, self.beta_1, self.beta_2, self.epsilon)
        c = Namespace(
            distance=distance,
            growth=distance / self.initial_distance,
            unit_step=distance * correction["correction"],
            beta_3=tf.sqrt(self.beta_2),
        )
        progress, total = c.beta_3 * model_slots.progress, 0
        for weight, gradient, slots, hparams in tensors:
            rate = hparams.learning_rate
            along = tf.reduce_sum(gradient * (slots.first_weights - weight))
            progress += c.growth * c.unit_step * rate * along
            total += tf.reduce_sum(tf.abs(self._weighted_gradients(gradient, slots, rate, c)))
        estimate = self.distance_coefficient * moments.divide(progress, total)
        model_slots.distance, model_slots.progress = tf.maximum(distance, estimate), progress
        return {**vars(c), "offset": model_slots.distance * self.epsilon}

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.weighted_gradients = self._weighted_gradients(gradient, slots, self.learning_rate, c)
        moments.update_moments(slots, c.distance * gradient, self.beta_1, self.beta_2)
        direction = moments.divide(slots.accumulator, tf.sqrt(slots.preconditioner) + c.offset)
        return weight - c.unit_step * self.learning_rate * (direction + self.weight_decay * weight)

    def _weighted_gradients(
        self, gradient: tf.Tensor, slots: Namespace, rate: tf.Tensor, c: Namespace
    ) -> tf.Tensor:
        share = c.distance if self.safeguard_warmup else c.unit_step * rate
        return c.beta_3 * slots.weighted_gradients + c.growth * share * gradient


build_prodigy = register(Prodigy)
