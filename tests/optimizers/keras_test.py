"""`as_keras`, on whichever Keras is installed."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests.helpers import assert_close, descend, random_tensors
from tests.optimizers.table import BUILDERS

X, Y = (t.numpy() for t in random_tensors([(8, 3), (8, 2)]))


def compiled(optimizer):
    model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)])
    model.set_weights([t.numpy() for t in random_tensors([(3, 2), (2,)], seed=1)])
    model.compile(fo.as_keras(optimizer), loss="mse")
    return model


def fit(model, **options):
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0, **options)
    return model.get_weights()


def by_protocol(optimizer, epochs):
    state, weights = None, random_tensors([(3, 2), (2,)], seed=1)
    for x, y in [(X[:4], Y[:4]), (X[4:], Y[4:])] * epochs:
        error = (x @ np.array(weights[0]) + np.array(weights[1]) - y) / 4
        state, weights = descend(optimizer, weights, [[x.T @ error, error.sum(0)]], state=state)
    return state, weights


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_apply_gradients_follows_the_protocol(build):
    start, *steps = (random_tensors([(3, 2), (2,)], seed) for seed in range(4))
    steps[1][1] = None
    variables, optimizer = [tf.Variable(w) for w in start], fo.as_keras(build())
    for gradients in steps:
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
    assert_close(variables, descend(build(), start, steps)[1])
    assert int(optimizer.iterations.numpy()) == 3


@pytest.mark.parametrize(
    "name", ["one_cycle_adamw", "adafactor", "scheduled_clipped_masked", "wrapped"]
)
def test_fit_continues_after_save_and_load(name, tmp_path):
    model = compiled(BUILDERS[name]())
    assert_close(fit(model), by_protocol(BUILDERS[name](), 1)[1], 1e-5)
    model.save(tmp_path / "model.keras")
    loaded = tf.keras.models.load_model(tmp_path / "model.keras")
    state, weights = by_protocol(BUILDERS[name](), 2)
    assert_close(fit(loaded), weights, 1e-5)
    assert_close(
        loaded.optimizer.evaluation_weights(),
        BUILDERS[name]().evaluation_weights(state, weights),
        1e-5,
    )


def test_callback_sets_the_rate_and_a_save_keeps_it(tmp_path):
    model = compiled(fo.build_adam(0.5))
    weights = fit(model, callbacks=[tf.keras.callbacks.LearningRateScheduler(lambda *_: 0.01)])
    assert_close(weights, by_protocol(fo.build_adam(0.01), 1)[1], 1e-5)
    model.save(tmp_path / "model.keras")
    assert_close(
        fit(tf.keras.models.load_model(tmp_path / "model.keras")),
        by_protocol(fo.build_adam(0.01), 2)[1],
        1e-5,
    )


def test_other_variables_are_refused():
    optimizer = fo.as_keras(fo.build_adam())
    optimizer.apply_gradients([(tf.ones(2), tf.Variable([1.0, 2.0]))])
    with pytest.raises(ValueError, match="other variables"):
        optimizer.apply_gradients([(tf.ones(2), tf.Variable([1.0, 2.0]))])
