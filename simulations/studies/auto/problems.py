"""The data and the models of the study's tasks that no experiment file can describe."""

import functools
import gzip
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf
from sklearn import datasets, neural_network

layers = tf.keras.layers
Examples = tuple[np.ndarray, np.ndarray]
DATA = Path(__file__).parents[2] / "data"
_USERS, _FILMS = 300, 200


def digits() -> Examples:
    """Returns scikit-learn's digits, with pixels from 0 to 1."""
    x, y = datasets.load_digits(return_X_y=True)
    return np.float32(x / 16), y


def noisy_digits() -> Examples:
    """Draws half of the labels anew, so that no model's loss gets below 1.6."""
    (x, y), rng = digits(), np.random.default_rng(0)
    return x, np.where(rng.random(len(y)) < 0.5, rng.integers(10, size=len(y)), y)


def raw_tumours() -> Examples:
    """Returns scikit-learn's breast cancer data, whose columns range from 0.001 to 4,000."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return np.float32(x), y


def raw_voices() -> Examples:
    """Returns the Parkinson's table with neither its inputs nor its label standardized."""
    table = pd.read_csv(DATA / "parkinsons_telemonitoring.csv")
    x = table.drop(columns=["subject#", "motor_UPDRS", "total_UPDRS"])
    return x.to_numpy("float32"), table["total_UPDRS"].to_numpy("float32")


def counts() -> Examples:
    """Generates counts of about 30, for which Keras's Poisson loss is far below zero."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 8))
    level = 3 + 0.6 * np.tanh(x @ rng.normal(size=(8, 3))).sum(1) * np.tanh(x[:, 0] + 1)
    return np.float32(x), np.float32(rng.poisson(np.exp(level)))


def ratings() -> Examples:
    """Generates ratings of rank 4, with a few popular films and many rare ones."""
    rng = np.random.default_rng(0)
    tastes, traits = rng.normal(size=(_USERS, 4)), rng.normal(size=(_FILMS, 4))
    popularity = 1 / np.arange(5, _FILMS + 5)
    users = rng.integers(_USERS, size=30_000)
    films = rng.choice(_FILMS, size=len(users), p=popularity / popularity.sum())
    stars = (tastes[users] * traits[films]).sum(1) / 2 + rng.normal(0, 0.3, len(users))
    return np.int32(np.stack([users, films], 1)), np.float32(stars)


def waves() -> Examples:
    """Generates noisy waves of 16 steps, with the value three steps later as the label."""
    rng = np.random.default_rng(0)
    pace, phase = rng.uniform(0.2, 1.2, (4000, 1)), rng.uniform(0, 7, (4000, 1))
    series = np.sin(phase + pace * np.arange(19)) + rng.normal(0, 0.1, (4000, 19))
    return np.float32(series[:, :16, None]), np.float32(series[:, -1])


@functools.cache
def _small_clothes() -> Examples:
    """Returns Fashion-MNIST's training images at 14 by 14 pixels."""
    if folder := os.environ.get("FASHION_MNIST"):
        x, y = (
            np.frombuffer(_unzipped(Path(folder, f"train-{name}-ubyte.gz")), np.uint8, offset=skip)
            for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
        )
    else:
        (x, y), _ = tf.keras.datasets.fashion_mnist.load_data()
    return np.float32(x.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255), np.int64(y)


def _unzipped(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes())


def small_clothes() -> Examples:
    """Returns 8,000 of those images."""
    x, y = _small_clothes()
    return x[:8000], y[:8000]


def shifted_clothes() -> Examples:
    """Returns 5,000 images that `_pretrained` has not seen, a pixel further down and right."""
    x, y = _small_clothes()
    return np.roll(x[:5000], (1, 1), (1, 2)), y[:5000]


@functools.cache
def _pretrained() -> list[np.ndarray]:
    x, y = _small_clothes()
    network = neural_network.MLPClassifier((64, 64), max_iter=10, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # Ten passes are not convergence.
        network.fit(x[20_000:].reshape(-1, 196), y[20_000:])
    return [w for pair in zip(network.coefs_, network.intercepts_, strict=True) for w in pair]


def _dense(input_shape: tuple[int, ...], *widths: int) -> tf.keras.Model:
    hidden = [layers.Dense(width, "relu") for width in widths[:-1]]
    stack = [tf.keras.Input(input_shape), layers.Flatten(), *hidden, layers.Dense(widths[-1])]
    return tf.keras.Sequential(stack)


def pretrained_model(input_shape: tuple[int, ...], num_outputs: int) -> tf.keras.Model:
    """Returns a network that was trained on 40,000 images which were not shifted."""
    model = _dense(input_shape, 64, 64, num_outputs)
    model.set_weights(_pretrained())
    return model


def frozen_model(input_shape: tuple[int, ...], num_outputs: int) -> tf.keras.Model:
    """Returns that network's first layer, frozen, under two new ones."""
    model = _dense(input_shape, 64, 64, num_outputs)
    model.layers[1].set_weights(_pretrained()[:2])
    model.layers[1].trainable = False
    return model


def zero_model(input_shape: tuple[int, ...], num_outputs: int) -> tf.keras.Model:
    """Returns a linear model whose weights are all zero."""
    return tf.keras.Sequential(
        [tf.keras.Input(input_shape), layers.Dense(num_outputs, kernel_initializer="zeros")]
    )


def convolutional_model(input_shape: tuple[int, ...], num_outputs: int) -> tf.keras.Model:
    """Returns two convolutions, each with BatchNorm."""
    model = tf.keras.Sequential([tf.keras.Input(input_shape), layers.Reshape((*input_shape, 1))])
    for filters in (8, 16):
        model.add(layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(num_outputs))
    return model


def count_model(input_shape: tuple[int, ...], num_outputs: int) -> tf.keras.Model:
    """Returns a network for the Poisson loss."""
    model = tf.keras.Sequential([_dense(input_shape, 32, 1), layers.Activation("exponential")])
    model.compile(loss="poisson")
    return model


def rating_model() -> tf.keras.Model:
    """Returns a matrix factorization: nothing but two embeddings."""
    pair = tf.keras.Input((2,), dtype="int32")
    taste, trait = layers.Embedding(_USERS, 8)(pair[:, 0]), layers.Embedding(_FILMS, 8)(pair[:, 1])
    return tf.keras.Model(pair, layers.Dot(1)([taste, trait]))


def wave_model(input_shape: tuple[int, ...], num_outputs: int) -> tf.keras.Model:
    """Returns a small recurrent network."""
    recurrent = layers.GRU(12, unroll=True)
    return tf.keras.Sequential([tf.keras.Input(input_shape), recurrent, layers.Dense(1)])
