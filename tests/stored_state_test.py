"""TFF loads a saved optimizer state by position, so its layout is a file format."""

import json

import numpy as np
import tensorflow as tf

import federated_opt as fo
from tests.helpers import ROOT


def layout(optimizer):
    state = optimizer.initialize(tf.TensorSpec((2, 3)))
    arrays = {key: np.asarray(value) for key, value in state.items()}
    return [f"{key} {array.dtype} {array.shape}" for key, array in arrays.items()]


def test_stored_configs_build_the_stored_layouts():
    for line in (ROOT / "tests/stored/optimizers-1.jsonl").read_text().splitlines():
        stored = json.loads(line)
        assert layout(fo.from_config(stored["config"])) == stored["layout"]
