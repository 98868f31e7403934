"""Metrics, class weights, the trivial predictor, clients' figures, and the best weights."""

import json

import numpy as np
import pytest
from scipy import special
from sklearn import dummy, metrics
from sklearn.utils import class_weight

import federated_opt as fo
from federated_opt.experiment import metric_names, verdicts
from tests.helpers import assert_close, assert_identical, read_csv, read_weights
from tests.tasks.harness import Harness
from tests.tasks.keras_models import CASES, TOKEN_TAGS, keras, layers, sparse, stack

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 3)).astype("f")
NOISY = X + rng.normal(size=X.shape)
SITE = rng.choice(["north", "=south", "west"], len(X), p=[0.6, 0.3, 0.1])
FOR_CLASSES = ["balanced_accuracy", "auc", "pr_auc", "f1", "precision", "recall"]
LINEAR = {"rounds": 3, "threads": 2, "model.name": "linear", "client.learning_rate": 0.3}


def by_site(y, overrides=None, model=None):
    """Returns a linear model on two threads, with the sites as its clients."""
    return Harness({"x": X, "y": y, "client": SITE}, model, {**LINEAR, **(overrides or {})}, 2)


def rows_of(harness):
    """Returns the training rows and the test rows."""
    return harness.data.client_rows, harness.data.held_out["test"]


def weights_for(outputs):
    """Returns a kernel and a bias that predict well, and not too well."""
    own = np.random.default_rng(1)
    kernel = np.eye(3)[:, [1, 0] if outputs == 2 else [0, 1, 2]] + own.normal(0, 0.3, (3, outputs))
    return [kernel.astype("f"), own.normal(0, 0.3, outputs).astype("f")]


def for_classes(y, probabilities):
    predicted, is_binary = probabilities.argmax(1), probabilities.shape[1] == 2
    scores = probabilities[:, 1] if is_binary else probabilities
    average = {"average": "binary" if is_binary else "macro", "zero_division": 0}
    return {
        "loss": metrics.log_loss(y, probabilities),
        "accuracy": metrics.accuracy_score(y, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
        "auc": metrics.roc_auc_score(y, scores, multi_class="ovr"),
        "pr_auc": metrics.average_precision_score(y if is_binary else np.eye(3)[y], scores),
        "f1": metrics.f1_score(y, predicted, **average),
        "precision": metrics.precision_score(y, predicted, **average),
        "recall": metrics.recall_score(y, predicted, **average),
    }


def assert_figures(found, expected):
    assert {name: found[f"test_{name}"] for name in expected} == pytest.approx(expected, 1e-5, 1e-7)


def outputs_of(weights, rows):
    return X[rows].astype(float) @ weights[0] + weights[1]


def probabilities_of(weights, rows):
    return special.softmax(outputs_of(weights, rows), 1)


def brier(y_true, y_pred):
    return (y_pred[:, 1] - y_true) ** 2


def log_loss(y_true, y_pred):
    return metrics.log_loss(y_true, y_pred)  # It refuses a single class.


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run on three classes, with its weights in Keras's format too."""
    data = {"x": X, "y": NOISY.argmax(1), "client": SITE}
    overrides, out = {**LINEAR, "model.metrics": FOR_CLASSES}, tmp_path_factory.mktemp("run")
    result = fo.simulation.run(overrides=overrides, data=data, out=out)
    model = stack((3,), layers.Flatten(), layers.Dense(3))
    model.set_weights(result.weights)
    model.save_weights(str(out / "model.weights.h5"))
    return result, fo.simulation.split(overrides=overrides, data=data)


def test_run_and_its_folder_have_scikit_learns_figures_for_three_classes(finished):
    (result, clients), y = finished, NOISY.argmax(1)
    train, test = (
        np.concatenate([client.rows[name] for client in clients.values()])
        for name in ("train", "test")
    )
    assert_figures(result.metrics, for_classes(y[test], probabilities_of(result.weights, test)))
    prior = dummy.DummyClassifier().fit(X[train], y[train]).predict_proba(X[test])
    stored = json.loads((result.folder / "result.json").read_text())
    assert_figures(stored["baseline"], for_classes(y[test], prior))

    table = read_csv(result.folder / "clients.csv")
    assert [row["client"] for row in table] == ["'=south", "north", "west"]
    for row, (name, client) in zip(table, clients.items(), strict=True):
        own = client.rows["test"]
        found = {column: float(cell) for column, cell in row.items() if column != "client"}
        assert set(SITE[own]) == {name}
        assert (found["train_examples"], found["test_examples"]) == (len(client.train[1]), len(own))
        assert_figures(found, for_classes(y[own], probabilities_of(result.weights, own)))
    accuracies = [float(row["test_accuracy"]) for row in table]
    worst = list(clients)[np.argmin(accuracies)]
    sentence = verdicts.about_clients(result.clients, "test_accuracy")
    assert f"{np.mean(accuracies):.4f}. Worst client: {worst}," in sentence


def test_figures_of_two_classes_equal_scikit_learns():
    y, weights = (NOISY[:, 0] > 1).astype(int), weights_for(2)
    harness = by_site(y, {"model.metrics": [*FOR_CLASSES, f"{__name__}:brier"]})
    train, test = rows_of(harness)
    found, probabilities = harness.figures(weights), probabilities_of(weights, test)
    assert_figures(found, for_classes(y[test], probabilities))
    assert_figures(found, {"brier": metrics.brier_score_loss(y[test], probabilities[:, 1])})
    prior = dummy.DummyClassifier().fit(X[train], y[train]).predict_proba(X[test])
    trivial = harness.evaluator.trivial_figures
    assert_figures(trivial, for_classes(y[test], prior))
    for name, row in harness.by_client(weights).items():
        own = test[SITE[test] == name]
        assert_figures(row, for_classes(y[own], probabilities_of(weights, own)))

    never_positive = harness.figures([weights[0], np.float32([20, 0])])
    unbeaten = verdicts.against_trivial(never_positive, trivial)
    assert "test_accuracy, " in unbeaten and unbeaten.endswith("test_recall.")


def test_figures_of_several_labels_equal_scikit_learns():
    y, weights = (NOISY > [0, 0.5, 1]).astype(int), weights_for(3)
    harness = by_site(y, {"model.metrics": ["auc", "pr_auc", "f1"]})
    _, test = rows_of(harness)
    scores = outputs_of(weights, test)
    expected = {
        "accuracy": 1 - metrics.hamming_loss(y[test], scores > 0),
        "auc": metrics.roc_auc_score(y[test], scores),
        "pr_auc": metrics.average_precision_score(y[test], scores),
        "f1": metrics.f1_score(y[test], scores > 0, average="macro"),
    }
    assert_figures(harness.figures(weights), expected)


def test_figures_of_values_equal_scikit_learns():
    y, weights = NOISY[:, :2] * [1, 3] + 2, weights_for(2)
    harness = by_site(y, {"model.metrics": ["r2"]})
    train, test = rows_of(harness)
    for found, values in (
        (harness.figures(weights), outputs_of(weights, test)),
        (harness.evaluator.trivial_figures, np.tile(y[train].mean(0), (len(test), 1))),
    ):
        expected = {
            "rmse": metrics.mean_squared_error(y[test], values) ** 0.5,
            "mae": metrics.mean_absolute_error(y[test], values),
            "r2": metrics.r2_score(y[test], values),
        }
        assert_figures(found, expected)


def test_a_clients_undefined_figures_are_empty(tmp_path):
    def model():
        compiled = [getattr(keras.metrics, name)(name=f"k_{name.lower()}") for name in kinds]
        last = layers.Dense(1, "sigmoid", kernel_initializer="zeros")
        return stack((3,), last, loss="binary_crossentropy", metrics=compiled)

    kinds, is_west = ("Recall", "Precision", "AUC"), SITE == "west"
    x = np.where(is_west[:, None], -3 - abs(X), X)
    data = {"x": x, "y": (x[:, 0] > 0).astype(int), "client": SITE}
    names = ["recall", "precision", "f1", "auc", f"{__name__}:log_loss"]
    tables = {"rounds": 3, "model": {"metrics": names}}
    result = fo.simulation.run(tables, data=data, model=model, out=tmp_path)
    *others, west = read_csv(tmp_path / "clients.csv")
    empty = {name.removeprefix("test_") for name, cell in west.items() if cell == ""}
    assert empty == {*names[:4], "log_loss", "k_recall", "k_precision", "k_auc"}
    assert all(all(row.values()) for row in others)
    assert "over 2 clients" in verdicts.about_clients(result.clients, "test_recall")
    # The trivial predictor gives no positive at all.
    assert_figures(result.baseline, {"precision": 0, "f1": 0, "k_precision": 0})
    directions = json.loads((tmp_path / "model.json").read_text())["directions"]
    assert (directions["k_auc"], directions["log_loss"]) == (True, None)


def test_a_clients_macro_average_leaves_out_its_absent_classes():
    y = np.where(SITE == "west", NOISY[:, :2].argmax(1), NOISY.argmax(1))
    harness, weights = by_site(y, {"model.metrics": ["recall"]}), weights_for(3)
    _, test = rows_of(harness)
    own = test[SITE[test] == "west"]
    predicted = outputs_of(weights, own).argmax(1)
    assert 2 in predicted
    expected = metrics.recall_score(y[own], predicted, labels=[0, 1], average="macro")
    assert_figures(harness.by_client(weights)["west"], {"recall": expected})


def test_a_clients_loss_is_weighted_and_constant_or_uncounted_targets_give_no_figure():
    y, sample_weight = np.where(SITE == "west", 0.1, NOISY[:, 0]), (SITE != "north") * abs(X[:, 1])
    data = {"x": X, "y": y, "sample_weight": sample_weight, "client": SITE}
    harness = Harness(data, None, {**LINEAR, "model.metrics": ["r2"]})
    weights = [np.ones((3, 1), "f"), np.zeros(1, "f")]
    clients = harness.by_client(weights)
    assert [name for name, row in clients.items() if np.isnan(row["test_r2"])] == ["west"]
    assert [name for name, row in clients.items() if np.isnan(row["test_loss"])] == ["north"]
    _, test = rows_of(harness)
    own = test[SITE[test] == "west"]
    expected = np.mean(sample_weight[own] * (X[own].sum(1) - y[own]) ** 2)
    assert_figures(clients["west"], {"loss": expected})


@pytest.mark.parametrize("kind", ["kernel", "activity"])
def test_a_clients_loss_has_the_penalty_of_its_own_rows(kind):
    def model():
        return stack((3,), layers.Dense(3, **{f"{kind}_regularizer": keras.regularizers.L2(0.5)}))

    y, weights = NOISY.argmax(1), weights_for(3)
    harness = by_site(y, model=model)
    assert harness.task.plan.has_loss_by_row == (kind == "kernel")
    _, test = rows_of(harness)
    own = test[SITE[test] == "west"]
    reference = model()
    reference.set_weights(weights)
    reference(X[own])
    expected = metrics.log_loss(y[own], probabilities_of(weights, own)) + sum(reference.losses)
    assert_figures(harness.by_client(weights)["west"], {"loss": float(expected)})


def test_direction_of_a_compiled_metric_is_that_of_its_class_or_function():
    def mean_squared_error(y_true, y_pred):
        return -((y_true - y_pred) ** 2)

    def gain(y_true, y_pred):
        return y_true * y_pred

    def model():
        inputs = keras.Input((3,))
        heads = [layers.Dense(1, "sigmoid", name=name)(inputs) for name in "ab"]
        renamed = [keras.metrics.AUC(name="error"), keras.metrics.MeanAbsoluteError("acc")]
        others = ["accuracy", "mae", keras.losses.huber, mean_squared_error, gain]
        built = keras.Model(inputs, heads)
        built.compile("sgd", ["binary_crossentropy"] * 2, metrics=[renamed, others])
        return built

    gain.higher_is_better = True
    task = by_site([(NOISY[:, :1] > 1).astype("f")] * 2, model=model).task
    assert task.compiled_metrics.directions == {
        **dict.fromkeys(["a_error", "b_accuracy", "b_gain"], True),
        **dict.fromkeys(["a_loss", "b_loss", "a_acc", "b_mae", "b_huber"], False),
        "b_mean_squared_error": None,
    }


@pytest.mark.parametrize("model", ["", "fine_tuned_", "global_"])
@pytest.mark.parametrize("rows", ["test_", "validation_"])
def test_direction_of_a_column_is_that_of_its_metric(model, rows):
    stated = {"gain": True, "accuracy": None}
    expected = {"auc": True, "loss": False, "gain": True, "accuracy": None, "my_auc": None}
    found = {name: metric_names.higher_is_better(model + rows + name, stated) for name in expected}
    assert found == expected


def test_best_weights_need_the_direction_of_the_first_metric(monkeypatch):
    asked, data = [f"{__name__}:log_loss", "auc"], (X, NOISY.argmax(1))
    best = {"keep_weights": "best", "eval_every": 1, "data.validation_fraction": 0.2}
    best = {**LINEAR, **best, "model.metrics": asked, "threads": 1, "client.learning_rate": 0.01}
    with pytest.raises(fo.InputError, match=r"`log_loss\.higher_is_better = True`"):
        fo.simulation.run(overrides=best, data=data)
    monkeypatch.setattr(log_loss, "higher_is_better", False, raising=False)
    assert metric_names.for_best_weights(asked, None).higher_is_better is False
    monkeypatch.setattr(log_loss, "higher_is_better", True)
    result = fo.simulation.run(overrides=best, data=data)
    row = max(result.history, key=lambda row: row["validation_log_loss"])
    assert result.weights_round == row["round"] == 1


@pytest.mark.parametrize("is_balanced", [True, False])
def test_class_weights_are_scikit_learns(is_balanced):
    y = (NOISY[:, 0] > 2.6).astype(int)
    chosen = "balanced" if is_balanced else {False: 0.5, True: 7}
    harness = by_site(y, {"model.class_weight": chosen})
    expected = class_weight.compute_sample_weight(chosen, y[harness.data.client_rows])
    assert_close(harness.training_rows().sample_weight, expected)


def test_run_with_balanced_classes_finds_a_rare_one():
    balanced = {"model.class_weight": "balanced", "model.metrics": ["recall"], "threads": 1}
    data = {"x": X, "y": (NOISY[:, 0] > 2.6).astype(int), "client": SITE}
    overrides = {**LINEAR, **balanced, "client.learning_rate": 0.05}
    assert fo.simulation.run(overrides=overrides, data=data).metrics["test_recall"] > 0.7


def test_compiled_metrics_keep_their_names_and_score_clients_and_the_trivial_predictor():
    def model():
        inputs = keras.Input((3,))
        heads = [layers.Dense(3)(inputs), layers.Dense(1, "sigmoid", name="flag")(inputs)]
        built = keras.Model(inputs, heads)
        losses = [sparse()["loss"], "binary_crossentropy"]
        built.compile("sgd", losses, metrics=[["accuracy"], [keras.metrics.AUC()]])
        built.run_eagerly = True
        return built

    y, reference = [NOISY.argmax(1), (NOISY[:, :1] > 1).astype("f")], model()
    harness = by_site(y, model=model)
    train, test = rows_of(harness)
    for name, row in harness.by_client(reference.get_weights()).items():
        own = test[SITE[test] == name]
        loss, *others = reference.evaluate(X[own], [one[own] for one in y], len(own), verbose=0)
        assert row["test_loss"] == pytest.approx(loss, 1e-5)
        for column in ("test_output_1_accuracy", "test_flag_auc"):
            assert any(row[column] == pytest.approx(other, 1e-5) for other in others)
    share = np.mean(y[0][test] == np.bincount(y[0][train]).argmax())
    expected = {"output_1_accuracy": share, "flag_auc": 0.5}
    assert_figures(harness.evaluator.trivial_figures, expected)


@pytest.mark.parametrize("name", ["masked_tags", "variable_lengths", "ignored_class"])
def test_trivial_predictor_learns_nothing_from_padding(name):
    harness = Harness(CASES[name].data, CASES[name].model)
    train, test = (TOKEN_TAGS[rows] for rows in rows_of(harness))
    shares, labels = np.bincount(train[train > 0]) / np.count_nonzero(train), test[test > 0]
    expected = {
        "loss": -np.log(shares[labels]).mean(),
        "accuracy": np.mean(labels == shares.argmax()),
    }
    assert_figures(harness.evaluator.trivial_figures, expected)


def test_best_weights_are_chosen_on_validation_rows_and_survive_a_resume(tmp_path):
    wide = np.random.default_rng(1).normal(size=(120, 60)).astype("f")
    data = wide, wide[:, 0] + wide[:, 1:3].prod(1) > 0
    settings = {**LINEAR, "data.validation_fraction": 0.3, "eval_every": 1, "threads": 1}

    def train(**overrides):
        out = tmp_path if "keep_weights" in overrides else None
        return fo.simulation.run(overrides={**settings, **overrides}, data=data, out=out)

    train(rounds=30, keep_weights="best")
    best = train(rounds=40, keep_weights="best")
    row = min(best.history, key=lambda row: row["validation_loss"])
    assert 1 < best.weights_round == row["round"] < 30
    stopped = train(rounds=row["round"])
    assert_identical(read_weights(tmp_path), stopped.weights)
    assert (best.metrics, best.clients) == (stopped.metrics, stopped.clients)


@pytest.mark.parametrize("source", ["", "weights.npz", "model.weights.h5"])
def test_training_starts_from_earlier_weights(finished, source):
    earlier = {"model.weights": finished[0].folder / source, "seed": 5}
    assert_identical(
        by_site(NOISY.argmax(1), earlier).tasks.initial_weights(5), finished[0].weights
    )
    with pytest.raises(fo.InputError, match="cannot be loaded into the model"):
        by_site(NOISY[:, 0], earlier).tasks.initial_weights(5)
