"""Hyperparameters that follow a schedule or a function."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt import schedules
from tests.helpers import assert_close, descend, specs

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


def test_value_that_fills_a_slot_can_be_set_after_initialize():
    optimizer = fo.build_adagrad(1.0, epsilon=0.0)
    assert_close(
        rates_used(optimizer, 2, {"initial_preconditioner_value": 3.0}), [4**-0.5, 5**-0.5]
    )
