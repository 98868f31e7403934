"""Gradient clipping, with the meanings that Keras gives to the three keywords."""

from collections.abc import Mapping

import tensorflow as tf

KEYWORDS = ("clipnorm", "clipvalue", "global_clipnorm")


def clip(gradients: dict[int, tf.Tensor], values: Mapping[str, tf.Tensor]) -> dict[int, tf.Tensor]:
    """Clips by value, then by each tensor's norm, then by the global norm, where each is set."""
    if "clipvalue" in values:
        limits = {i: tf.cast(values["clipvalue"], g.dtype) for i, g in gradients.items()}
        gradients = {i: tf.clip_by_value(g, -limits[i], limits[i]) for i, g in gradients.items()}
    if "clipnorm" in values:
        gradients = {
            i: _shrink(g, _squared_norm(g), values["clipnorm"]) for i, g in gradients.items()
        }
    if "global_clipnorm" in values and gradients:
        total = tf.add_n([_squared_norm(g) for g in gradients.values()])
        gradients = {i: _shrink(g, total, values["global_clipnorm"]) for i, g in gradients.items()}
    return gradients


def _squared_norm(gradient: tf.Tensor) -> tf.Tensor:
    # In float32 the square of an exploding gradient overflows, just when clipping is needed.
    return tf.reduce_sum(tf.square(tf.cast(gradient, tf.float64)))


def _shrink(gradient: tf.Tensor, squared_norm: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    scale = tf.math.divide_no_nan(limit, tf.maximum(tf.sqrt(squared_norm), limit))
    return gradient * tf.cast(scale, gradient.dtype)
