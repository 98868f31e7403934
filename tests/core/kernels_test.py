"""Joining small tensors and compiling large ones, neither of which may change a result."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.core import batching
from tests.helpers import assert_close, assert_identical, descend, random_tensors
from tests.optimizers.own_rules_test import lars, rule_with

# Four are stacked, twelve are chained, and the last is too large for either.
SHAPES = [(3, 4)] * 4 + [(2, n) for n in range(1, 13)] + [(batching.SMALL + 1,)]
WEIGHTS, GRADIENTS = random_tensors(SHAPES), random_tensors(SHAPES, seed=1)
LARGE = random_tensors([(1000, 1000)])


def traced(optimizer, weights):
    function = tf.function(lambda w: descend(optimizer, w, [w])[1], autograph=False)
    return function.get_concrete_function(weights)


def is_compiled(function):
    return any("_XlaMustCompile" in f.attr for f in function.graph.as_graph_def().library.function)


@pytest.mark.parametrize(
    ("elementwise", "joinable", "kinds"),
    [
        (True, True, ["single", "stacked", "chained"]),
        (False, True, ["single"] * 13 + ["stacked"]),
        (True, False, ["single"] * 17),
    ],
)
def test_bundles_split_into_the_leaves_that_they_joined(elementwise, joinable, kinds):
    leaves = {i: batching.Leaf(w, GRADIENTS[i], {"slot": -w}) for i, w in enumerate(WEIGHTS)}
    bundles = batching.join(leaves, elementwise, joinable)
    assert [bundle.kind for bundle in bundles] == kinds
    slots = {i: t for b in bundles for i, t in b.split(b.leaf.slots["slot"]).items()}
    assert_identical(slots, {i: -w for i, w in enumerate(WEIGHTS)})


def test_built_in_rule_takes_one_pass_for_each_bundle():
    operations = traced(fo.build_adam(), WEIGHTS).graph.get_operations()
    assert sum(op.type == "DivNoNan" for op in operations) == 3


@pytest.mark.parametrize(
    "step",
    [
        lars,
        lambda w, g: g - tf.reduce_mean(g),
        lambda w, g: g if w.shape.rank > 1 else 2 * g,
        lambda w, g: g / w.shape.num_elements(),
    ],
    ids=["norm", "mean", "rank", "size"],
)
def test_own_rule_sees_each_tensor_alone_whatever_it_declares(step):
    optimizer = rule_with(step, elementwise=True)()
    expected = [w - 0.1 * step(w, w) for w in WEIGHTS]
    assert_close(descend(optimizer, WEIGHTS, [WEIGHTS])[1], expected)
    assert_close(traced(optimizer, WEIGHTS)(WEIGHTS), expected)


def test_own_wrapper_sees_each_tensor_alone():
    class Center(fo.Wrapper):
        name = "center"
        elementwise = True

        def before(self, weight, gradient, slots, c):
            return gradient - tf.reduce_mean(gradient)

    weights = descend(fo.register(Center)(fo.build_sgdm(1.0)), WEIGHTS, [GRADIENTS])[1]
    assert_close(weights, [w - g + np.mean(g) for w, g in zip(WEIGHTS, GRADIENTS, strict=True)])


def test_own_rule_is_compiled_unless_it_declines_or_draws_noise():
    def noise(weight, gradient):
        return tf.random.stateless_normal(weight.shape, fo.random_seed())

    assert is_compiled(traced(rule_with(lars)(), LARGE))
    assert not is_compiled(traced(rule_with(lars, compilable=False)(), LARGE))
    assert not is_compiled(traced(rule_with(noise)(), LARGE))


def test_xla_can_be_switched_off(monkeypatch):
    with_xla = traced(fo.build_adamw(0.1), LARGE)
    monkeypatch.setenv("FEDOPT_XLA", "0")
    without_xla = traced(fo.build_adamw(0.1), LARGE)
    assert is_compiled(with_xla) and not is_compiled(without_xla)
    assert_close(without_xla(LARGE), with_xla(LARGE))
    monkeypatch.setenv("FEDOPT_XLA", "off")
    with pytest.raises(fo.InputError, match="FEDOPT_XLA must be 0"):
        traced(fo.build_adamw(0.1), LARGE)


def test_slot_that_is_not_declared_is_refused():
    def update(self, weight, gradient, slots, c):
        slots.momentun = gradient
        return weight

    with pytest.raises(ValueError, match=r"mine sets \['momentun'\], which `slots` omits"):
        descend(rule_with(None, update=update)(), WEIGHTS, [GRADIENTS])
