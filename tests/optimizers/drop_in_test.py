"""Our builders where a program has TFF's, and what is said when TFF does not fit."""

import inspect

import pytest

import federated_opt as fo
from federated_opt.core import protocol
from tests.helpers import assert_close, descend, random_tensors
from tests.optimizers.tff_contract_test import variable_model

pytestmark = pytest.mark.tff
NAMES = ["adafactor", "adagrad", "adam", "adamw", "rmsprop", "sgdm", "yogi"]
WEIGHTS, *STEPS = (random_tensors([(4, 3), (3,)], seed) for seed in range(4))


def test_builders_take_tffs_keywords_in_its_order(tff):
    builders = [name for name in dir(tff.learning.optimizers) if name.startswith("build_")]
    assert builders == [f"build_{name}" for name in NAMES]
    for name in builders:
        theirs, ours = (
            inspect.signature(getattr(module, name)).parameters
            for module in (tff.learning.optimizers, fo)
        )
        positional = [key for key, p in theirs.items() if p.kind is not p.KEYWORD_ONLY]
        assert list(ours)[: len(positional)] == positional
        for key, parameter in theirs.items():
            assert parameter.default is parameter.empty or ours[key].default is not parameter.empty


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("sgdm", {}),
        ("sgdm", {"learning_rate": 0.1, "momentum": None}),
        ("sgdm", {"momentum": 1.0}),
        ("rmsprop", {"learning_rate": 1e-8, "decay": 1.0}),
        ("adafactor", {"learning_rate": 0.1, "epsilon_1": 0.0}),
    ],
)
def test_values_that_tff_takes(tff, name, keywords):
    ours, theirs = (getattr(m, f"build_{name}")(**keywords) for m in (fo, tff.learning.optimizers))
    assert_close(descend(ours, WEIGHTS, STEPS)[1], descend(theirs, WEIGHTS, STEPS)[1], 1e-5)


def test_built_optimizer_in_place_of_a_function_of_the_rate(tff):
    with pytest.raises(TypeError, match=r"lambda rate: fo.build_adamw\(rate\)"):
        tff.learning.algorithms.build_weighted_fed_avg_with_optimizer_schedule(
            variable_model(tff), lambda _: 0.1, fo.build_adamw(0.1)
        )


def test_missing_name_is_blamed_on_tffs_age_only_if_it_is_old(tmp_path, monkeypatch):
    with pytest.raises(AttributeError, match="newer"):
        protocol._from_tff("learning.newer")
    # No old release installs beside this TensorFlow, so there is only the record of one.
    (record := tmp_path / "tensorflow_federated-0.17.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: tensorflow-federated\nVersion: 0.17.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(fo.InputError, match=r"TensorFlow Federated 0\.17\.0 is too old"):
        protocol._from_tff("learning.newer")
