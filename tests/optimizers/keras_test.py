"""`as_keras`, on whichever Keras is installed."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests.helpers import assert_close, descend, random_tensors
from tests.optimizers.table import BUILDERS

X, Y = (t.numpy() for t in random_tensors([(8, 3), (8, 2)]))


def compiled(optimizer, eagerly=False):
    model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)])
    model.set_weights([t.numpy() for t in random_tensors([(3, 2), (2,)], seed=1)])
    model.compile(fo.as_keras(optimizer), loss="mse", run_eagerly=eagerly)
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
    model = compiled(BUILDERS[name](), eagerly=True)  # The model that is loaded runs as a graph.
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


def through_checkpoint(first, second, folder):
    path = tf.train.Checkpoint(model=first, optimizer=first.optimizer).save(str(folder / "c"))
    tf.train.Checkpoint(model=second, optimizer=second.optimizer).restore(path)
    return second


def through_weights(name):
    def route(first, second, folder):
        first.save_weights(str(folder / name))
        second.load_weights(str(folder / name))
        return second

    return route


def through_model(name):
    def route(first, second, folder):
        first.save(str(folder / name))
        return tf.keras.models.load_model(str(folder / name))

    return route


def through_lists(first, second, folder):
    second.set_weights(first.get_weights())
    second.optimizer.set_weights([variable.numpy() for variable in first.optimizer.variables])
    return second


def once_built(route):
    def built_first(first, second, folder):
        second.optimizer.build(second.trainable_variables)
        return route(first, second, folder)

    return built_first


ROUTES = {
    "checkpoint": through_checkpoint,
    "checkpoint_built": once_built(through_checkpoint),
    "weights_h5_built": once_built(through_weights("w.weights.h5")),
    "lists_built": once_built(through_lists),
}
if not hasattr(tf.keras.optimizers.Optimizer, "apply"):  # Only Keras 2 resumes from these.
    ROUTES.update(weights=through_weights("w"), h5=through_model("m.h5"))


def stateful():
    """Has slots that start from the weights, scalars of the whole model, and an odd period."""
    return fo.accumulate(fo.build_prodigy(initial_distance=0.1), 3)


@pytest.fixture(scope="module")
def interrupted():
    """A model after two epochs, and the weights that three more should give."""
    fit(model := compiled(stateful()), epochs=2)
    return model, by_protocol(stateful(), 5)[1]


@pytest.mark.parametrize("route", ROUTES)
def test_resumes_exactly(route, interrupted, tmp_path):
    # Only a restore that waits for the optimizer to be built happens during tracing.
    second = compiled(stateful(), eagerly=route.endswith("_built"))
    first, expected = interrupted
    assert_close(fit(ROUTES[route](first, second, tmp_path), epochs=3), expected, 1e-5)


def test_backup_and_restore_resumes_exactly(interrupted, tmp_path):
    def fail(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def backup():
        return tf.keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))

    interruption = tf.keras.callbacks.LambdaCallback(on_epoch_begin=fail)
    with pytest.raises(InterruptedError):
        fit(compiled(stateful(), eagerly=True), epochs=5, callbacks=[backup(), interruption])
    second = compiled(stateful())
    second.set_weights([w + 1 for w in second.get_weights()])
    assert_close(fit(second, epochs=5, callbacks=[backup()]), interrupted[1], 1e-5)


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


@pytest.mark.parametrize("name", ["beta_1", "weight_decay", "clipvalue"])
def test_setting_that_would_have_no_effect_is_refused(name):
    with pytest.raises(ValueError, match=f"Give `{name}` to the builder"):
        setattr(fo.as_keras(fo.build_adam()), name, 0.5)
