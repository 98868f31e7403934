"""Every optimizer inside TFF's own algorithms, against the same round worked out by hand."""

import asyncio
import collections

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests.helpers import assert_close, assert_identical, descend, random_tensors, specs
from tests.optimizers.table import BUILDERS

pytestmark = pytest.mark.tff
every_optimizer = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
some_optimizers = pytest.mark.parametrize(
    "name", ["rmsprop", "adamp", "adabelief", "one_cycle_adamw", "scheduled_clipped_masked"]
)

START = tuple(random_tensors([(3, 2), (2,)]))
INPUT_SPEC = (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2]))
CLIENTS = [tuple(random_tensors([(n, 3), (n, 2)], seed=n)) for n in (5, 3)]
DATASETS = [tf.data.Dataset.from_tensor_slices(client).batch(2) for client in CLIENTS]


def gradient(weights, x, y):
    error = 2 * (x @ weights[0] + weights[1] - y) / tf.size(y, tf.int32).numpy()
    return tf.matmul(x, error, transpose_a=True), tf.reduce_sum(error, 0)


def weighted_mean(per_client):
    return tuple((5 * a + 3 * b) / 8 for a, b in zip(*per_client, strict=True))


def mean_update(weights, optimizer, frozen_state=None):
    updates = []
    for dataset in DATASETS:
        state, local = optimizer.initialize(specs(weights)), weights
        for x, y in dataset:
            state, local = optimizer.next(frozen_state or state, local, gradient(local, x, y))
        updates.append([before - after for before, after in zip(weights, local, strict=True)])
    return weighted_mean(updates)


def by_hand(clients, server):
    """Returns the weights after one round of FedAvg for each optimizer in `clients`."""
    state, weights = server.initialize(specs(START)), START
    for client in clients:
        state, weights = server.next(state, weights, mean_update(weights, client))
    return weights


def variable_model(tff):
    def model_fn():
        kernel, bias = (tf.keras.initializers.Constant(w.numpy()) for w in START)
        layer = tf.keras.layers.Dense(2, kernel_initializer=kernel, bias_initializer=bias)
        model = tf.keras.Sequential([tf.keras.Input((3,)), layer])
        return tff.learning.models.from_keras_model(
            model, tf.keras.losses.MeanSquaredError(), INPUT_SPEC
        )

    return model_fn


def functional_model(tff):
    return tff.learning.models.FunctionalModel(
        initial_weights=(tuple(w.numpy() for w in START), ()),
        predict_on_batch_fn=tf.function(lambda w, x, training=True: x @ w[0][0] + w[0][1]),
        loss_fn=lambda output, label, sample_weight=None: tf.reduce_mean((output - label) ** 2),
        input_spec=INPUT_SPEC,
    )


def train(process, rounds=2, state=None):
    state = process.initialize() if state is None else state
    for _ in range(rounds):
        state = process.next(state, DATASETS).state
    return state


def trained(process):
    return train(process).global_model_weights.trainable


@pytest.mark.parametrize("name", ["adamw", "adamp", "adafactor", "soap", "wrapped", "partitioned"])
def test_mixed_dtypes_in_a_tff_computation(tff, name):
    optimizer = BUILDERS[name]()
    assert isinstance(optimizer, tff.learning.optimizers.Optimizer)
    weights = (*START, tf.constant([1.0, 2.0], tf.float64), tf.constant([[1.0]], tf.float16))

    @tff.tensorflow.computation(specs(weights))
    def two_steps(weights):
        return descend(optimizer, weights, [weights] * 2)[1]

    assert_close(
        two_steps(tuple(w.numpy() for w in weights)),
        descend(optimizer, weights, [weights] * 2)[1],
        1e-5,
    )


@every_optimizer
def test_both_roles_of_fed_avg_with_hparams_changed_and_a_resume(tff, build, tmp_path):
    process = tff.learning.algorithms.build_weighted_fed_avg(variable_model(tff), build(), build())
    state = process.initialize()
    hparams = process.get_hparams(state)
    hparams["client_work"]["learning_rate"], hparams["finalizer"]["learning_rate"] = 0.02, 0.1
    state = train(process, 1, process.set_hparams(state, hparams))

    manager = tff.program.FileProgramStateManager(tmp_path)
    asyncio.run(manager.save(state, 1))
    loaded, _ = asyncio.run(manager.load_latest(process.initialize()))
    assert_identical(loaded, state)
    weights = train(process, 1, loaded).global_model_weights.trainable
    assert_close(weights, by_hand([build(0.02)] * 2, build(0.1)), 1e-4)


@some_optimizers
def test_both_roles_of_functional_fed_avg(tff, name):
    build = BUILDERS[name]
    process = tff.learning.algorithms.build_weighted_fed_avg(
        functional_model(tff), build(), build()
    )
    assert_close(trained(process), by_hand([build()] * 2, build()), 1e-4)


@some_optimizers
def test_scheduled_fed_avg(tff, name):
    build = BUILDERS[name]
    process = tff.learning.algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        variable_model(tff), lambda n: 0.1 / tf.cast(n + 1, tf.float32), build, build()
    )
    assert_close(trained(process), by_hand([build(0.1), build(0.05)], build()), 1e-4)


@some_optimizers
def test_fed_prox(tff, name):
    # Strength 0, because TFF has the sign of the proximal term reversed.
    build = BUILDERS[name]
    process = tff.learning.algorithms.build_weighted_fed_prox(
        variable_model(tff), 0.0, build(), build()
    )
    assert_close(trained(process), by_hand([build()] * 2, build()), 1e-4)


@some_optimizers
def test_fed_sgd(tff, name):
    server = BUILDERS[name]()
    state, weights = server.initialize(specs(START)), START
    for _ in range(2):
        state, weights = server.next(
            state, weights, weighted_mean([gradient(weights, *c) for c in CLIENTS])
        )
    assert_close(
        trained(tff.learning.algorithms.build_fed_sgd(variable_model(tff), server)), weights, 1e-4
    )


@some_optimizers
def test_mime_lite(tff, name):
    base = BUILDERS[name](0.01)
    state, weights = base.initialize(specs(START)), START
    for _ in range(2):
        update = mean_update(weights, base, frozen_state=state)
        full_gradient = weighted_mean([gradient(weights, *client) for client in CLIENTS])
        state, _ = base.next(state, weights, full_gradient)
        weights = tuple(w - u for w, u in zip(weights, update, strict=True))
    process = tff.learning.algorithms.build_weighted_mime_lite(variable_model(tff), base)
    assert_close(trained(process), weights, 1e-4)


def test_functions_keras_schedules_and_boolean_masks_in_fed_avg(tff):
    def build():
        return fo.build_adamw(
            tf.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5),
            beta_1=lambda step: 0.5 if step < 1 else 0.9,
            weight_decay=lambda: 0.3,
            weight_decay_mask=[True, False],
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(variable_model(tff), build(), build())
    assert_close(trained(process), by_hand([build()] * 2, build()), 1e-4)


def test_compiled_step_runs_on_tffs_worker(tff):
    optimizer, weights = (
        fo.build_adamw(0.1),
        collections.OrderedDict(w=np.ones((500, 400), np.float32)),
    )

    @tff.tensorflow.computation(specs(weights))
    def step(weights):
        return descend(optimizer, weights, [weights])[1]

    assert_close(step(weights)["w"], np.full((500, 400), 1 - 0.1 * 0.01 - 0.1))
