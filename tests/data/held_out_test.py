"""The user's own validation and test sets: how they are read, and that they steer nothing."""

import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import federated_opt as fo
from federated_opt.data import nests
from federated_opt.data.sources.store import DataStore
from federated_opt.experiment import settings
from federated_opt.tasks import models
from federated_opt.tasks.data_shape import DataShape
from tests.helpers import assert_close, assert_identical
from tests.tasks.harness import Harness

TABLES = {"rounds": 2, "model": {"name": "linear"}, "data": {"clients": 3}}
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 3)).astype("f"), np.arange(60) % 3


def table(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "n": np.arange(rows),
            "dose": rng.normal(size=rows).round(2),
            "ward": rng.choice(["1", "2", "B", "C"], rows),
            "seen": pd.Timestamp(2020, 1, 1) + pd.to_timedelta(rng.integers(0, 400, rows), "D"),
            "empty": np.nan,
            "label": rng.integers(0, 3, rows),
        }
    ).astype({"ward": object})


def joined(clients, name):
    """Returns the `x` and `y` of a set, in the order of the data."""
    own = list(clients.values())
    order = np.argsort(np.concatenate([client.rows[name] for client in own]))
    return [np.concatenate([getattr(c, name)[part] for c in own])[order] for part in (0, 1)]


@pytest.mark.parametrize("as_file", [False, True])
def test_validation_table_is_encoded_by_the_training_rows(as_file, tmp_path):
    train, clean = table(40, 0)[["dose", "label"]], table(10, 1)[["label", "dose"]]
    clean.to_csv(tmp_path / "clean.csv", index=False, sep=";", decimal=",")
    keys = {"test_fraction": 0, "validation_path": tmp_path / "clean.csv" if as_file else None}
    clients = fo.simulation.split(
        {"data": keys}, data=train, validation_data=None if as_file else clean
    )
    x, y = joined(clients, "validation")
    assert_close(x[:, 0], np.array((clean.dose - train.dose.mean()) / train.dose.std(ddof=0)))
    assert y.tolist() == clean.label.tolist() and len(joined(clients, "train")[1]) == 40


def test_validation_files_belong_to_their_clients_and_are_never_trained_on(tmp_path):
    sizes = {"north": 4, "south": 5, "south_val": 2, "test": 3}
    for name, size in sizes.items():
        table(size, size)[["dose"]].assign(label=np.arange(size) % 2).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    keys = {"source": "csv", "path": tmp_path, "test_path": tmp_path / "test.csv"}
    clients = fo.simulation.split({"data": {**keys, "validation_path": tmp_path / "*_val.csv"}})
    found = {name: [len(rows) for rows in own.rows.values()] for name, own in clients.items()}
    assert found == {"north": [4, 0, 0], "south": [5, 2, 0], None: [0, 0, 3]}
    with pytest.raises(fo.InputError, match=r"names every file of `data\.validation_path`"):
        fo.simulation.split({"data": {**keys, "validation_path": keys["test_path"]}})


@pytest.mark.parametrize(
    ("given", "owner"),
    [((X[50:], Y[50:]), None), ({"x": X[50:], "y": Y[50:]}, None), ({"b": (X[50:], Y[50:])}, "b")],
)
def test_forms_of_validation_data(given, owner):
    data = {"a": (X[:20], Y[:20]), "b": (X[20:40], Y[20:40])}, {"a": (X[40:50], Y[40:50])}
    clients = fo.simulation.split({"sweep": {}}, data=data, validation_data=given)
    assert_identical(clients[owner].validation, (X[50:], Y[50:]))
    assert_identical(clients["a"].test, (X[40:50], Y[40:50]))


@pytest.mark.tff
def test_validation_data_as_client_data():
    import tensorflow_federated as tff

    train, clean = (
        tff.simulation.datasets.TestClientData({"a": (X[rows], Y[rows])})
        for rows in (slice(50), slice(50, 60))
    )
    assert_identical(
        fo.simulation.split(data=train, validation_data=clean)["a"].validation[0], X[50:]
    )


def test_validation_path_of_arrays_is_scored_follows_a_move_and_must_not_change(tmp_path):
    np.savez(tmp_path / "train.npz", x=X[:50], y=Y[:50])
    np.savez(tmp_path / "clean.npz", x=X[50:], y=Y[50:])

    def train(name):
        keys = {"source": "npz", "path": tmp_path / "train.npz", "validation_path": tmp_path / name}
        return fo.simulation.run({**TABLES, "data": keys}, out=tmp_path / "run")

    result = train("clean.npz")
    kernel, bias = result.weights
    assert_close(
        result.metrics["validation_accuracy"], np.mean((X[50:] @ kernel + bias).argmax(1) == Y[50:])
    )
    (tmp_path / "clean.npz").rename(tmp_path / "moved.npz")
    assert train("moved.npz").metrics == result.metrics
    np.savez(tmp_path / "moved.npz", x=X[50:] + 1, y=Y[50:])
    with pytest.raises(fo.InputError, match="the data has changed"):
        train("moved.npz")


def test_validation_images_leave_the_training_images_grey(tmp_path):
    for folder, mode in {"a": "L", "b": "L", "clean/b": "RGB"}.items():
        (tmp_path / folder).mkdir(parents=True)
        Image.new(mode, (2, 2), "white").save(tmp_path / folder / "0.png")
    keys = {"source": "images", "path": tmp_path, "validation_path": tmp_path / "clean"}
    (client,) = fo.simulation.split({"data": {**keys, "clients": 1, "test_fraction": 0}}).values()
    assert client.train[0].shape == (2, 2, 2, 1) and client.validation[1].tolist() == [1]


def test_validation_file_of_leaf_leaves_out_a_new_character(tmp_path, caplog):
    for name, y in {"train": ["a", "b"], "clean": ["b", "}"]}.items():
        users = {"ann": {"x": ["To b", "o be"], "y": y}}
        (tmp_path / f"{name}.json").write_text(json.dumps({"user_data": users}))
    keys = {"source": "leaf", "path": tmp_path, "validation_path": tmp_path / "clean.json"}
    client = fo.simulation.split({"data": {**keys, "test_fraction": 0}})["ann"]
    assert client.validation[1].tolist() == [1] and "Left out 1 held-out rows" in caplog.text


@pytest.mark.parametrize(
    ("data", "validation", "keys", "message"),
    [
        ((X, Y), (X, Y), {"validation_fraction": 0.1}, "Remove one of the two"),
        ((X, Y), ((X, Y), (X, Y)), {}, "holds a test set too"),
        ((X, Y), table(5, 0), {}, "in place of a DataFrame"),
        (table(40, 0), (X, Y), {}, "takes a DataFrame"),
        (None, (X, Y), {}, "does not apply to the source 'digits'"),
        ((X, Y), (X, Y + 1), {}, "the label 3, which no training row has"),
        ((X, Y), (X, Y / 2), {}, "the label 0.5, which no training row has"),
        ((X, Y.astype(str)), (X, (Y + 1).astype(str)), {}, "the label 3, which no"),
        (table(40, 0), table(5, 0).assign(label=7), {"drop": ["ward"]}, "the label 7, which no"),
        (
            table(40, 0),
            table(5, 0).assign(dose="high"),
            {"drop": ["ward"]},
            "takes numbers in the column 'dose'",
        ),
        ((X, np.eye(3)[Y]), (X, np.ones((60, 3))), {}, "one-hot in the training rows"),
        ((X.astype(np.uint8), Y), (X, Y), {}, "does not fit the training rows' uint8"),
    ],
)
def test_unusable_validation_data(data, validation, keys, message):
    with pytest.raises(fo.InputError, match=message):
        fo.simulation.run({**TABLES, "data": keys}, data=data, validation_data=validation)


CELLS = {
    "n": [0, 0.5, None, 10**7],
    "dose": [999, -1e30, None, "inf"],
    "ward": [None, "b", "Z", 1.0],
    "seen": [None, "1999-12-31 10:30"],
    "empty": [1, "word"],
    "label": [0, 1, 2],
}


def changed_table(rng):
    """Returns test rows of any number, in which any cells hold odd values."""
    test = table(rng.choice([3, 300]), 1).astype(object)
    for name, cells in CELLS.items():
        rows = np.flatnonzero(rng.random(len(test)) < rng.choice([0.1, 0.5, 1]))
        test.loc[rows, name] = rng.choice(np.array(cells, object), len(rows))
    return test


def on_table(rng, folder):
    table(40, 0).to_csv(folder / "train.csv", index=False)
    changed_table(rng).to_csv(folder / "test.csv", index=False)
    keys = {
        "source": "csv",
        "path": folder / "train.csv",
        "test_path": folder / "test.csv",
        "categorical": ["ward"],
    }
    return {"data": {**keys, "validation_fraction": 0.2}, "model": {"name": "linear"}}, None


def on_pixels(rng, folder):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 2, 2), np.uint8)
    test = rng.integers(0, 256, (rng.integers(1, 50), 2, 2)).astype(rng.choice(["f4", "i8"]))
    data = (pixels, X[:, 0]), (test, rng.normal(size=len(test)) * 1e6)
    return {"data": {"alpha": 0.5}, "model": {"name": "linear"}}, data


def on_tokens(rng, folder):
    tokens = np.random.default_rng(0).integers(0, 9, (60, 4))
    data = (tokens, Y), (rng.integers(0, rng.integers(10, 99), (5, 4)), rng.integers(0, 3, 5))
    return {"model": {"name": "lstm", "units": 2}}, data


@pytest.mark.parametrize("case", [on_table, on_pixels, on_tokens])
def test_no_change_to_the_test_rows_changes_the_model_or_its_training_rows(case, tmp_path):
    def for_training(seed):
        tables, given = case(np.random.default_rng(seed), tmp_path)
        experiment = settings.Experiment.parse(tables)
        data = DataStore(given).split(experiment.data, 0)
        shape = DataShape.of(data.encoded, data.classes, data.train_size)
        rows = nests.take((data.encoded.x, data.encoded.y), data.client_rows)
        return (shape, models.shape_for(experiment.model, shape)), (rows, data.offsets)

    (shapes, rows), *others = map(for_training, range(5))
    for other_shapes, other_rows in others:
        assert other_shapes == shapes
        assert_identical(other_rows, rows)


def test_runs_that_differ_in_their_test_rows_end_with_the_same_weights(tmp_path):
    def train(seed):
        tables, _ = on_table(np.random.default_rng(seed), tmp_path)
        return fo.simulation.run(
            {**tables, "rounds": 3, "eval_every": 1, "divergence_factor": np.inf}
        )

    first, other = train(0), train(1)
    assert other.rounds == first.rounds == 3 and other.metrics != first.metrics
    assert_identical(other.weights, first.weights)


def test_longer_test_examples_pad_no_training_example(caplog):
    train = [[1], [2, 3]] * 10, [0, 1] * 10
    clients = fo.simulation.split(data=(train, ([[4, 5, 6], [7]], [0, 1])))
    assert joined(clients, "train")[0].shape == (20, 2) and "is cut to 2" in caplog.text
    assert joined(clients, "test")[0].tolist() == [[4, 5], [7, 0]]


def test_own_model_is_scored_on_a_class_that_only_test_rows_have():
    def model():
        return tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(4)])

    harness = Harness(((X, Y), (X, Y + 1)), model, {"model.class_weight": "balanced"})
    harness.check_data()
    kernel, bias = weights = [weight.numpy() for weight in harness.descend(0.1, 1)[0]]
    expected = np.mean((X @ kernel + bias).argmax(1) == Y + 1)
    assert_close(harness.figures(weights)["test_accuracy"], expected)
