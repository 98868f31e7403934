import csv
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from federated_opt.engines import isolation

ROOT = Path(__file__).parent.parent
FEDOPT = [sys.executable, "-m", "federated_opt"]


def specs(weights):
    return tf.nest.map_structure(lambda w: tf.TensorSpec(w.shape, w.dtype), weights)


def descend(optimizer, weights, gradient_steps, step=None, state=None):
    """Returns the state and the weights after one step per entry of `gradient_steps`."""
    state = optimizer.initialize(specs(weights)) if state is None else state
    for gradients in gradient_steps:
        state, weights = (step or optimizer.next)(state, weights, gradients)
    return state, weights


def random_tensors(shapes, seed=0, dtype=tf.float32):
    rng = np.random.default_rng(seed)
    return [tf.cast(np.asarray(rng.standard_normal(shape)), dtype) for shape in shapes]


def assert_close(actual, expected, tolerance=1e-6):
    for a, e in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(
            np.asarray(a, float), np.asarray(e, float), tolerance, tolerance, equal_nan=False
        )


def assert_identical(actual, expected):
    assert_close(actual, expected, 0)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_weights(folder):
    with np.load(Path(folder) / "weights.npz") as file:
        return [file[name] for name in file.files]


def snapshot(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def skip_without_worker():
    if not isolation.may_launch():
        pytest.skip(
            "TFF's worker would open a port, since this system forbids network namespaces. "
            "FEDOPT_OPEN_PORT=1 accepts that."
        )


def _command(arguments):
    if "tff" in arguments:
        skip_without_worker()
    return [*FEDOPT, *map(str, arguments)]


def fedopt(*arguments, **options):
    command = _command(arguments)
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def start_fedopt(*arguments):
    command = _command(arguments)
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def has_rows(path, count):
    return lambda: path.exists() and len(path.read_text().splitlines()) > count
