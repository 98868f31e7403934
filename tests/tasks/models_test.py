"""The built-in models."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.tasks.fused_lstm import FusedLSTM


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


def test_units_set_the_hidden_width():
    weights = fo.simulation.run({"rounds": 1, "model": {"units": 7}}).weights
    assert [weight.shape for weight in weights[::2]] == [(64, 7), (7, 7), (7, 10)]
