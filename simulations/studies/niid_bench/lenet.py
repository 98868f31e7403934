"""LeNet for 28 by 28 images, with the initial weights that PyTorch would draw."""

import tensorflow as tf

layers = tf.keras.layers


def _initializers(fan_in: int) -> dict[str, tf.keras.initializers.Initializer]:
    """PyTorch draws both kernel and bias uniformly from within 1 / sqrt(fan_in) of zero."""
    bound = fan_in**-0.5
    names = "kernel_initializer", "bias_initializer"
    return {name: tf.keras.initializers.RandomUniform(-bound, bound) for name in names}


def with_pytorch_initialization() -> tf.keras.Model:
    """Returns the layers of the built-in `lenet`."""
    return tf.keras.Sequential(
        [
            tf.keras.Input((28, 28, 1)),
            layers.Conv2D(6, 5, **_initializers(5 * 5)),
            layers.MaxPooling2D(),
            layers.ReLU(),
            layers.Conv2D(16, 5, **_initializers(5 * 5 * 6)),
            layers.MaxPooling2D(),
            layers.ReLU(),
            layers.Flatten(),
            layers.Dense(120, "relu", **_initializers(4 * 4 * 16)),
            layers.Dense(84, "relu", **_initializers(120)),
            layers.Dense(10, **_initializers(84)),
        ]
    )
