"""What a round computes, on both engines."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

import federated_opt as fo
from federated_opt.engines.base import Cohort
from federated_opt.experiment import settings
from federated_opt.rounds import cohorts
from federated_opt.rounds.state import Broadcast, ClientSettings
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.trainer import Trainer
from federated_opt.tasks import models
from tests import problems
from tests.helpers import assert_close, assert_identical
from tests.problems import both_engines, layers, local_sgd, regression_clients, run

START = np.ones(3)


@both_engines
def test_unequal_clients_and_short_batches_are_weighted_exactly(engine):
    sizes = [1, 5, 8]
    clients, weight = regression_clients(sizes), START
    for _ in range(2):
        weight = np.average([local_sgd(weight, c, 0.05, 3, epochs=2) for c in clients], 0, sizes)
    result = run(
        clients,
        {"rounds": 2, "threads": 2, "client.batch_size": 3, "client.epochs": 2},
        engine=engine,
    )
    assert_close(result.weights[0][:, 0], weight)


def test_train_loss_is_the_mean_over_examples():
    clients = regression_clients([1, 5, 8])
    errors = np.concatenate([x @ START - y for x, y in clients])
    assert_close(
        run(clients, {"client.learning_rate": 0}).history[0]["train_loss"], np.mean(errors**2)
    )


@pytest.mark.tff
def test_both_engines_and_tffs_fed_avg_agree(tff):
    server = {"learning_rate": 0.01, "beta_2": 0.99, "epsilon": 1e-3}
    tables = {
        "rounds": 3,
        "clients_per_round": 4,
        "data": {"partition": "dirichlet"},
        "server": {"optimizer": "adam", "epsilon_hat": True, **server},
    }
    plan = Trainer(settings.Experiment.parse(tables), Resources())
    x, y = plan.data.encoded.x, plan.data.encoded.y
    shape = models.shape_for(settings.Model(), plan.tasks.task.shape)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            models.factory(settings.Model("mlp"), shape)(),
            tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            plan.tasks.task.specs[:2],
        ),
        tff.learning.optimizers.build_sgdm(0.05),
        tff.learning.optimizers.build_adam(**server),
    )
    first = [weight.numpy() for weight in plan.first.server.weights]
    state = process.set_model_weights(
        process.initialize(), tff.learning.models.ModelWeights(first, [])
    )
    for index in range(3):
        cohort = plan.request(plan.first._replace(rounds=index)).cohort
        orders = [job.order for job in cohort.assignments]
        datasets = [tf.data.Dataset.from_tensor_slices((x[o], y[o])).batch(20) for o in orders]
        state = process.next(state, datasets).state
    for engine in ("local", "tff"):
        assert_close(
            fo.simulation.run(tables, engine=engine).weights,
            state.global_model_weights.trainable,
            1e-5,
        )


@pytest.mark.tff
def test_engines_agree_with_dropout_and_batch_norm():
    tables = {
        "rounds": 2,
        "clients_per_round": 3,
        "client": {"optimizer": "adamw", "epsilon": 1e-3},
    }
    local, on_tff = (
        fo.simulation.run(tables, engine=e, model=problems.noisy_model) for e in ("local", "tff")
    )
    assert_close(local.weights, on_tff.weights, 1e-5)


def test_seed_decides_everything_and_threads_nothing():
    def weights(**tables):
        return fo.simulation.run({"rounds": 3, **tables}, model=problems.noisy_model).weights

    first = weights(threads=1)
    assert_identical(weights(threads=3), first)
    assert not np.allclose(weights(seed=1)[0], first[0], atol=1e-2)


@both_engines
def test_client_schedule_by_round(engine):
    client, weight = regression_clients([4])[0], START
    for rate in (0.1, 0.05, 0.025):
        weight = local_sgd(weight, client, rate, 2)
    halving = {"schedule": "exponential", "value": 0.1, "decay_rate": 0.5}
    result = run(
        [client],
        {"rounds": 3, "client.learning_rate": halving, "client.schedule_by": "round"},
        engine=engine,
    )
    assert_close(result.weights[0][:, 0], weight)


@both_engines
def test_batch_norm_is_averaged_and_frozen_weights_stay(engine):
    def model():
        frozen = layers.Dense(
            2, trainable=False, kernel_initializer=tf.keras.initializers.Constant(0.3)
        )
        return tf.keras.Sequential(
            [tf.keras.Input((3,)), layers.BatchNormalization(momentum=0.5), frozen, layers.Dense(1)]
        )

    clients = regression_clients([4, 12])
    server = {"server.optimizer": "adamw", "server.learning_rate": 0.1, "server.weight_decay": 1}
    weights = run(clients, {"client.batch_size": 100, **server}, model, engine=engine).weights
    assert_close(weights[2], 0.5 * np.concatenate([x for x, _ in clients]).mean(0))
    assert_identical(weights[4], np.full((3, 2), 0.3, "f"))


@both_engines
def test_non_finite_client_is_dropped_and_counted(engine):
    clients = regression_clients([4, 4])
    clients[0][0][1, 1] = 1e30
    result = run(clients, engine=engine)
    assert (result.status, result.history[0]["dropped_clients"]) == ("diverged", 1)
    assert_close(result.weights[0][:, 0], local_sgd(START, clients[1], 0.05, 2))


@both_engines
def test_kept_state_equals_central_training(engine):
    (x, y), central = regression_clients([6])[0], problems.linear_model()
    fo.simulation.train_client(
        central, fo.build_adamw(0.1), x, y, batch_size=2, epochs=2, shuffle=False
    )
    overrides = {"rounds": 2, "client.optimizer": "adamw", "client.learning_rate": 0.1}
    assert_close(
        run([(x, y)], {**overrides, "client.keep_state": True}, engine=engine).weights,
        central.get_weights(),
    )
    assert not np.allclose(run([(x, y)], overrides).weights, central.get_weights(), atol=1e-3)


def test_client_that_sits_out_keeps_its_state_and_proximal_restarts_each_round():
    clients = regression_clients([4, 4, 4])
    tables = {
        "rounds": 8,
        "clients_per_round": 1,
        "client": {
            "shuffle": False,
            "batch_size": 2,
            "keep_state": True,
            "momentum": 0.5,
            "proximal": {"mu": 2},
        },
    }
    weight, buffers, sampled = START, np.zeros((3, 3)), problems.cohorts_of(clients, tables)
    for [chosen] in sampled:
        start = weight
        for x, y in zip(*(np.split(array, 2) for array in clients[chosen]), strict=True):
            buffers[chosen] = (
                0.5 * buffers[chosen] + problems.gradient(weight, x, y) + 2 * (weight - start)
            )
            weight = weight - 0.05 * buffers[chosen]
    assert len(np.unique(sampled)) > 1
    assert_close(run(clients, tables).weights[0][:, 0], weight, 1e-5)


def test_servers_average_is_what_is_evaluated_and_returned():
    client = regression_clients([4])[0]
    result = run([client], {"server.average_weights.average_decay": 0.75})
    assert_close(result.weights[0][:, 0], 0.75 * START + 0.25 * local_sgd(START, client, 0.05, 2))


def test_regularizer_adds_to_the_loss_and_the_gradient():
    def model():
        layer = layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer="l2")
        return tf.keras.Sequential([tf.keras.Input((3,)), layer])

    x, y = client = regression_clients([2])[0]
    result = run([client], model=model)  # Keras's default is 0.01 * sum(w**2).
    assert_close(result.history[0]["train_loss"], np.mean((x @ START - y) ** 2) + 0.03)
    assert_close(result.weights[0][:, 0], local_sgd(START, client, 0.05, 2) - 0.05 * 0.02)


def test_train_client():
    x, y = client = regression_clients([5])[0]
    result = fo.simulation.train_client(
        problems.linear_model(), fo.build_sgdm(0.1), x, y, batch_size=2, shuffle=False
    )
    assert (result.num_examples, int(result.state["step"])) == (5, 3)
    assert_close(result.update[0][:, 0], START - local_sgd(START, client, 0.1, 2))


@pytest.mark.parametrize(("units", "activation"), [(2, "softmax"), (1, "sigmoid")])
def test_probabilities_train_like_logits_and_metrics_match_keras(units, activation):
    x = regression_clients([700])[0][0]
    data = (x[:40], x[:40, 0] > 0), (x[40:], x[40:, 0] > 0)

    def model(last):
        return lambda: tf.keras.Sequential([tf.keras.Input((3,)), layers.Dense(units, last)])

    squashed, logits = (
        fo.simulation.run({"rounds": 2}, data=data, model=model(a)) for a in (activation, None)
    )
    assert_close(squashed.weights, logits.weights, 1e-5)
    keras = model(activation)()
    keras.set_weights(squashed.weights)
    keras.compile(
        loss="binary_crossentropy" if units == 1 else "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    assert_close(
        list(squashed.metrics.values()), keras.evaluate(x[40:], 1.0 * data[1][1], verbose=0), 1e-5
    )


@pytest.mark.parametrize("role", ["client", "server"])
@pytest.mark.parametrize("name", ["rmsprop", "adamw", "adamp", "adabelief", "one_cycle_adamw"])
def test_core_five_learn(name, role):
    rate = 0.1 if name == "adabelief" else 0.03 if role == "server" else 0.02
    tables = {
        "rounds": 30,
        "model": {"name": "linear"},
        role: {"optimizer": name, "learning_rate": rate},
    }
    assert fo.simulation.run(tables).metrics["test_accuracy"] > 0.8


@pytest.mark.parametrize("name", ["lenet", "cnn"])
def test_convolutional_models_learn(name):
    tables = {
        "rounds": 6,
        "model": {"name": name},
        "client": {"optimizer": "adam", "learning_rate": 0.01},
    }
    assert fo.simulation.run(tables).metrics["test_accuracy"] > 0.6


@hypothesis.given(
    strategies.lists(strategies.integers(1, 500), min_size=1, max_size=40),
    strategies.integers(1, 6),
)
def test_threads_differ_by_no_more_than_one_client(sizes, lanes):
    jobs = [cohorts.Assignment(0, None, (size, 0, size), 0) for size in sizes]
    broadcast = Broadcast((), (), None, ClientSettings({}, batch_size=0))
    shares = Cohort(None, broadcast, jobs, ()).divide(lanes)
    assert sorted(i for share in shares for i in share) == list(range(len(sizes)))
    assert np.ptp([sum(sizes[i] for i in share) for share in shares]) <= max(sizes)
