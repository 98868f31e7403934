"""TFF loads a saved optimizer state by position, so its layout is a file format."""

import json

import numpy as np
import tensorflow as tf

import federated_opt as fo
from federated_opt.core.wrapper import WRAPPERS
from tests.helpers import ROOT


def layout(optimizer):
    state = optimizer.initialize(tf.TensorSpec((2, 3)))
    arrays = {key: np.asarray(value) for key, value in state.items()}
    return [f"{key} {array.dtype} {array.shape}" for key, array in arrays.items()]


def samples():
    files = sorted((ROOT / "tests/stored").glob("optimizers-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def test_stored_configs_build_the_stored_layouts():
    for stored in samples():
        assert layout(fo.from_config(stored["config"])) == stored["layout"]


def test_every_rule_and_wrapper_has_a_sample():
    configs = [stored["config"] for stored in samples()]
    assert {config["optimizer"] for config in configs} == set(fo.list_optimizers())
    assert set(WRAPPERS.built_in) <= {key for config in configs for key in config}
