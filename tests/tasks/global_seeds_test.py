"""A program's own random numbers do not depend on whether it calls the simulator."""

import contextlib
import random

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests import problems

CLIENTS = problems.regression_clients([10, 10])
TABLES = {"rounds": 1, "model": {"name": "linear"}}


def draws():
    weights = tf.keras.initializers.GlorotUniform()([1, 1])
    return random.random(), np.random.rand(), float(tf.random.uniform([])), float(weights[0, 0])


def noisy_model():
    draws()
    return problems.linear_model()


def failing_run():
    with contextlib.suppress(ZeroDivisionError):
        fo.simulation.run(TABLES, data=CLIENTS, on_round=lambda row: 1 / 0)


CALLS = {
    "run": lambda: fo.simulation.run(TABLES, data=CLIENTS),
    "failing run": failing_run,
    "sweep": lambda: fo.sweep.run(
        {**TABLES, "sweep": {"space": {"client.learning_rate": [0.1]}}}, data=CLIENTS
    ),
    "split": lambda: fo.simulation.split(
        data=(CLIENTS[0][0], np.arange(10) % 3), model=noisy_model, overrides={"data.clients": 2}
    ),
    "train_client": lambda: fo.simulation.train_client(
        tf.keras.Sequential([tf.keras.layers.Dense(1)]), fo.build_sgdm(0.1), *CLIENTS[0]
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_seeded_program_goes_on_with_its_own_numbers(name):
    tf.keras.utils.set_random_seed(7)
    expected = draws(), draws()
    tf.keras.utils.set_random_seed(7)
    first = draws()
    CALLS[name]()
    assert (first, draws()) == expected


def test_unseeded_program_stays_unseeded():
    tf.random.set_seed(None)
    CALLS["run"]()
    assert tf.compat.v1.random.get_seed(None) == (None, None)
