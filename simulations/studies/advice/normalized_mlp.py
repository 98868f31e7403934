"""The built-in `mlp` with layer normalization, which makes its hidden kernels scale-invariant."""

import tensorflow as tf

layers = tf.keras.layers


def make_model(input_shape: tuple[int, ...], num_outputs: int) -> tf.keras.Model:
    """Returns the model. A bias before the normalization would spoil the invariance."""
    model = tf.keras.Sequential([tf.keras.Input(input_shape), layers.Flatten()])
    for _ in range(2):
        model.add(layers.Dense(200, use_bias=False))
        model.add(layers.LayerNormalization())
        model.add(layers.ReLU())
    model.add(layers.Dense(num_outputs))
    return model
