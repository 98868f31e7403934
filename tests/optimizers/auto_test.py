"""The server optimizer `auto` by itself."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests import numpy_auto
from tests.helpers import assert_close, assert_identical, descend, random_tensors, specs

SHAPES = [(4, 3), (3,), ()]


def test_keras_cannot_set_a_clients_rate():
    with pytest.raises(fo.InputError, match="as a number"):
        fo.as_keras(fo.build_sgdm("auto"))


@pytest.mark.parametrize(("rounds", "start"), [(6, 1.0), (30, 0.0), (30, 1e3)])
def test_follows_its_equations(rounds, start):
    rng, optimizer = np.random.default_rng(0), fo.build_auto(rounds)
    expected = [start * rng.normal(size=shape) for shape in SHAPES]
    weights, aims = (
        list(map(tf.constant, expected)),
        [w + rng.normal(size=w.shape) for w in expected],
    )
    state, server = optimizer.initialize(specs(weights)), numpy_auto.Server(rounds, expected)
    for _ in range(rounds):
        noise = 10 ** rng.uniform(-3, 0)
        update = [
            (w - a) / 9 + noise * rng.normal(size=w.shape)
            for w, a in zip(expected, aims, strict=True)
        ]
        state, weights = optimizer.next(state, weights, list(map(tf.constant, update)))
        expected, rate = server.step(expected, update)
        assert_close(weights, expected, 1e-9)
        assert state["found_rate"].numpy() == pytest.approx(rate)


@pytest.mark.parametrize("unit", [2.0**-60, 2.0**40])
def test_the_unit_of_the_weights_plays_no_part(unit):
    weights, *steps = (random_tensors(SHAPES, seed) for seed in range(6))
    scaled = tf.nest.map_structure(lambda tensor: unit * tensor, (weights, steps))
    result = descend(fo.build_auto(5), *scaled)[1]
    assert_close([w / unit for w in result], descend(fo.build_auto(5), weights, steps)[1], 1e-5)


def test_starts_after_updates_of_zero_and_rests_after_its_rounds():
    zeros, update = [tf.zeros(shape) for shape in SHAPES], random_tensors(SHAPES)
    state, weights = descend(fo.build_auto(3), zeros, [zeros, update, update])
    assert all(np.all(w * g < 0) for w, g in zip(weights, update, strict=True))
    assert_identical(descend(fo.build_auto(3), weights, [update] * 2, state=state)[1], weights)


def test_noise_alone_hardly_moves_large_weights():
    """That is all that the updates of a pretrained model may be."""
    weights, *steps = (random_tensors([(50, 50)], seed) for seed in range(21))
    [moved] = descend(fo.build_auto(20), weights, [[1e-4 * g] for [g] in steps])[1]
    # A single step in proportion to these weights would be 0.29 long.
    assert numpy_auto.rms([moved - weights[0]]) < 0.05
