"""The built-in models."""

import numpy as np
import pytest
import tensorflow as tf

from federated_opt.experiment import settings
from federated_opt.rounds.task import Batch
from federated_opt.tasks import models, objectives
from federated_opt.tasks.fused_lstm import FusedLSTM
from federated_opt.tasks.model_call import ModelCall
from federated_opt.tasks.readout import CLASSES, Readout
from tests.helpers import assert_close


@pytest.mark.parametrize("return_sequences", [True, False])
def test_fused_lstm_has_the_outputs_and_gradients_of_keras(return_sequences):
    rng = np.random.default_rng(0)
    # Long and one-sided, so that the cell state passes the operation's default clip of 3.
    x = tf.constant(rng.random((3, 30, 4), np.float32))
    weights = [rng.normal(0.3, 0.5, shape) for shape in ((4, 20), (5, 20), (20,))]
    results = []
    for kind in (FusedLSTM, tf.keras.layers.LSTM):
        layer = kind(5, return_sequences=return_sequences)
        layer(x)
        layer.set_weights(weights)
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x)
            loss = tf.reduce_sum(outputs**2)
        results.append([outputs, *tape.gradient(loss, [x, *layer.trainable_weights])])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def built(name, input_shape, dtype, units=None, **details):
    shape = models.ModelShape(input_shape, dtype, 10, **details)
    return models.factory(settings.Model(name=name, units=units), shape)()


def test_units_set_the_hidden_width():
    weights = built("mlp", (8, 8, 1), "float32", units=7).get_weights()
    assert [weight.shape for weight in weights[::2]] == [(64, 7), (7, 7), (7, 10)]


@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 2e-3), ("float64", 1e-6)])
def test_lstm_has_the_same_loss_and_gradient_in_other_precisions(policy, tolerance):
    tokens = tf.constant(np.random.default_rng(0).integers(0, 10, (4, 3), np.int32))
    results, weights = [], None
    for name in ("float32", policy):
        tf.keras.mixed_precision.set_global_policy(name)
        try:
            model = built("lstm", (3,), "int32", units=3, is_sequence=True, num_tokens=10)
        finally:
            tf.keras.mixed_precision.set_global_policy("float32")
        model.set_weights(weights := weights or [10 * weight for weight in model.get_weights()])
        call = ModelCall(model, tf.TensorSpec([None, 3], tf.int32))
        objective = objectives.DefaultLoss(call, Readout(CLASSES, (3,), 10))
        batch = Batch(tokens, tokens, (), tf.constant(4))
        loss, gradient = objective.gradient(batch, model.trainable_weights, None)
        results.append([loss, *map(tf.convert_to_tensor, gradient)])
    assert_close(*results, 10 * tolerance)


def test_lstm_takes_a_token_that_training_lacks_for_zeros():
    model = built("lstm", (2,), "int32", units=2, num_tokens=10)
    beyond = model(np.array([[3, 10], [3, 99]]))
    weights = model.get_weights()
    weights[0][9] = 0
    model.set_weights(weights)
    assert_close(beyond, model(np.array([[3, 9]] * 2)))
