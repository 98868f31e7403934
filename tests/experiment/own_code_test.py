"""A user's own files, in the loop of editing them and running again."""

import argparse
import datetime
import functools
import linecache
import pathlib
import runpy
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import sparse

import federated_opt as fo
from federated_opt.experiment import code_record, user_code
from federated_opt.simulation.storage import code_copies
from tests.helpers import assert_close, assert_identical, snapshot

FILES = {
    "experiment.toml": """
rounds = 2
clients_per_round = 2
threads = 1
model.name = "net:build"
server.optimizer = "rules:build"
algorithm.name = "methods:Scaled"
""",
    "net.py": """
import tensorflow as tf
import knobs
def build():
    dense = tf.keras.layers.Dense(10, kernel_regularizer=tf.keras.regularizers.L2(knobs.DECAY))
    return tf.keras.Sequential([tf.keras.Input((8, 8, 1)), tf.keras.layers.Flatten(), dense])
""",
    "knobs.py": "DECAY = 0.001\n",
    "rules.py": """
import federated_opt as fo
class Mine(fo.Rule):
    name = "Mine"
    learning_rate: float = fo.hparam(1.0)
    def update(self, weight, gradient, slots, c):
        return weight - 1 * self.learning_rate * gradient
build = fo.register(Mine)
""",
    "methods.py": """
import federated_opt as fo
class Scaled(fo.Algorithm):
    factor: float = fo.hparam(1.0)
    def pseudo_gradient(self, server, mean):
        return fo.each(lambda d: 1 * self.factor * d, mean["update"])
""",
}
EDITS = {
    "net.py": ("knobs.DECAY", "9 * knobs.DECAY"),
    "knobs.py": ("0.001", "0.009"),
    "rules.py": ("1 * self", "2 * self"),
    "methods.py": ("1 * self", "2 * self"),
}
SPACE = {"sweep.space": {"algorithm.factor": [0.5, 1.0]}}


def edit(project, name):
    path = project / name
    path.write_text(path.read_text().replace(*EDITS[name]))


def run(project, rounds=2, out="run"):
    folder = out and project / out
    return fo.simulation.run(project / "experiment.toml", overrides={"rounds": rounds}, out=folder)


def sweep(project):
    return fo.sweep.run(project / "experiment.toml", overrides=SPACE, out=project / "sweep")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder, run(folder), sweep(folder)


@pytest.fixture
def project(original, tmp_path):
    """A copy of a project with a finished run and sweep, so every test also moves it."""
    return shutil.copytree(original[0], tmp_path / "moved here")


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused_by_name(project, name):
    edit(project, name)
    for command, folder in ((run, "run"), (sweep, "sweep")):
        before = snapshot(project / folder)
        with pytest.raises(fo.InputError, match=f"{name} has changed"):
            command(project)
        assert snapshot(project / folder) == before
        assert (project / folder / "user_code" / name).read_text() == FILES[name]


def test_the_copies_undo_every_edit(project, original):
    for name in EDITS:
        edit(project, name)
    with pytest.raises(fo.InputError, match="has changed"):
        run(project)
    for name in EDITS:
        shutil.copy(project / "run/user_code" / name, project)
    assert_identical(run(project).weights, original[1].weights)


def test_a_moved_project_resumes(project, original):
    assert_identical(run(project, rounds=3).weights, run(original[0], 3, out=None).weights)
    resumed = sweep(project)
    assert resumed.trials == original[2].trials
    assert str(project) in resumed.best["model"]["name"]


def test_the_next_run_in_the_same_process_trains_with_every_edit(project):
    user_code.load(f"{project}/net.py:build")
    user_code.load(f"{project}/rules.py:build")
    for name in EDITS:
        edit(project, name)

    def model():
        dense = tf.keras.layers.Dense(10, kernel_regularizer=tf.keras.regularizers.L2(9 * 0.009))
        return tf.keras.Sequential([tf.keras.Input((8, 8, 1)), tf.keras.layers.Flatten(), dense])

    tables = {"rounds": 2, "clients_per_round": 2, "server": {"learning_rate": 2 * 2}}
    assert_close(run(project, out=None).weights, fo.simulation.run(tables, model=model).weights)


def test_repeating_a_folders_experiment_over_an_edit_gets_a_note(project, caplog):
    (project / "sweep/user_code/knobs.py").write_text("DECAY = 0.5\n")
    fo.simulation.run(project / "sweep/best.toml")
    assert caplog.text.count("will not repeat") == 1 and "knobs.py has changed" in caplog.text
    assert f"To use {project}/net.py instead" in caplog.text


def test_a_function_from_python_is_recorded_with_the_values_that_it_uses(tmp_path):
    def model_with(slope):
        layers = tf.keras.layers
        return lambda: tf.keras.Sequential(
            [tf.keras.Input((8, 8, 1)), layers.Flatten(), layers.Dense(10), layers.LeakyReLU(slope)]
        )

    fo.simulation.run({"rounds": 1}, model=model_with(0.1), out=tmp_path)
    with pytest.raises(fo.InputError, match=r"model in .*own_code_test.py has changed"):
        fo.simulation.run({"rounds": 2}, model=model_with(0.9), out=tmp_path)
    assert fo.simulation.run({"rounds": 2}, model=model_with(0.1), out=tmp_path).rounds == 2


def record_of(given):
    with user_code.frozen():
        return code_record.collect([], {"model": given})["from_python/model.txt"]


def defined_by(text, path):
    path.write_text(text)
    linecache.checkcache(str(path))
    return runpy.run_path(str(path))["model"]


PROGRAM = """
ROUNDS, WIDTH = 5, 8
class Block:
    depth = 2
    @staticmethod
    def size(factor=3):
        return factor * WIDTH
def helper():
    return Block.size() + 1
def model():
    return helper()  # A comment.
"""


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("5, 8", "5, 9", True),
        ("depth = 2", "depth = 4", True),
        ("factor=3", "factor=4", True),
        ("+ 1", "- 1", True),
        ("5, 8", "6, 8", False),
        ("helper()  # A comment.", "(\n        helper()\n    )", False),
    ],
)
def test_a_definition_counts_with_what_it_uses_and_nothing_else(tmp_path, old, new, is_edit):
    before = record_of(defined_by(PROGRAM, tmp_path / "one.py"))
    after = record_of(defined_by(PROGRAM.replace(old, new), tmp_path / "other.py"))
    assert (before.digest != after.digest) == is_edit and not after.unchecked


@pytest.mark.parametrize(
    "make",
    [
        str,
        lambda n: (1, (n,)),
        lambda n: np.r_[np.zeros(900), n, np.zeros(900)],
        lambda n: tf.constant([n]),
        lambda n: functools.partial(print, n),
    ],
)
def test_a_constant_that_the_code_refers_to_is_part_of_it(make):
    def digest(value):
        return record_of(lambda: print(value)).digest

    assert digest(make(1)) == digest(make(1)) != digest(make(2))


@pytest.mark.parametrize(
    "value",
    [
        [1],
        {"k": 1},
        argparse.Namespace(k=1),
        pd.DataFrame({"a": [1.0]}),
        sparse.csr_matrix([[0, 1]]),
        pathlib.Path("data.csv"),
        datetime.date(2020, 1, 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_other_value_is_said_to_be_unchecked(value, tmp_path, caplog):
    code_copies.write(tmp_path, {"model.txt": record_of(lambda: print(value))})
    assert "an edit to `value` will not stop a resume" in caplog.text


def test_a_function_without_source_is_said_to_be_unchecked():
    exec("def typed(): return 1", scope := {})
    assert record_of(scope["typed"]).unchecked == ("typed",)


def test_what_the_code_itself_changes_is_no_part_of_it():
    calls, count = [], 0

    def model():
        nonlocal count
        calls.append(count := count + 1)

    before = record_of(model).digest
    model()
    assert record_of(model).digest == before


def test_an_edit_during_a_run_waits_for_the_next(tmp_path):
    (tmp_path / "lazy.py").write_text("def value():\n    import late\n    return late.K\n")
    (tmp_path / "late.py").write_text("K = 1\n")
    with user_code.frozen():
        value = user_code.load(f"{tmp_path}/lazy.py:value")
        (tmp_path / "late.py").write_text("K = 2\n")
        assert value() == 1
    with user_code.frozen():
        assert user_code.load(f"{tmp_path}/lazy.py:value")() == 2


@pytest.mark.parametrize("with_init", [True, False])
@pytest.mark.parametrize("line", ["from .knobs import K", "from lab.knobs import K"])
def test_a_file_imports_from_its_package_and_sees_edits_there(tmp_path, line, with_init):
    (package := tmp_path / "lab").mkdir()
    if with_init:
        (package / "__init__.py").touch()
    (package / "methods.py").write_text(f"{line}\ndef value(): return K\n")
    for value in (1, 2):
        (package / "knobs.py").write_text(f"K = {value}\n")
        assert user_code.load(f"{package}/methods.py:value")() == value


def test_exit_in_a_model_is_a_failure():
    def model():
        sys.exit()

    with pytest.raises(RuntimeError, match=r"own_code_test.py, line \d+, called sys.exit\(\)"):
        fo.simulation.run(model=model)
