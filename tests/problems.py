"""Small problems whose federated training can be worked out in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.engines import choose
from federated_opt.experiment import settings
from federated_opt.experiment.given import Given
from federated_opt.rounds import cohorts
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.trainer import Trainer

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


def _arguments(clients, overrides=None, model=linear_model, **arguments):
    """Every example is used for training, in its given order."""
    experiment = {
        "rounds": 1,
        "data": {"test_fraction": 0, "task": "regression"},
        "client": {"shuffle": False, "batch_size": 2},
    }
    return dict(experiment=experiment, overrides=overrides, data=clients, model=model, **arguments)


def run(*arguments, **keywords):
    return fo.simulation.run(**_arguments(*arguments, **keywords))


def start(*arguments, **keywords):
    return fo.simulation.start(**_arguments(*arguments, **keywords))


def trainer_of(tables, *given, **named):
    """Returns the trainer of an experiment, and its engine."""
    given = Given(*given, **named)
    experiment = settings.Experiment.parse(given.load_experiment(tables, None, None))
    trainer = Trainer(experiment, Resources(given))
    return trainer, trainer.engine(choose.for_one_run, zeros=())


def draws(clients, tables):
    """Returns what `run` draws in each round."""
    cohort = dict(tables.get("cohort", {}))
    sampler = cohorts.SAMPLERS[cohort.pop("sampling", "fixed")]
    local = cohorts.LocalSteps(**{"batch_size": 2, "shuffle": False, **tables.get("client", {})})
    size = min(tables.get("clients_per_round", 10), len(clients))
    plan = cohorts.Cohorts(0, len(clients), size, local, sampler, **cohort)
    return [plan.draw(lambda c: np.arange(len(clients[c][1])), n) for n in range(tables["rounds"])]


def cohorts_of(clients, overrides):
    """Returns the clients that `run` samples in each round."""
    tables = {key: value for key, value in overrides.items() if key != "client"}
    return [[job.client for job in draw.assignments] for draw in draws(clients, tables)]
