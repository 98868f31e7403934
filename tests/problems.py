"""Small problems whose federated training can be worked out in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.data.sources.store import DataStore
from federated_opt.engines import cohorts
from federated_opt.experiment import settings

layers = tf.keras.layers
both_engines = pytest.mark.parametrize(
    "engine", ["local", pytest.param("tff", marks=pytest.mark.tff)]
)


def regression_clients(sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(n, 3)).astype("f"), rng.normal(size=n).astype("f")) for n in sizes]


def linear_model():
    return tf.keras.Sequential(
        [tf.keras.Input((3,)), layers.Dense(1, use_bias=False, kernel_initializer="ones")]
    )


def noisy_model(input_shape, num_outputs):
    hidden = [
        layers.Dense(8),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
        layers.GaussianNoise(0.1),
    ]
    return tf.keras.Sequential(
        [tf.keras.Input(input_shape), layers.Flatten(), *hidden, layers.Dense(num_outputs)]
    )


def gradient(weight, x, y):
    return 2 * x.T @ (x @ weight - y) / len(y)


def local_sgd(weight, client, rate, batch_size, epochs=1, mu=0.0):
    (x, y), start = client, weight
    for first in list(range(0, len(y), batch_size)) * epochs:
        batch = slice(first, first + batch_size)
        weight = weight - rate * (gradient(weight, x[batch], y[batch]) + mu * (weight - start))
    return weight


def run(clients, overrides=None, model=linear_model, **arguments):
    """Runs with every example used for training, in its given order."""
    experiment = {
        "rounds": 1,
        "data": {"test_fraction": 0, "task": "regression"},
        "client": {"shuffle": False, "batch_size": 2},
    }
    return fo.simulation.run(
        experiment, overrides=overrides, data=clients, model=model, **arguments
    )


def cohorts_of(clients, overrides):
    """Returns the clients that `run` samples in each round."""
    tables = {
        key: overrides[key] for key in ("rounds", "clients_per_round", "cohort") if key in overrides
    }
    experiment = settings.Experiment.parse({**tables, "data": {"test_fraction": 0}})
    data = DataStore(clients).split(experiment.data, experiment.seed)
    draws = [
        cohorts.draw(data, experiment, index).assignments for index in range(experiment.rounds)
    ]
    return [[job.client for job in draw] for draw in draws]
