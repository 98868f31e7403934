"""The built-in wrappers against hand calculations and unwrapped optimizers, and users' own."""

import json

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests.helpers import assert_close, assert_identical, descend, random_tensors, specs

ONE = tf.constant(1.0)
SHAPES = [(4, 3), (3,), (3, 2), (2,)]
WEIGHTS = random_tensors(SHAPES)
STEPS = [random_tensors(SHAPES, seed) for seed in range(1, 7)]


def end_of(optimizer, steps=STEPS, positions=range(4)):
    """Returns the last weights of an optimizer that is given only some of the tensors."""
    weights, *steps = ([tensors[i] for i in positions] for tensors in (WEIGHTS, *steps))
    return descend(optimizer, weights, steps)[1]


def means(steps, count):
    groups = [steps[first : first + count] for first in range(0, len(steps), count)]
    return [[sum(tensors) / count for tensors in zip(*group, strict=True)] for group in groups]


class Double(fo.Wrapper):
    name = "double"

    factor: float = fo.hparam(2.0)

    def before(self, weight, gradient, slots, c):
        return self.factor * gradient


class Shift(fo.Wrapper):
    name = "shift"

    def before(self, weight, gradient, slots, c):
        return gradient + 1


def test_proximal_pulls_towards_the_start():
    _, weight = descend(fo.proximal(fo.build_sgdm(0.1), mu=2.0), ONE, [ONE] * 3)
    assert_close(weight, 1 - 0.1 - 0.08 - 0.064)


def test_proximal_remembers_a_weight_whose_first_gradient_is_none():
    assert_close(descend(fo.proximal(fo.build_sgdm(0.1), mu=2.0), ONE, [None, ONE])[1], 0.9)


def test_lookahead():
    optimizer = fo.lookahead(fo.build_sgdm(1.0), sync_period=2, slow_step_size=0.25)
    assert [descend(optimizer, ONE, [ONE] * n)[1] for n in (1, 2, 3, 4)] == [0, 0.5, -0.5, 0]


def test_average_is_for_evaluation_only():
    optimizer = fo.average_weights(fo.build_sgdm(1.0), 0.5)
    assert optimizer.evaluation_weights(optimizer.initialize(specs(ONE)), ONE) == 1
    state, weight = descend(optimizer, ONE, [ONE] * 2)
    assert (weight, optimizer.evaluation_weights(state, weight)) == (-1, -0.25)


def test_frozen_weight_neither_decays_nor_counts_in_clipping():
    optimizer = fo.freeze(fo.build_sgdm(1.0, weight_decay=0.5, global_clipnorm=1.0), [True, False])
    assert_identical(descend(optimizer, [ONE, ONE], [[100 * ONE, ONE]])[1], [1, -0.5])


def test_wrappers_that_cannot_combine():
    with pytest.raises(ValueError, match="already has proximal"):
        fo.proximal(fo.proximal(fo.build_adam(), 1), 1)
    with pytest.raises(ValueError, match="its own average"):
        fo.lookahead(fo.build_schedule_free_adamw())


@pytest.mark.parametrize(
    "inner",
    [
        fo.build_adamw(fo.schedules.Cosine(0.1, 3), global_clipnorm=0.5),
        fo.lookahead(fo.build_adopt(0.1), sync_period=2),
        fo.build_prodigy(initial_distance=0.1),
    ],
    ids=["scheduled_and_clipped", "wrapped", "whole_model"],
)
def test_accumulate_steps_on_the_mean_and_rests_in_between(inner):
    optimizer = fo.accumulate(inner, 2)
    assert_identical(end_of(optimizer, STEPS[:1]), WEIGHTS)
    assert_identical(end_of(optimizer, STEPS[:5]), end_of(optimizer, STEPS[:4]))
    assert_close(end_of(optimizer), end_of(inner, means(STEPS, 2)), 1e-5)


def test_accumulate_follows_set_hparams():
    optimizer = fo.accumulate(fo.build_adam(0.1), 2)
    state = optimizer.set_hparams(optimizer.initialize(specs(WEIGHTS)), {"steps": 3})
    weights = descend(optimizer, WEIGHTS, STEPS, state=state)[1]
    assert_close(weights, end_of(fo.build_adam(0.1), means(STEPS, 3)), 1e-5)


def test_cautious_adamw_is_the_papers():
    weight, m, v = np.float64(WEIGHTS[0]), 0, 0
    for t, (gradient, *_) in enumerate(STEPS, 1):
        g = np.float64(gradient)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        update = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        keep = update * g > 0
        weight = weight * (1 - 0.1 * 0.3) - 0.1 * update * keep / max(keep.mean(), 1e-3)
    assert not keep.all()
    optimizer = fo.cautious(fo.build_adamw(0.1, epsilon=1e-8, weight_decay=0.3))
    assert_close(end_of(optimizer)[0], weight, 1e-5)


@pytest.mark.parametrize(
    "factors",
    [[0.5, 2, 0.5, 2], np.array([0.5, 2, 0.5, 2]), lambda s: 0.5 if s.shape.rank > 1 else 2],
    ids=["list", "array", "function"],
)
def test_scale_rate_equals_a_rate_for_each_tensor(factors):
    weights = end_of(fo.scale_rate(fo.build_adamw(0.1), factors))
    assert_close(weights[::2], end_of(fo.build_adamw(0.05))[::2])
    assert_close(weights[1::2], end_of(fo.build_adamw(0.2))[1::2])


def test_scale_rate_keeps_its_places_when_a_gradient_is_none():
    optimizer = fo.scale_rate(fo.build_sgdm(1.0), {"a": 5, "b": 0, "c": 3})
    weights = descend(optimizer, dict.fromkeys("abc", ONE), [{"a": None, "b": ONE, "c": ONE}])[1]
    assert weights == {"a": 1, "b": 1, "c": -2}


def test_each_side_of_a_partition_steps_as_it_would_alone():
    sides = [
        fo.freeze(fo.build_adamw(0.1, global_clipnorm=1.0), [False, True]),
        fo.build_dog(1.0, 0.1),
        fo.accumulate(fo.build_sgdm(0.1, 0.5), 2),
    ]
    weights = end_of(fo.partition("matrices", sides[0], fo.partition([True, False], *sides[1:])))
    for side, positions in zip(sides, ([0, 2], [1], [3]), strict=True):
        assert_close([weights[i] for i in positions], end_of(side, positions=positions))


def test_partition_changes_nothing_about_when_gradients_are_clipped():
    clipped = fo.build_adamw(0.1, clipnorm=0.1)
    split = fo.partition("matrices", clipped, clipped)
    assert_close(end_of(fo.proximal(split, 5.0)), end_of(fo.proximal(clipped, 5.0)))


def test_side_without_tensors_is_pointed_out(caplog):
    end_of(fo.partition(lambda spec: False, fo.build_adam(), fo.build_dog()), STEPS[:1])
    assert caplog.text.count("leaves adam no tensor") == 1 and "dog" not in caplog.text


def test_accumulate_never_inflates_the_mean_of_a_tensor_that_missed_a_step():
    gradients = [[ONE, ONE], [None, ONE], [ONE, ONE], [ONE, ONE], [None, ONE], [ONE, ONE]]
    weights = descend(fo.accumulate(fo.build_sgdm(1.0), 2), [ONE, ONE], gradients)[1]
    assert weights == [1 - 1 - 0.5, 1 - 3]


def test_partition_shows_and_sets_the_hparams_of_both_sides():
    def build(first, second):
        return fo.partition("vectors", fo.build_adam(first), fo.build_adam(second))

    optimizer, rates = build(1, 1), {"learning_rate": 0.1, "otherwise_learning_rate": 0.3}
    state = optimizer.set_hparams(optimizer.initialize(specs(WEIGHTS)), rates)
    assert_identical(descend(optimizer, WEIGHTS, STEPS, state=state)[1], end_of(build(0.1, 0.3)))


def test_own_wrappers_apply_in_the_order_of_wrapping_and_keep_it_in_a_config():
    double, shift = fo.register(Double), fo.register(Shift)
    plain = fo.build_sgdm(1.0)
    for optimizer, step in ((double(shift(plain)), 3), (shift(double(plain)), 4)):
        config = json.loads(json.dumps(optimizer.get_config(), sort_keys=True))
        for each in (optimizer, fo.from_config(config)):
            assert descend(each, ONE, [ONE])[1] == 1 - step
    del config["wrappers"]
    with pytest.raises(fo.InputError, match=r"In which order do double.* shift apply"):
        fo.from_config(config)


def test_average_is_of_the_weights_that_reach_it():
    plain = fo.build_sgdm(1.0)
    outside = fo.average_weights(fo.lookahead(plain, 1, 0.5), 0.5)
    inside = fo.lookahead(fo.average_weights(plain, 0.5), 1, 0.5)
    for optimizer, average in ((outside, 0.75), (inside, 0.5)):
        state, weight = descend(optimizer, ONE, [ONE])
        assert (weight, optimizer.evaluation_weights(state, weight)) == (0.5, average)
    # TFF loads a saved state by position, so both keep the layout that it has always had.
    assert list(inside.initialize(())) == list(outside.initialize(()))


def test_accumulate_slows_only_the_wrappers_inside_it():
    plain = fo.build_sgdm(1.0)
    outside, inside = (
        fo.accumulate(fo.lookahead(plain, 2, 0.5), 2),
        fo.lookahead(fo.accumulate(plain, 2), 2, 0.5),
    )
    for optimizer, expected in ((outside, 0), (inside, 0.5)):
        assert descend(fo.from_config(optimizer.get_config()), ONE, [ONE] * 2)[1] == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda adam: fo.accumulate(adam, 0), "`steps` must be"),
        (lambda adam: fo.accumulate(adam, 2.5), "`steps` must be"),
        (lambda adam: fo.scale_rate(adam, 0.5), "a number per tensor"),
        (lambda adam: fo.scale_rate(adam, [1, -1, 1, 1]), "`factors` must be"),
        (lambda adam: fo.scale_rate(adam, [1, 1]), "2 entries but there are 4"),
        (lambda adam: fo.scale_rate(adam, dict.fromkeys("abcd", 1)), "their structure"),
        (lambda adam: fo.scale_rate(adam, lambda spec: None), "`factors` must be"),
        (lambda adam: fo.partition([True], adam, adam), "1 entries"),
        (lambda adam: fo.partition("kernels", adam, adam), "matrices"),
        (lambda adam: fo.cautious(fo.build_schedule_free_adamw()), "its own average"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(fo.InputError, match=message):
        end_of(call(fo.build_adam()), STEPS[:1])
