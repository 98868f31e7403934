"""What `RuleOptimizer` refuses, and what it costs to import."""

import ast
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt import schedules
from tests.helpers import ROOT, descend, specs

ONE = tf.constant(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fo.build_adamw(-0.1), r"`learning_rate` .* \[0, inf\), found -0.1"),
        (lambda: fo.build_adamw(tf.constant(np.nan)), "`learning_rate` .* found nan"),
        (lambda: fo.build_adamw("0.1"), "`learning_rate` .* found '0.1'"),
        (lambda: fo.build_adamw(None), "`learning_rate` .* found None"),
        (lambda: fo.build_adamw(beta_2=1), r"`beta_2` .* \[0, 1\), found 1"),
        (lambda: fo.build_adamw(beta_2=1 - 1e-9), "in 32 bits"),
        (lambda: fo.build_adamw(beta_1=schedules.Piecewise([1], [0.5, 1.0])), "`beta_1`"),
        (lambda: fo.build_adamw(lambda step: -1.0), "`learning_rate at step 0`"),
        (lambda: fo.build_adamw(amsgrad="false"), "`amsgrad` must be true or false"),
        (lambda: fo.build_adamw(clipnorm=0), r"`clipnorm` .* \(0, inf\)"),
        (lambda: fo.build_adam(weight_decay_mask="matrices"), "no weight decay"),
        (lambda: fo.build_adamw(lambda: 0.1).get_config(), "no JSON form"),
        (lambda: schedules.Piecewise([3, 2], [1, 2, 3]), "must increase"),
        (lambda: descend(fo.build_adamw(weight_decay_mask=[True] * 2), ONE, [ONE]), "2 entries"),
        (lambda: descend(fo.build_adamp(channel_axis=2), tf.eye(2), [tf.eye(2)]), "`channel_axis`"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("weights", "gradients", "message"),
    [
        ({"a": ONE, "b": tf.ones(2)}, {"a": None, "b": tf.ones(3)}, r"gradients\['b'\] .* \(3,\)"),
        (
            {"a": ONE, "b": tf.ones(2)},
            {"a": tf.cast(ONE, tf.float64), "b": None},
            r"\['a'\] is float64",
        ),
        ({"a": ONE, "b": tf.ones(2)}, {"a": ONE}, r"weights\['b'\] has no gradient"),
        ({"a": ONE, "b": tf.ones(3)}, {"a": ONE, "b": None}, r"'accumulator'.*weights\['b'\]"),
        ([ONE, tf.ones(2), ONE], [None] * 3, r"no tensor for weights\[2\]"),
    ],
)
def test_mismatch_names_the_tensor(weights, gradients, message):
    optimizer = fo.build_adam()
    with pytest.raises(ValueError, match=message):
        optimizer.next(optimizer.initialize(specs((ONE, tf.ones(2)))), weights, gradients)


def test_state_of_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="max_preconditioner"):
        fo.build_adam().next(fo.build_adam(amsgrad=True).initialize(specs(ONE)), ONE, ONE)


def test_the_package_alone_loads_no_tensorflow():
    code = "import sys, federated_opt; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_an_optimizer_loads_no_sweep_library():
    waiting, seen = ["federated_opt._api"], set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0] or name)
        path = ROOT.joinpath(*name.split("."))
        for file in filter(lambda p: p.is_file(), [path.with_suffix(".py"), path / "__init__.py"]):
            for node in ast.parse(file.read_text()).body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    waiting += [prefix + alias.name for alias in node.names]
    assert "tensorflow" in seen and not {"pandas", "optuna", "ray"} & seen
