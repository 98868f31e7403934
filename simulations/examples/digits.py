"""The data and the model that the examples share, in stock TFF."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from sklearn import datasets

_digits = datasets.load_digits()
_x, _y = (_digits.data / 16).astype(np.float32), _digits.target.astype(np.int32)
CLIENTS = [
    tf.data.Dataset.from_tensor_slices((_x[i:1500:10], _y[i:1500:10])).batch(20) for i in range(10)
]


def model_fn() -> tff.learning.models.VariableModel:
    """Returns a linear classifier that starts from zero."""
    layer = tf.keras.layers.Dense(10, kernel_initializer="zeros")
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential([tf.keras.Input((64,)), layer]),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        input_spec=CLIENTS[0].element_spec,
    )


def train(process: tff.learning.templates.LearningProcess, state: object, rounds: int) -> float:
    """Trains from `state`, and returns the accuracy."""
    for _ in range(rounds):
        state = process.next(state, CLIENTS).state
    return accuracy(process, state)


def accuracy(process: tff.learning.templates.LearningProcess, state: object) -> float:
    """Returns the accuracy on digits that no client holds."""
    kernel, bias = process.get_model_weights(state).trainable
    return float(np.mean((_x[1500:] @ kernel + bias).argmax(axis=1) == _y[1500:]))
