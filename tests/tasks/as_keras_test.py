"""With one client, full batches and plain averaging, a run is Keras's `fit` and `evaluate`."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests.problems import both_engines
from tests.tasks.keras_models import CASES, ROWS, TRAIN, keras

ROUNDS = 3


def rows(data, index):
    def take(part):
        if isinstance(part, dict):
            return {name: take(item) for name, item in part.items()}
        is_several = isinstance(part, list) and len(part) != ROWS
        return list(map(take, part)) if is_several else part[index]

    return tuple(map(take, data))


def halves(data):
    return rows(data, slice(TRAIN)), rows(data, slice(TRAIN, None))


@pytest.fixture
def case(name):
    keras.mixed_precision.set_global_policy(CASES[name].policy)
    yield CASES[name]
    keras.mixed_precision.set_global_policy("float32")


@functools.cache
def by_keras(name):
    """Returns the initial and the final weights, the training losses and the test figures."""
    case = CASES[name]
    model = case.model()
    optimizer = keras.optimizers.SGD(case.settings.get("client.learning_rate", 0.1))
    compiled = case.reference() if case.reference else model._compile_config.config
    model.compile(**{**compiled, "optimizer": optimizer, "jit_compile": False})
    (x, y, *weights), test = halves(case.for_keras or case.data)
    if case.class_weight:  # Keras 3 takes only one of the two.
        weights = [weights[0] * np.array([case.class_weight[label] for label in y])]
    initial, train_losses = model.get_weights(), []
    for _ in range(ROUNDS):
        options = {"batch_size": TRAIN, "verbose": 0, "sample_weight": next(iter(weights), None)}
        train_losses.append(model.fit(x, y, **options).history.get("loss", [None])[0])
    figures = model.evaluate(
        *test[:2], sample_weight=next(iter(test[2:]), None), verbose=0, return_dict=True
    )
    return initial, model.get_weights(), train_losses, figures


@both_engines
@pytest.mark.parametrize("name", CASES)
def test_run_equals_keras(name, case, engine):
    initial, weights, train_losses, figures = by_keras(name)
    settings = {"rounds": ROUNDS, "data.clients": 1, "client.batch_size": TRAIN}
    # A saturated model is far worse than the trivial predictor, in Keras as here.
    settings.update({"client.learning_rate": 0.1, "divergence_factor": np.inf, **case.settings})
    result = fo.simulation.run(
        overrides=settings, engine=engine, data=halves(case.data), model=case.model
    )
    assert result.status == "completed"
    for start, ours, theirs in zip(initial, result.weights, weights, strict=True):
        if np.asarray(theirs).dtype == object:
            assert list(ours) == list(theirs)
        else:
            # The tolerance follows the change, so a weight that barely moves must move alike.
            change = np.abs(theirs - start).max()
            np.testing.assert_allclose(
                ours, theirs, 0, 10 * case.tolerance * change + 1.2e-7 * (change > 0)
            )
    if name == "own_compute_loss":  # Keras 2 does not report a loss that it has not compiled.
        model = case.model()
        model.set_weights(weights)
        x, y = halves(case.data)[1]
        figures = {"loss": float(model.compute_loss(x, y, model(tf.constant(x))))}
    else:
        ours = [row["train_loss"] for row in result.history]
        np.testing.assert_allclose(ours, train_losses, case.tolerance)
    for metric, value in figures.items():
        assert result.metrics[f"test_{metric}"] == pytest.approx(value, case.tolerance), metric
