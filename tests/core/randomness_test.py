"""Seeds, and the search of a graph for other noise."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.core import randomness


def two_seeds(*key):
    with randomness.seeded(*key):
        return [tuple(fo.random_seed().numpy()) for _ in range(2)]


def test_seeds_repeat_for_one_key_and_differ_otherwise():
    assert two_seeds(1, 2, 3) == two_seeds(1, 2, 3)
    keys = [(1, 2, 3), (2, 1, 3), (1, 2, 4), (1, 2)]
    assert len({seed for key in keys for seed in two_seeds(*key)}) == 8


def test_seeds_outside_a_run_never_repeat():
    assert tuple(fo.random_seed().numpy()) != tuple(fo.random_seed().numpy())


@pytest.mark.parametrize(
    ("noise", "draws", "source"),
    [
        (lambda: tf.ones(2), False, None),
        (lambda: tf.random.stateless_normal([2], fo.random_seed()), True, None),
        (lambda: tf.random.normal([2]), True, "`tf.random`"),
        (lambda: tf.random.stateless_normal([2], [1, 2]), True, "a seed of its own"),
        (lambda: tf.constant(np.random.default_rng().normal()), False, "Python or NumPy"),
    ],
)
def test_source_of_noise_is_named(noise, draws, source):
    def graph():
        with randomness.seeded(0, 0):
            return tf.function(lambda: noise(), autograph=False).get_concrete_function().graph

    found = randomness.unseeded_source(graph(), graph())
    assert randomness.draws(graph()) == draws
    assert found is None if source is None else found.startswith(source)
