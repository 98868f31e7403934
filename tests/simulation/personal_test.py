"""Personal models, the baselines and fine-tuning, against NumPy and Keras."""

import json

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests import numpy_rounds, problems
from tests.helpers import assert_close, assert_identical, read_csv
from tests.problems import both_engines, cohorts_of, layers, regression_clients, run, shared_run

CLIENTS = regression_clients([6, 11, 14, 21])
HELD_OUT = {"data.test_fraction": 0.3, "rounds": 3}


class HeadFirst(tf.keras.Model):
    """It predicts `(x @ base) * head`, and creates its last layer first."""

    def __init__(self):
        super().__init__()
        self.head, self.base = (
            layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(2)
        )

    def call(self, x):
        return self.head(self.base(x))


def normalizing_model():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    return tf.keras.Sequential(
        [tf.keras.Input((3,)), layers.BatchNormalization(momentum=0.5), dense]
    )


def split(overrides):
    tables = {"data": {"task": "regression"}}
    parts = fo.simulation.split(tables, overrides=overrides, data=CLIENTS).values()
    return [
        [(x, y.reshape(-1)) for x, y in sets]
        for sets in zip(*((p.train, p.test) for p in parts), strict=True)
    ]


def squared_errors(weights, tests):
    return [(x @ weight - y) ** 2 for weight, (x, y) in zip(weights, tests, strict=True)]


def assert_scores(result, errors, prefix=""):
    assert_close(result.metrics[f"{prefix}test_loss"], np.concatenate(errors).mean(), 1e-5)
    by_client = [row[f"{prefix}test_loss"] for row in result.clients]
    assert_close(by_client, [own.mean() for own in errors], 1e-5)


@both_engines
def test_fedper_equals_numpy_and_scores_each_client_with_its_head(engine):
    overrides = {**HELD_OUT, "rounds": 4, "clients_per_round": 3, "algorithm.name": "fedper"}
    result, (train, tests) = (
        shared_run(CLIENTS, overrides, HeadFirst, engine=engine),
        split(overrides),
    )
    base, heads = np.ones(3), np.ones(4)
    for cohort in cohorts_of(CLIENTS, overrides):
        trained = []
        for i in cohort:
            local = base
            for x, y in numpy_rounds.batches(train[i]):
                error = 2 * (x @ local * heads[i] - y) / len(y)
                steps = heads[i] * error @ x, error @ (x @ local)
                local, heads[i] = local - 0.05 * steps[0], heads[i] - 0.05 * steps[1]
            trained.append(local)
        base = np.average(trained, 0, [len(train[i][1]) for i in cohort])
    for client, head in enumerate(heads):
        own_head, own_base = result.weights_of(client)
        assert_close((own_head[0, 0], own_base[:, 0]), (head, base), 1e-5)
    assert_scores(result, squared_errors(heads[:, None] * base, tests))
    assert result.history[0]["bytes_up"] == result.history[0]["bytes_down"] == 3 * 12


def test_fedper_spans_from_fedavg_to_training_alone():
    def with_layers(count):
        return shared_run(CLIENTS, {**HELD_OUT, "algorithm": {"name": "fedper", "layers": count}})

    assert with_layers(0).metrics == shared_run(CLIENTS, HELD_OUT).metrics
    assert (
        with_layers(1).metrics
        == shared_run(CLIENTS, {**HELD_OUT, "algorithm.name": "alone"}).metrics
    )


def test_fedbn_equals_keras_with_a_normalization_for_each_client():
    overrides = {"rounds": 3, "clients_per_round": 3, "client.batch_size": 8}
    result = shared_run(CLIENTS, overrides, normalizing_model, algorithm=fo.algorithms.FedBN())
    model = normalizing_model()
    model.compile(tf.keras.optimizers.SGD(0.05), "mse")
    *first, kernel = model.get_weights()
    own = [first] * 4
    for cohort in cohorts_of(CLIENTS, overrides):
        kernels = []
        for i in cohort:
            model.set_weights([*own[i], kernel])
            x, y = CLIENTS[i]
            for start in range(0, len(y), 8):
                model.train_on_batch(x[start : start + 8], y[start : start + 8])
            own[i] = model.get_weights()[:-1]
            kernels.append(model.get_weights()[-1])
        kernel = np.mean(kernels, 0)
    for client in range(4):
        assert_close(result.weights_of(client), [*own[client], kernel], 1e-5)


def with_momentum(client, epochs):
    weight, buffer = np.ones(3), 0
    for batch in numpy_rounds.batches(client) * epochs:
        buffer = 0.5 * buffer + problems.gradient(weight, *batch)
        weight = weight - 0.05 * buffer
    return weight


@pytest.mark.parametrize(
    ("name", "engine"), [("pooled", "local"), pytest.param("alone", "tff", marks=pytest.mark.tff)]
)
def test_baseline_is_unbroken_training_on_the_same_split(name, engine, caplog):
    unused = {"server.optimizer": "adam", "clients_per_round": 2, "cohort.drop_rate": 0.5}
    overrides = {**HELD_OUT, **unused, "algorithm.name": name, "client.momentum": 0.5}
    result, (train, tests) = shared_run(CLIENTS, overrides, engine=engine), split(HELD_OUT)
    if name == "pooled":
        train = [tuple(map(np.concatenate, zip(*train, strict=True)))] * 4
    assert_scores(result, squared_errors([with_momentum(own, 3) for own in train], tests))
    assert {row["bytes_up"] + row["bytes_down"] for row in result.history} == {0}
    assert "[server] is not used" in caplog.text and "[cohort] is not used" in caplog.text
    assert ("`clients_per_round` is not used" in caplog.text) == (name == "alone")


def assert_fine_tuned_at(rate, result):
    (train, tests), tuned = split(HELD_OUT), []
    for client in train:
        weight = result.weights[0][:, 0]
        for batch in (numpy_rounds.batches(client) * 7)[:7]:
            weight = weight - rate * problems.gradient(weight, *batch)
        tuned.append(weight)
    assert_scores(result, squared_errors(tuned, tests), "fine_tuned_")


def test_fine_tuning_equals_numpy_and_can_be_added_to_a_finished_run(tmp_path):
    before = run(CLIENTS, HELD_OUT, out=tmp_path)
    tuning = {"fine_tune": {"steps": 7, "learning_rate": 0.02}}
    result = run(CLIENTS, {**HELD_OUT, **tuning}, out=tmp_path)
    assert_fine_tuned_at(0.02, result)
    assert_identical(result.weights, before.weights)
    assert before.metrics.items() <= result.metrics.items()
    assert "fine_tuned_test_rmse" in read_csv(tmp_path / "clients.csv")[0]
    unchanged = run(CLIENTS, {**HELD_OUT, "fine_tune.steps": 0}, out=tmp_path).metrics
    assert unchanged["fine_tuned_test_loss"] == unchanged["test_loss"]
    wild = {"fine_tune": {"steps": 50, "learning_rate": 50}}
    assert "after [fine_tune]" in run(CLIENTS, {**HELD_OUT, **wild}, out=tmp_path).reason


def test_compiled_metrics_cover_all_clients_models():
    def compiled():
        model = problems.linear_model()
        model.compile("sgd", "mse", metrics=[tf.keras.metrics.MeanAbsoluteError("gap")])
        return model

    result = shared_run(CLIENTS, {**HELD_OUT, "algorithm.name": "alone"}, compiled)
    errors = squared_errors([result.weights_of(i)[0][:, 0] for i in range(4)], split(HELD_OUT)[1])
    assert_close(result.metrics["test_gap"], np.sqrt(np.concatenate(errors)).mean(), 1e-5)
    assert_close(
        [row["test_gap"] for row in result.clients], [np.sqrt(e).mean() for e in errors], 1e-5
    )


def test_best_personal_models_resume_and_predict_their_own_figures(tmp_path):
    overrides = {
        **HELD_OUT,
        **{"algorithm.name": "fedper", "keep_weights": "best", "data.validation_fraction": 0.3},
        **{"eval_every": 1, "clients_per_round": 3, "rounds": 12, "client.learning_rate": 0.1},
    }
    whole = shared_run(CLIENTS, overrides, HeadFirst)
    assert 1 < whole.weights_round <= 11  # So the best weights come from the checkpoint.
    run(CLIENTS, {**overrides, "rounds": 11}, HeadFirst, out=tmp_path)
    resumed = run(CLIENTS, overrides, HeadFirst, out=tmp_path)
    assert resumed.clients == whole.clients and resumed.metrics == whole.metrics
    assert resumed.history[-1]["test_loss"] == whole.history[-1]["test_loss"]
    assert (
        json.loads((tmp_path / "result.json").read_text())["weights_round"] == whole.weights_round
    )

    x, y = split(HELD_OUT)[1][2]
    predicted = fo.simulation.load(tmp_path, model=HeadFirst, client="2").predict(x)["prediction"]
    assert_close(np.mean((predicted - y) ** 2), whole.clients[2]["test_loss"], 1e-5)
    for client, message in ((None, "Name one with `--client`"), ("9", "No client called '9'")):
        with pytest.raises(fo.InputError, match=message):
            fo.simulation.load(tmp_path, model=HeadFirst, client=client)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.name": "fedbn"}, "this model has none"),
        ({"algorithm": {"name": "fedper", "layers": 2}}, "trains only 1"),
        ({"algorithm.name": "fedper", "aggregator.name": "clip"}, "nothing would reach"),
        (
            {**HELD_OUT, "algorithm.name": "alone", "data.holdout": "clients"},
            "no client that trains",
        ),
        ({"fine_tune.steps": 3}, "scored on held-out rows"),
        ({"fine_tune.learning_rate": 0.1}, "needs `steps`"),
    ],
)
def test_what_cannot_be_scored_or_shared_is_refused(overrides, message):
    with pytest.raises(fo.InputError, match=message):
        shared_run(CLIENTS, overrides)


@pytest.mark.parametrize(
    "client",
    [
        {"learning_rate": {"schedule": "warmup", "value": 0.001, "warmup_steps": 50}},
        {"learning_rate": {"schedule": "cosine", "value": 0.1, "decay_steps": 2}},
        {"learning_rate": {"schedule": "one_cycle", "value": 0.1}, "schedule_by": "round"},
    ],
)
def test_fine_tuning_has_its_own_constant_rate_under_any_schedule(client):
    tuning = {**HELD_OUT, "fine_tune": {"steps": 7, "learning_rate": 0.02}}
    result = shared_run(CLIENTS, {**tuning, **{f"client.{key}": v for key, v in client.items()}})
    assert_fine_tuned_at(0.02, result)


def test_fine_tuning_takes_the_highest_rate_of_a_schedule_by_round():
    rate = {"schedule": "cosine", "value": 0.02, "warmup_steps": 2, "decay_steps": 2}
    by_round = {"rounds": 4, "client.learning_rate": rate, "client.schedule_by": "round"}
    assert_fine_tuned_at(0.02, shared_run(CLIENTS, {**HELD_OUT, **by_round, "fine_tune.steps": 7}))


@pytest.mark.parametrize(
    ("rule", "keywords"),
    [
        ("one_cycle_adamw", {"weight_decay": 0}),
        ("adabelief", {"decay": 5}),
        ("schedule_free_adamw", {"warmup_steps": 20}),
    ],
)
def test_fine_tuning_has_its_rate_under_a_rules_own_schedule(rule, keywords):
    """The first step of AdamW is as long as the rate, so the one cycle is compared after that."""

    def tuned(name, own):
        client = {f"client.{key}": value for key, value in {"optimizer": name, **own}.items()}
        tuning = {"steps": 1 if rule == "one_cycle_adamw" else 5, "learning_rate": 0.05}
        at_rest = {**HELD_OUT, "rounds": 1, "server.learning_rate": 0, "fine_tune": tuning}
        return shared_run(CLIENTS, {**at_rest, **client}).metrics["fine_tuned_test_loss"]

    assert_close(tuned(rule, keywords), tuned(rule.replace("one_cycle_adamw", "adam"), {}), 1e-5)
