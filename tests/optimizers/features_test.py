"""Schedules, clipping, masks and errors."""

import subprocess
import sys

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

import federated_opt as fo
from federated_opt import schedules
from tests.helpers import assert_close, descend, random_tensors, specs

KERAS = tf.keras.optimizers.schedules
ONE = tf.constant(1.0)


def branching_rate(step):
    return 0.4 if step < 1 else 0.1


def rates_used(optimizer, count=4, hparams=None, graph=False):
    state = optimizer.set_hparams(optimizer.initialize(specs(ONE)), hparams or {})
    step, rates = tf.function(optimizer.next) if graph else optimizer.next, []
    for _ in range(count):
        state, weight = step(state, 0 * ONE, ONE)
        rates.append(-float(weight))
    return rates


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schedules.Cosine(0.3, 7, alpha=0.1), KERAS.CosineDecay(0.3, 7, alpha=0.1)),
        (schedules.Exponential(0.3, 0.5, 3), KERAS.ExponentialDecay(0.3, 3, 0.5)),
        (schedules.Exponential(0.3, 0.5, 3, True), KERAS.ExponentialDecay(0.3, 3, 0.5, True)),
        (schedules.InverseTime(0.3, 0.5, 3), KERAS.InverseTimeDecay(0.3, 3, 0.5)),
        (
            schedules.Piecewise([2, 5], [0.1, 0.4, 0]),
            KERAS.PiecewiseConstantDecay([1, 4], [0.1, 0.4, 0.0]),
        ),
        (schedules.Warmup(0.4, 4), lambda n: min(0.4, 0.1 * (n + 1))),
        (schedules.Cosine(1, 2, warmup_steps=2), lambda n: [0.5, 1, 1, 0.5, 0][min(n, 4)]),
        (schedules.Constant(0.2), lambda n: 0.2),
    ],
)
def test_ready_made_schedules(ours, theirs):
    optimizer = fo.from_config(fo.build_sgdm(ours).get_config())
    assert_close(rates_used(optimizer, 12), [theirs(n) for n in range(12)])


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    ("value", "level", "rates"),
    [
        (schedules.Exponential(0.4, 0.5), 0.4, [0.4, 0.2, 0.1]),
        (KERAS.ExponentialDecay(0.4, 1, 0.5), 0.4, [0.4, 0.2, 0.1]),
        (branching_rate, 0.4, [0.4, 0.1, 0.1]),
        (lambda step: 0.1 * step, 1.0, [0.0, 0.1, 0.2]),
        (lambda: 0.3, 0.3, [0.3] * 3),
    ],
)
def test_scheduled_value_is_visible_and_rescales(value, level, rates, graph):
    optimizer = fo.build_sgdm(value)
    assert optimizer.get_hparams(optimizer.initialize(()))["learning_rate"] == np.float32(level)
    assert_close(rates_used(optimizer, 3, graph=graph), rates)
    assert_close(
        rates_used(optimizer, 3, {"learning_rate": 2 * level}, graph), [2 * r for r in rates]
    )


def test_function_of_no_arguments_is_read_at_every_step():
    rate = tf.Variable(0.1)
    optimizer = fo.build_sgdm(lambda: rate)
    rate.assign(0.3)
    assert_close(rates_used(optimizer, 1, graph=True), [0.3])


def test_function_of_a_graph_tensor():
    @tf.function
    def step(rate):
        return descend(fo.build_sgdm(lambda n: rate / (n + 1)), ONE, [ONE] * 2)[1]

    assert_close(step(tf.constant(0.2)), 0.7)


def test_short_cycle_is_refused_or_finite():
    with pytest.raises(ValueError, match=r"`cycle_length`.*\[10, inf\), found 9"):
        fo.build_one_cycle_adamw(0.1, 0.0, 9)
    symbolic = tf.function(
        lambda n: descend(fo.build_one_cycle_adamw(0.1, 0.0, n), ONE, [ONE] * 3)[1]
    )
    assert all(np.isfinite(symbolic(tf.constant(length))) for length in (0, 1, 9))


def test_momentum_can_be_switched_on_from_zero_in_one_graph():
    optimizer = fo.build_sgdm(1.0)
    assert rates_used(optimizer, 3, {"momentum": 0.5}, graph=True) == [1, 1.5, 1.75]
    assert rates_used(optimizer, 3, graph=True) == [1, 1, 1]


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
        (lambda: fo.from_config({"optimizer": "adamv"}), "Did you mean 'adam"),
        (lambda: fo.from_config({"optimizer": "nadam"}), "needs a value for `learning_rate`"),
        (lambda: schedules.Piecewise([3, 2], [1, 2, 3]), "must increase"),
        (lambda: descend(fo.build_adamw(weight_decay_mask=[True] * 2), ONE, [ONE]), "2 entries"),
        (lambda: descend(fo.build_adamp(channel_axis=2), tf.eye(2), [tf.eye(2)]), "`channel_axis`"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_misspelt_keyword():
    with pytest.raises(TypeError, match="Did you mean 'beta_1'"):
        fo.build_adamw(beta1=0.5)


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


def test_value_that_fills_a_slot_can_be_set_after_initialize():
    optimizer = fo.build_adagrad(1.0, epsilon=0.0)
    assert_close(
        rates_used(optimizer, 2, {"initial_preconditioner_value": 3.0}), [4**-0.5, 5**-0.5]
    )


def test_an_optimizer_loads_no_sweep_library():
    code = (
        "import sys, federated_opt as fo; assert 'tensorflow' not in sys.modules;"
        "import tensorflow; before = set(sys.modules); fo.build_adamw();"
        "assert not {'pandas', 'optuna', 'ray'} & (set(sys.modules) - before)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_xla_can_be_switched_off(monkeypatch):
    weights = random_tensors([(1000, 1000)])

    def step():
        optimizer = fo.build_adamw(0.1)
        traced = tf.function(lambda: descend(optimizer, weights, [weights])[1], autograph=False)
        definition = traced.get_concrete_function().graph.as_graph_def()
        return traced(), any("_XlaMustCompile" in f.attr for f in definition.library.function)

    with_xla, is_compiled = step()
    monkeypatch.setenv("FEDOPT_XLA", "0")
    without_xla, is_still_compiled = step()
    assert is_compiled and not is_still_compiled
    assert_close(without_xla, with_xla)
    monkeypatch.setenv("FEDOPT_XLA", "off")
    with pytest.raises(fo.InputError, match="FEDOPT_XLA must be 0"):
        step()


@pytest.mark.parametrize("build", [fo.build_prodigy, fo.build_dog])
def test_rule_without_a_rate_solves_a_quadratic_after_an_all_zero_gradient(build):
    optimizer, target = build(), tf.constant([3.0, -2.0])
    state, weight = descend(optimizer, tf.zeros(2), [tf.zeros(2)])
    step = tf.function(optimizer.next)
    for _ in range(300):
        state, weight = step(state, weight, weight - target)
    assert_close(weight, target, 1e-2)
