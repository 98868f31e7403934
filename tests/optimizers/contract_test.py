"""What every optimizer gets from `RuleOptimizer`."""

import collections
import json

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.core.cache import Cache
from tests.helpers import assert_close, assert_identical, descend, random_tensors, specs
from tests.optimizers.table import BUILDERS

pytestmark = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
SHAPES = [(4, 3), (3,), ()]
WEIGHTS = random_tensors(SHAPES)
STEPS = [random_tensors(SHAPES, seed) for seed in (1, 2, 3)]


def signature(state):
    tensors = tf.nest.map_structure(tf.convert_to_tensor, state)
    return type(state), list(specs(tensors).items())


def rate_of(optimizer):
    return "scale" if optimizer.rule.name == "auto" else "learning_rate"


def test_state_is_flat_and_keeps_its_type(build):
    optimizer = build()
    assert isinstance(optimizer, fo.Optimizer) and optimizer in {optimizer}
    hparams = optimizer.get_hparams(optimizer.initialize(tf.TensorSpec((), tf.float32)))
    assert all(isinstance(value, np.generic) for value in hparams.values())
    assert hparams[rate_of(optimizer)].dtype == np.float32

    state = optimizer.initialize(specs(WEIGHTS))
    assert isinstance(state, collections.OrderedDict)
    assert list(state)[: len(hparams) + 1] == [*hparams, "step"]
    kept = list(state.values())[len(hparams) + 1 :]
    assert all(type(value) in (np.float64, tuple) for value in kept)
    before = tf.nest.map_structure(np.array, state)
    stepped, _ = optimizer.next(state, WEIGHTS, STEPS[0])
    changed = optimizer.set_hparams(state, {rate_of(optimizer): np.float64(0.5)})
    assert signature(state) == signature(stepped) == signature(changed)
    assert_identical(state, before)


def test_variables_are_read_and_never_assigned(build):
    variables = [tf.Variable(weight) for weight in WEIGHTS]
    assert_identical(descend(build(), variables, STEPS), descend(build(), WEIGHTS, STEPS))
    assert_identical(variables, WEIGHTS)


def test_set_hparams_equals_building_with_them(build):
    optimizer = build()
    state = optimizer.set_hparams(optimizer.initialize(specs(WEIGHTS)), {rate_of(optimizer): 0.2})
    assert_identical(
        descend(optimizer, WEIGHTS, STEPS, state=state), descend(build(0.2), WEIGHTS, STEPS)
    )


def test_nested_mixed_and_empty_weights(build):
    optimizer = build()
    dtypes = tf.float16, tf.bfloat16, tf.float32, tf.float64
    start, gradient = (tf.round(8 * t) / 8 for t in random_tensors([(2, 3)] * 2))

    def nested(tensor):
        half, brain, single, double = (tf.cast(tensor, dtype) for dtype in dtypes)
        return {"b": [half, (brain,)], "a": {"x": single, "none": ()}, "c": double}

    state, weights = descend(optimizer, nested(start), [nested(gradient)])
    tf.nest.assert_same_structure(weights, nested(start))
    assert specs(weights) == specs(nested(start))
    assert_identical(weights["b"], nested(weights["a"]["x"])["b"])
    assert_close(weights["c"], weights["a"]["x"], 1e-5)
    slots = [value for value in state.values() if isinstance(value, tuple)]
    assert {slot.dtype for slot in tf.nest.flatten(slots)} == {tf.float32, tf.float64}
    for empty in ((), [], {}):
        assert descend(optimizer, empty, [empty])[1] == empty


def test_none_gradient_leaves_weight_and_slots(build):
    optimizer = build()
    state, weights = descend(optimizer, WEIGHTS, STEPS)
    after, moved = optimizer.next(state, weights, [None, *STEPS[0][1:]])
    assert_identical(moved[0], weights[0])
    slots = [k for k, value in state.items() if isinstance(value, tuple) and "otherwise" not in k]
    assert_identical([after[name][0] for name in slots], [state[name][0] for name in slots])


def test_repeated_sparse_indices_add_up(build):
    sparse = tf.IndexedSlices(
        tf.constant([[1.0, 2, 3], [4, 5, 6], [1, 1, 1]]), tf.constant([2, 0, 2])
    )
    dense = tf.constant([[4.0, 5, 6], [0, 0, 0], [2, 3, 4], [0, 0, 0]])
    assert_identical(
        descend(build(), WEIGHTS[0], [sparse] * 2), descend(build(), WEIGHTS[0], [dense] * 2)
    )


def test_zero_gradients_and_weights_stay_finite_even_without_epsilon(build):
    optimizer, zeros = build(), [tf.zeros(shape) for shape in SHAPES]
    state = optimizer.initialize(specs(zeros))
    state = optimizer.set_hparams(state, {k: 0.0 for k in ("epsilon", "tau") if k in state})
    state, weights = descend(optimizer, zeros, [zeros] * 7, state=state)
    assert_identical(weights, zeros)
    assert all(np.isfinite(value).all() for value in tf.nest.flatten(state))


def test_stacked_chained_and_compiled_tensors_match_plain_maths(build, monkeypatch):
    shapes = [(3, 4)] * 4 + [(2, n) for n in range(1, 13)] + [(131, 140)]
    weights, *steps = (random_tensors(shapes, seed) for seed in range(3))
    steps[1] = [tf.zeros_like(g) if i % 2 else g for i, g in enumerate(steps[1])]
    monkeypatch.setattr("federated_opt.core.kernels._WORTH_COMPILING", 1)
    monkeypatch.setattr("federated_opt.core.kernels._COMPILED", Cache(1))
    quick = descend(build(), weights, steps)
    monkeypatch.setattr("federated_opt.core.batching.SMALL", 0)
    monkeypatch.setattr("federated_opt.core.kernels._MOST_COMPILED", 0)
    monkeypatch.setattr("federated_opt.toolkit.projection._LARGE", 10**9)
    assert_close(quick, descend(build(), weights, steps), 2e-5)


def test_config_survives_json(build):
    config = json.loads(json.dumps(build().get_config(), sort_keys=True))
    assert fo.from_config(config).get_config() == config
    assert_identical(
        descend(fo.from_config(config), WEIGHTS, STEPS), descend(build(), WEIGHTS, STEPS)
    )


def test_set_hparams_refuses_bad_values_and_names(build):
    optimizer = build()
    state = optimizer.initialize(())
    for name in optimizer.get_hparams(state):
        out_of_range = [1.0] if name in ("beta_1", "beta_2", "beta_2_decay") else [-1]
        for value in (*out_of_range, float("nan"), float("inf")):
            with pytest.raises(ValueError, match=rf"`{name}` must be .* in [\[(].*found {value}"):
                optimizer.set_hparams(state, {name: value})
    with pytest.raises(ValueError, match="Unknown hyperparameter 'step'"):
        optimizer.set_hparams(state, {"step": 3})
