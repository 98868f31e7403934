"""Schedule-free AdamW."""

import tensorflow as tf

from federated_opt.toolkit import (
    BELOW_ONE,
    Namespace,
    Range,
    Rule,
    Time,
    Value,
    hparam,
    moments,
    register,
)


class ScheduleFreeAdamW(Rule):
    """AdamW that averages its iterates instead of decaying its rate.

    The weights being trained are `y`, between an iterate `z` and its running average `x`:

        rate = learning_rate * min(1, t / warmup_steps)
        z = z - rate * (g / (sqrt(v / c2) + epsilon) + weight_decay * y)
        x = x + k * (z - x)                                   k = p / sum(p), p = max(rate)**2
        y = beta_1 * x + (1 - beta_1) * z

    `v` and `c2` are Adam's. Evaluate and deploy `x`, which
    `optimizer.evaluation_weights(state, weights)` returns; the simulator does so for the server.
    A client sends its `y`.

    Args:
        learning_rate: Scales each step.
        beta_1: How near to the average `x` the gradient is taken.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.
        warmup_steps: The number of steps over which the rate rises.

    References:
        Defazio et al., The Road Less Scheduled, https://arxiv.org/abs/2405.15682

    Example:
        >>> server = fo.build_schedule_free_adamw(0.02, warmup_steps=5)
    """

    name = "schedule_free_adamw"
    source = "`schedulefree.AdamWScheduleFree` (Defazio et al.)"
    differences = "Equals Optax's without warm-up; Optax's warm-up starts from a rate of 0."

    learning_rate: Value = hparam(2.5e-3, client=(3e-4, 1e-1), server=(1e-3, 3e-1))
    beta_1: Value = hparam(0.9, Range(0.0, 1.0, include_low=False))
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-8, server=(1e-8, 1e-2))
    weight_decay: Value = hparam(0.0)
    warmup_steps: Value = hparam(0, Range(integer=True))

    def slots(self) -> tuple[str, ...]:
        return ("iterate", "preconditioner", "max_rate", "weight_sum")

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return () if name in ("max_rate", "weight_sum") else shape

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"iterate": weight}

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        warmup = tf.minimum(time.step / tf.maximum(self.warmup_steps, 1), 1)
        return {"rate": self.learning_rate * warmup, "c2": 1 - self.beta_2**time.step}

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.max_rate = tf.maximum(slots.max_rate, c.rate)
        slots.weight_sum += tf.square(slots.max_rate)
        share = moments.divide(tf.square(slots.max_rate), slots.weight_sum)
        slots.preconditioner = moments.decayed(
            slots.preconditioner, tf.square(gradient), self.beta_2
        )
        direction = moments.divide(gradient, tf.sqrt(slots.preconditioner / c.c2) + self.epsilon)
        step = c.rate * (direction + self.weight_decay * weight)
        # The three equations solved for y, so that x need not be stored.
        weight += share * (slots.iterate - weight) - (1 - self.beta_1 * (1 - share)) * step
        slots.iterate -= step
        return weight

    def evaluation_weight(self, weight: tf.Tensor, slots: Namespace) -> tf.Tensor:
        return slots.iterate + (weight - slots.iterate) / self.beta_1


build_schedule_free_adamw = register(ScheduleFreeAdamW)
