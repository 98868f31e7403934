"""Every rule against numbers from elsewhere."""

import json

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests.helpers import ROOT, assert_close, descend, random_tensors, specs

FILES = {
    p.stem: json.loads(p.read_text()) for p in sorted((ROOT / "tests/reference").glob("*.json"))
}
CASES = [
    pytest.param(file["builder"], case, id=f"{name}-{case['name']}")
    for name, file in FILES.items()
    for case in file["cases"]
]


def follow(optimizer, case, dtype, rtol, atol, hparams=None):
    weights = [tf.constant(w, dtype) for w in case["weights"]]
    state = optimizer.set_hparams(optimizer.initialize(specs(weights)), hparams or {})
    path = []
    for gradients in case["gradients"]:
        state, weights = optimizer.next(state, weights, [tf.constant(g, dtype) for g in gradients])
        path.append([weight.numpy() for weight in weights])
    for i in range(len(weights)):
        actual, expected = ([step[i] for step in steps] for steps in (path, case["expected"]))
        np.testing.assert_allclose(actual, expected, rtol, atol)
    return state, weights


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(("builder", "case"), CASES)
def test_matches_published_implementation(builder, case, dtype):
    optimizer = getattr(fo, builder)(**case["kwargs"])
    state, weights = follow(optimizer, case, dtype, case["rtol"], case["atol"])
    if case.get("evaluation"):
        evaluated = optimizer.evaluation_weights(state, weights)
        assert_close(evaluated, [np.array(w) for w in case["evaluation"]], case["atol"])


def test_float64_keeps_full_precision_from_builder_and_from_set_hparams():
    case = FILES["adamw"]["cases"][1]
    follow(fo.build_adamw(**case["kwargs"]), case, tf.float64, 1e-10, 1e-11)
    numbers = {k: v for k, v in case["kwargs"].items() if k != "amsgrad"}
    follow(fo.build_adamw(), case, tf.float64, 1e-10, 1e-11, hparams=numbers)


@pytest.mark.parametrize("table", FILES["one_cycle_adamw"]["schedule_tables"])
def test_one_cycle_tables(table):
    steps, length = tf.constant(table["steps"]), table["cycle_length"]
    for schedule, column in (
        (fo.schedules.OneCycle(1.0, length), "lr_factor"),
        (fo.schedules.OneCycleMomentum(0.95, length), "momentum"),
    ):
        values = tf.function(schedule.__call__)(steps)
        np.testing.assert_allclose(values, table[column], table["rtol"], table["atol"])


@pytest.mark.parametrize(
    ("optimizer", "second_moment", "beta_1"),
    [
        (fo.build_fed_adam(0.1, 0.8, 0.9, 0.3), lambda v, g2: 0.9 * v + 0.1 * g2, 0.8),
        (fo.build_fed_yogi(0.1, 0.8, 0.9, 0.3), lambda v, g2: v - 0.1 * g2 * np.sign(v - g2), 0.8),
        (fo.build_fed_adagrad(0.1, 0.5, 0.3), lambda v, g2: v + g2, 0.5),
        (fo.build_fed_adam(0.1, 0.8, 0.5, 0.3, True), lambda v, g2: 0.5 * v + 0.5 * g2, 0.8),
    ],
)
def test_fedopt_follows_algorithm_2(optimizer, second_moment, beta_1):
    start, *steps = random_tensors([(5,)] * 9, dtype=tf.float64)
    w, m, v, highest = start.numpy(), 0, 0.3**2, 0
    for g in map(np.array, steps):
        m, v = beta_1 * m + (1 - beta_1) * g, second_moment(v, g * g)
        highest = np.maximum(highest, v) if optimizer.get_config().get("amsgrad") else v
        w = w - 0.1 * m / (np.sqrt(highest) + 0.3)
    assert_close(descend(optimizer, start, steps)[1], w, 1e-12)


@pytest.mark.parametrize(
    ("optimizer", "step"),
    [
        (fo.build_fed_adam(0.1, 0.9, 0.99, tau=1e-3), 0.041482),
        (fo.build_adam(0.1, 0.9, 0.99, 1e-3, epsilon_hat=True), 0.05),
        (fo.build_adam(0.1, 0.9, 0.99, 1e-3), 0.090909),
    ],
)
def test_which_adam_gives_which_first_step(optimizer, step):
    assert_close(descend(optimizer, tf.constant(0.0), [tf.constant(0.01)])[1], -step)


def test_muon_with_nesterov_acts_on_singular_values():
    start, *steps = random_tensors([(3, 6)] * 5, dtype=tf.float64)
    w, m = start.numpy(), 0
    for g in map(np.array, steps):
        m = 0.9 * m + 0.1 * g
        u, s, vt = np.linalg.svd(0.9 * m + 0.1 * g, full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        w = w - 0.1 * np.sqrt(2) * (u * s) @ vt
    assert_close(descend(fo.build_muon(0.1, 0.9), start, steps)[1], w, 1e-10)


@pytest.mark.parametrize("build", [fo.build_prodigy, fo.build_dog])
def test_rule_without_a_rate_solves_a_quadratic_after_an_all_zero_gradient(build):
    optimizer, target = build(), tf.constant([3.0, -2.0])
    state, weight = descend(optimizer, tf.zeros(2), [tf.zeros(2)])
    step = tf.function(optimizer.next)
    for _ in range(300):
        state, weight = step(state, weight, weight - target)
    assert_close(weight, target, 1e-2)


def test_adafactor_state_is_factored():
    state = fo.build_adafactor().initialize([tf.TensorSpec((300, 200))])
    assert sum(np.size(t) for t in tf.nest.flatten(state)) < 300 + 200 + 10


@pytest.mark.tff
@pytest.mark.parametrize(
    ("name", "arguments", "extra"),
    [
        ("rmsprop", (0.1,), {}),
        ("rmsprop", (0.1, 0.8, 0.01), {}),
        ("adam", (0.1, 0.8, 0.9, 0.01), {"epsilon_hat": True}),
        ("adamw", (0.1, 0.8, 0.9, 0.01, 0.3), {"epsilon_hat": True}),
    ],
)
def test_stands_in_for_tffs_optimizer(tff, name, arguments, extra):
    theirs = getattr(tff.learning.optimizers, f"build_{name}")(*arguments)
    ours = getattr(fo, f"build_{name}")(*arguments, **extra)
    start, *steps = random_tensors([(3, 2)] * 8)
    (their_state, expected), (state, weights) = (descend(o, start, steps) for o in (theirs, ours))
    assert_close(weights, expected, 1e-5)
    for key, value in theirs.get_hparams(their_state).items():
        assert ours.get_hparams(state)[key] == np.float32(value)
