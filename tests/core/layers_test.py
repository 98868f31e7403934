"""What happens around a rule: clipping, masks, and a wrapper's `around`."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

import federated_opt as fo
from tests.helpers import assert_close, descend, random_tensors

ONE = tf.constant(1.0)


def around(function, optimizer):
    return fo.RuleOptimizer(
        optimizer.rule,
        [type("Own", (fo.Wrapper,), {"name": "own", "around": lambda _, step: function(step)})()],
    )


@pytest.mark.parametrize(
    ("keyword", "reference"),
    [
        ("clipvalue", lambda gs: [tf.clip_by_value(g, -0.5, 0.5) for g in gs]),
        ("clipnorm", lambda gs: [tf.clip_by_norm(g, 0.5) for g in gs]),
        ("global_clipnorm", lambda gs: tf.clip_by_global_norm(gs, 0.5)[0]),
    ],
)
def test_clipping(keyword, reference):
    gradients = [*random_tensors([(3, 4), (5,)]), tf.constant([0.01])]
    _, weights = descend(
        fo.build_sgdm(1.0, **{keyword: 0.5}), [0 * g for g in gradients], [gradients]
    )
    assert_close([-w for w in weights], reference(gradients))


@hypothesis.given(strategies.integers(-20, 30), strategies.floats(0.01, 100))
def test_clipped_step_never_exceeds_the_limit(exponent, limit):
    gradient = tf.constant([3.0, 4.0]) * 10.0**exponent
    _, weight = descend(fo.build_sgdm(1.0, global_clipnorm=limit), tf.zeros(2), [gradient])
    assert np.linalg.norm(np.float64(weight)) == pytest.approx(
        min(limit, 5 * 10.0**exponent), 1e-5, 0
    )


@pytest.mark.parametrize(
    "mask", ["matrices", [True, False], {"a": True, "b": False}, lambda s: s.shape.rank > 1]
)
@pytest.mark.parametrize("build", [fo.build_adamw, fo.build_sgdm, fo.build_adabelief])
def test_mask_exempts_from_decay(build, mask):
    weights = [tf.ones((2, 2)), tf.ones(2)]
    optimizer = build(0.1, weight_decay=0.5, weight_decay_mask=mask)
    assert_close(
        descend(optimizer, weights, [[0 * w for w in weights]])[1], [0.95 * weights[0], weights[1]]
    )


@pytest.mark.parametrize(("keep_state", "momentum"), [(True, 1.5), (False, 1.0)])
def test_second_inner_step_starts_from_the_state_that_the_first_kept(keep_state, momentum):
    def twice(step):
        step.inner(step.gradients, keep_state=keep_state)
        return step.inner(step.gradients)

    state, weight = descend(around(twice, fo.build_sgdm(1.0, 0.5)), ONE, [ONE])
    assert_close([state["accumulator"], weight], [momentum, 1 - momentum])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda step: step.weights[0], "its weights as a list"),
        (lambda step: step.inner([]), "its gradients as a list"),
        (lambda step: step.inner(step.gradients, factors={"rate": [1]}), "scales `rate`, but"),
        (lambda step: setattr(step.model_slots, "n", 1) or step.weights, r"own sets \['n'\]"),
    ],
)
def test_mistake_in_around_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        descend(around(function, fo.build_sgdm()), ONE, [ONE])
