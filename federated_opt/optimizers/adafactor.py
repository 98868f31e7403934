"""Adafactor."""

import math

import tensorflow as tf

from federated_opt.toolkit import (
    POSITIVE,
    Namespace,
    Range,
    Rule,
    Time,
    Value,
    hparam,
    moments,
    register,
)


def _rms(tensor: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_mean(tf.square(tensor)))


class Adafactor(Rule):
    """Keeps only the row and column means of a matrix's second moment.

        b = 1 - t**beta_2_decay
        r = b * r + (1 - b) * mean(g**2 + epsilon_1, axis=-1)
        k = b * k + (1 - b) * mean(g**2 + epsilon_1, axis=-2)
        u = g / sqrt(outer(r, k) / mean(r))
        rate = min(learning_rate, 1 / sqrt(t)) if relative_step else learning_rate
        w = w * (1 - learning_rate * weight_decay)
            - rate * max(epsilon_2, rms(w)) * u / max(1, rms(u) / clip_threshold)

    Tensors of higher rank are factored over their last two axes. Vectors and scalars keep their
    whole second moment. The rate is the fraction by which a tensor changes in a step.

    Args:
        learning_rate: The largest fraction by which a tensor changes in a step.
        beta_2_decay: The exponent that says how fast `b` nears 1.
        epsilon_1: Is added to each squared gradient.
        epsilon_2: The least size that a tensor is taken to have.
        clip_threshold: The largest root mean square of `u`.
        relative_step: Whether the rate is capped at `1 / sqrt(t)`.
        weight_decay: Shrinks the weights by this times the rate.

    References:
        Shazeer and Stern, Adafactor: Adaptive Learning Rates with Sublinear Memory Cost,
        https://arxiv.org/abs/1804.04235

    Example:
        >>> client = fo.build_adafactor(0.01)
    """

    name = "adafactor"
    source = "`optax.adafactor` and `torch.optim.Adafactor`, with TFF's keywords"
    differences = (
        "TFF's stores the full second moment and runs in neither FedAvg role. Optax factors the "
        "two largest axes, from 128 up, and has no `relative_step`. PyTorch uses `epsilon_1` as "
        "a floor."
    )

    learning_rate: Value = hparam(1e-2, client=(1e-3, 1e-1), server=(3e-3, 5e-1))
    beta_2_decay: Value = hparam(-0.8, Range(-math.inf, 0.0, include_low=False, include_high=True))
    epsilon_1: Value = hparam(1e-30)
    epsilon_2: Value = hparam(1e-3)
    clip_threshold: Value = hparam(1.0, POSITIVE)
    relative_step: bool = True
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return ("row_preconditioner", "column_preconditioner")

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if name == "row_preconditioner":
            return shape[:-1] if len(shape) >= 2 else shape
        return shape[:-2] + shape[-1:] if len(shape) >= 2 else ()

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        rate = self.learning_rate
        if self.relative_step:
            rate = tf.minimum(rate, tf.math.rsqrt(time.step))
        return {"rate": rate, "beta_2": 1 - time.step**self.beta_2_decay}

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        squared = tf.square(gradient) + self.epsilon_1
        if weight.shape.rank < 2:
            slots.row_preconditioner = moments.decayed(slots.row_preconditioner, squared, c.beta_2)
            direction = moments.divide(gradient, tf.sqrt(slots.row_preconditioner))
        else:
            rows = moments.decayed(slots.row_preconditioner, tf.reduce_mean(squared, -1), c.beta_2)
            columns = moments.decayed(
                slots.column_preconditioner, tf.reduce_mean(squared, -2), c.beta_2
            )
            slots.row_preconditioner, slots.column_preconditioner = rows, columns
            # Roots first: the product of two tiny moments would underflow.
            row_scale = moments.divide(
                tf.sqrt(tf.reduce_mean(rows, -1, keepdims=True)), tf.sqrt(rows)
            )
            direction = moments.divide(
                gradient * row_scale[..., None], tf.sqrt(columns)[..., None, :]
            )
        clipping = tf.maximum(_rms(direction) / self.clip_threshold, 1)
        step_size = c.rate * tf.maximum(_rms(weight), self.epsilon_2) / clipping
        return (1 - self.learning_rate * self.weight_decay) * weight - step_size * direction


build_adafactor = register(Adafactor)
