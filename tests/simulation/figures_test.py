"""Metrics, class weights, the trivial predictor, clients' figures, and the best weights."""

import json

import numpy as np
import pytest
from scipy import special
from sklearn import dummy, metrics
from sklearn.utils import class_weight

import federated_opt as fo
from federated_opt.experiment import verdicts
from tests.helpers import assert_close, assert_identical, read_csv, read_weights
from tests.tasks.keras_models import CASES, TOKEN_TAGS, keras, layers, sparse, stack

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 3)).astype("f")
NOISY = X + rng.normal(size=X.shape)
SITE = rng.choice(["north", "=south", "west"], len(X), p=[0.6, 0.3, 0.1])
FOR_CLASSES = ["balanced_accuracy", "auc", "pr_auc", "f1", "precision", "recall"]
LINEAR = {"rounds": 3, "threads": 2, "model.name": "linear", "client.learning_rate": 0.3}


def run(y, overrides=None, **arguments):
    """Returns the result, and each client's rows."""
    data, overrides = {"x": X, "y": y, "client": SITE}, {**LINEAR, **(overrides or {})}
    clients = fo.simulation.split(overrides=overrides, data=data)
    return fo.simulation.run(overrides=overrides, data=data, **arguments), clients


def rows_in(clients, name):
    return np.concatenate([client.rows[name] for client in clients.values()])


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


def outputs_of(result, rows):
    return X[rows].astype(float) @ result.weights[0] + result.weights[1]


def brier(y_true, y_pred):
    return (y_pred[:, 1] - y_true) ** 2


@pytest.mark.parametrize("y", [(NOISY[:, 0] > 1).astype(int), NOISY.argmax(1)], ids=["2", "3"])
def test_figures_of_classes_equal_scikit_learns(y, tmp_path):
    result, clients = run(y, {"model.metrics": FOR_CLASSES}, out=tmp_path)
    train, test = rows_in(clients, "train"), rows_in(clients, "test")
    assert_figures(
        result.metrics, for_classes(y[test], special.softmax(outputs_of(result, test), 1))
    )
    prior = dummy.DummyClassifier().fit(X[train], y[train]).predict_proba(X[test])
    assert_figures(
        json.loads((tmp_path / "result.json").read_text())["baseline"], for_classes(y[test], prior)
    )

    table = read_csv(tmp_path / "clients.csv")
    assert [row["client"] for row in table] == ["'=south", "north", "west"]
    for row, (name, client) in zip(table, clients.items(), strict=True):
        own = client.rows["test"]
        assert set(SITE[own]) == {name}
        assert (int(row["train_examples"]), int(row["test_examples"])) == (
            len(client.train[1]),
            len(own),
        )
        found = {column: float(cell) for column, cell in row.items() if column != "client"}
        assert_figures(found, for_classes(y[own], special.softmax(outputs_of(result, own), 1)))
    accuracies = [float(row["test_accuracy"]) for row in table]
    sentence = verdicts.about_clients(result.clients, "test_accuracy")
    assert (
        f"{np.mean(accuracies):.4f}. Worst client: {list(clients)[np.argmin(accuracies)]},"
        in sentence
    )


def test_figures_of_several_labels_and_of_values_equal_scikit_learns():
    y = (NOISY > [0, 0.5, 1]).astype(int)
    result, clients = run(y, {"model.metrics": ["auc", "pr_auc", "f1"]})
    test = rows_in(clients, "test")
    scores = outputs_of(result, test)
    expected = {
        "accuracy": 1 - metrics.hamming_loss(y[test], scores > 0),
        "auc": metrics.roc_auc_score(y[test], scores),
        "pr_auc": metrics.average_precision_score(y[test], scores),
        "f1": metrics.f1_score(y[test], scores > 0, average="macro"),
    }
    assert_figures(result.metrics, expected)

    y = NOISY[:, :2] * [1, 3] + 2
    result, clients = run(y, {"model.metrics": ["r2"], "client.learning_rate": 0.05})
    mean = np.tile(y[rows_in(clients, "train")].mean(0), (len(test), 1))
    for found, values in ((result.metrics, outputs_of(result, test)), (result.baseline, mean)):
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
    assert [result.baseline[f"test_{name}"] for name in ("precision", "f1", "k_precision")] == [
        0
    ] * 3


def log_loss(y_true, y_pred):
    return metrics.log_loss(y_true, y_pred)  # It refuses a single class.


def test_a_clients_macro_average_leaves_out_its_absent_classes():
    y = np.where(SITE == "west", NOISY[:, :2].argmax(1), NOISY.argmax(1))
    result, clients = run(y, {"model.metrics": ["recall"]})
    own = clients["west"].rows["test"]
    predicted = outputs_of(result, own).argmax(1)
    assert 2 in predicted
    expected = metrics.recall_score(y[own], predicted, labels=[0, 1], average="macro")
    assert_figures(result.clients[-1], {"recall": expected})


def test_constant_or_uncounted_targets_give_a_client_no_figure():
    y, weights = np.where(SITE == "west", 0.1, NOISY[:, 0]), (SITE != "north").astype("f")
    data = {name: tuple(a[name == SITE] for a in (X, y, weights)) for name in sorted(set(SITE))}
    clients = fo.simulation.run(overrides={**LINEAR, "model.metrics": ["r2"]}, data=data).clients
    assert np.isnan([row["test_r2"] for row in clients]).tolist() == [False, False, True]
    assert np.isnan([row["test_loss"] for row in clients]).tolist() == [False, True, False]


def test_direction_of_a_compiled_metric_is_that_of_its_class_or_function(tmp_path):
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
    run([(NOISY[:, :1] > 1).astype("f")] * 2, {"model.name": "<python>"}, model=model, out=tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["directions"] == {
        **dict.fromkeys(["a_error", "b_accuracy", "b_gain"], True),
        **dict.fromkeys(["a_loss", "b_loss", "a_acc", "b_mae", "b_huber"], False),
        "b_mean_squared_error": None,
    }


def test_best_weights_need_the_direction_of_the_first_metric(monkeypatch):
    best = {"keep_weights": "best", "eval_every": 1, "data.validation_fraction": 0.2}
    y, best["model.metrics"] = NOISY.argmax(1), [f"{__name__}:log_loss", "auc"]
    with pytest.raises(fo.InputError, match=r"`log_loss\.higher_is_better = True`"):
        run(y, best)
    for is_rising, choose in ((True, max), (False, min)):
        monkeypatch.setattr(log_loss, "higher_is_better", is_rising, raising=False)
        result, _ = run(y, best)
        row = choose(result.history, key=lambda row: row["validation_log_loss"])
        assert result.weights_round == row["round"]


def test_balanced_class_weights_are_scikit_learns_and_find_a_rare_class():
    y = (NOISY[:, 0] > 2.6).astype(int)
    slow = {"client.learning_rate": 0.05, "model.metrics": ["recall", f"{__name__}:brier"]}
    plain, clients = run(y, slow)
    assert plain.metrics["test_recall"] == 0
    assert "test_accuracy, test_recall." in verdicts.against_trivial(plain.metrics, plain.baseline)
    test = rows_in(clients, "test")
    positive = special.softmax(outputs_of(plain, test), 1)[:, 1]
    assert_figures(plain.metrics, {"brier": metrics.brier_score_loss(y[test], positive)})

    balanced, _ = run(y, {**slow, "model.class_weight": "balanced"})
    weights = class_weight.compute_class_weight(
        "balanced", classes=np.arange(2), y=y[rows_in(clients, "train")]
    )
    by_table, _ = run(y, {**slow, "model.class_weight": {False: weights[0], True: weights[1]}})
    assert_close(balanced.weights, by_table.weights)
    assert balanced.metrics["test_recall"] > 0.7


def test_compiled_metrics_keep_their_names_and_are_taken_for_each_client_and_the_baseline():
    def model():
        inputs = keras.Input((3,))
        heads = [layers.Dense(3)(inputs), layers.Dense(1, "sigmoid", name="flag")(inputs)]
        built = keras.Model(inputs, heads)
        built.compile(
            "sgd",
            [sparse()["loss"], "binary_crossentropy"],
            metrics=[["accuracy"], [keras.metrics.AUC()]],
        )
        return built

    y, reference = [NOISY.argmax(1), (NOISY[:, :1] > 1).astype("f")], model()
    result, clients = run(y, {"model.name": "<python>"}, model=model)
    reference.set_weights(result.weights)
    for row, client in zip(result.clients, clients.values(), strict=True):
        loss, *others = reference.evaluate(*client.test, batch_size=1000, verbose=0)
        assert row["test_loss"] == pytest.approx(loss, 1e-5)
        for name in ("test_output_1_accuracy", "test_flag_auc"):
            assert any(row[name] == pytest.approx(other, 1e-5) for other in others)
    commonest = np.bincount(y[0][rows_in(clients, "train")]).argmax()
    share = np.mean(y[0][rows_in(clients, "test")] == commonest)
    assert_figures(result.baseline, {"output_1_accuracy": share, "flag_auc": 0.5})


@pytest.mark.parametrize("name", ["masked_tags", "variable_lengths", "ignored_class"])
def test_trivial_predictor_learns_nothing_from_padding(name):
    data = CASES[name].data
    result = fo.simulation.run({"rounds": 1}, data=data, model=CASES[name].model)
    clients = fo.simulation.split(data=data).values()
    train, test = (
        TOKEN_TAGS[np.concatenate([c.rows[part] for c in clients])] for part in ("train", "test")
    )
    shares, labels = np.bincount(train[train > 0]) / np.count_nonzero(train), test[test > 0]
    expected = {
        "loss": -np.log(shares[labels]).mean(),
        "accuracy": np.mean(labels == shares.argmax()),
    }
    assert_figures(result.baseline, expected)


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
def test_training_starts_from_earlier_weights(earlier, source):
    at_rest = {
        "model.weights": earlier.folder / source,
        "client.learning_rate": 0,
        "seed": 5,
        "threads": 1,
    }
    assert_identical(run(NOISY.argmax(1), at_rest)[0].weights, earlier.weights)
    with pytest.raises(fo.InputError, match="cannot be loaded into the model"):
        run(NOISY[:, 0], at_rest)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    result, _ = run(NOISY.argmax(1), {"threads": 1}, out=tmp_path_factory.mktemp("earlier"))
    model = stack((3,), layers.Flatten(), layers.Dense(3))
    model.set_weights(result.weights)
    model.save_weights(str(result.folder / "model.weights.h5"))
    return result
