"""`check_rule`: what TFF and the simulator need of an optimizer."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core import protocol, randomness, registry
from federated_opt.core.errors import InputError
from federated_opt.core.rule_optimizer import RuleOptimizer, State
from federated_opt.testing import checklist
from federated_opt.testing.checklist import require, require_close, require_finite

_SHAPES = ((), (5,), (4, 3), (3, 3, 2, 4))
_LARGE_SHAPE = (1000, 1000)
_STEPS = 3
_TOLERANCE = 1e-4

_Weights = list[tf.Tensor]


def check_rule(build: Callable[..., RuleOptimizer], **keywords: Any) -> None:
    """Checks an update rule against the contract of every built-in one. It takes some seconds.

    It cannot know your equations: compare a few steps with an independent computation as well.

    Args:
        build: The builder that `register` returned.
        **keywords: Its arguments. A `learning_rate` without a default is 0.01 unless it is given.

    Raises:
        AssertionError: With a line for each part of the contract that the rule breaks.
    """
    if hasattr(build, "wrapper"):
        raise InputError("To check a wrapper, pass `lambda: my_wrapper(fo.build_adam())`.")
    rule = getattr(build, "rule", None)
    rate = rule.declarations().get("learning_rate") if rule else None
    if rate is not None and rate.default is dataclasses.MISSING:
        keywords.setdefault("learning_rate", 0.01)
    optimizer = build(**keywords) if callable(build) else None
    if not isinstance(optimizer, RuleOptimizer):
        raise InputError(
            f"`check_rule` takes the builder that `register` returned, found {build!r:.80}."
        )
    checks = [
        _keeps_its_structure,
        _agrees_in_a_graph,
        _is_elementwise_if_it_says_so,
        _compiles,
        _follows_set_hparams,
        _uses_its_rate,
        _survives_zero_gradients,
        _descends,
        _has_a_config,
        *([_runs_in_tff] if protocol.HAS_TFF else []),
    ]
    # With noise that does not repeat, every comparison would fail too.
    checklist.run(optimizer.rule.name, optimizer, [_has_seeded_noise])
    checklist.run(optimizer.rule.name, optimizer, checks)


def _keeps_its_structure(optimizer: RuleOptimizer) -> None:
    """Weights and state must keep their shapes and dtypes, in any float dtype."""
    for dtype in (tf.float32, tf.float64, tf.float16):
        weights = _tensors(_SHAPES, dtype=dtype)
        before = _specs((optimizer.initialize(_specs(weights)), weights))
        require(_specs(_descend(optimizer, weights)) == before, f"They change in {dtype.name}.")


def _agrees_in_a_graph(optimizer: RuleOptimizer) -> None:
    """A step in `tf.function` must equal an eager one, so tensors cannot steer Python's `if`."""
    weights = _tensors(_SHAPES)
    in_graph = tf.function(lambda: _descend(optimizer, weights), autograph=False)()
    require_close(in_graph, _descend(optimizer, weights), _TOLERANCE)


def _is_elementwise_if_it_says_so(optimizer: RuleOptimizer) -> None:
    """`elementwise = True` must be true."""
    # Clipping and masks act on whole tensors, and they are not the rule's own maths.
    rule = dataclasses.replace(optimizer.rule, clipnorm=None, weight_decay_mask=None)
    if not rule.elementwise or randomness.draws(_graph(bare := RuleOptimizer(rule))):
        return

    def joined(tensors: _Weights) -> _Weights:
        return [tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)]

    weights, *gradients = (_tensors(_SHAPES, seed) for seed in range(_STEPS + 1))
    _, together = _descend(bare, joined(weights), list(map(joined, gradients)))
    require_close(together, joined(_descend(bare, weights, gradients)[1]), _TOLERANCE)


def _compiles(optimizer: RuleOptimizer) -> None:
    """Large tensors must work, which XLA compiles unless the rule sets `compilable = False`."""
    weights = _tensors([_LARGE_SHAPE])
    require_finite(tf.function(lambda: _descend(optimizer, weights, [weights]), autograph=False)())


def _follows_set_hparams(optimizer: RuleOptimizer) -> None:
    """`set_hparams` must have the effect of building with that value."""
    weights = _tensors(_SHAPES)
    for name, declared in optimizer.rule.declarations().items():
        value = getattr(optimizer.rule, name)
        if not isinstance(value, int | float) or declared.valid.integer:
            continue
        if (other := value * 0.75 or 0.25) in declared.valid:
            change: dict[str, Any] = {name: other}
            rule = dataclasses.replace(optimizer.rule, **change)
            state = optimizer.set_hparams(optimizer.initialize(_specs(weights)), change)
            rebuilt = _descend(RuleOptimizer(rule, optimizer.wrappers), weights)
            require_close(_descend(optimizer, weights, state=state), rebuilt, _TOLERANCE)


def _uses_its_rate(optimizer: RuleOptimizer) -> None:
    """Another `learning_rate` must give other weights."""
    weights = _tensors(_SHAPES)
    state = optimizer.initialize(_specs(weights))
    if rate := optimizer.get_hparams(state).get("learning_rate"):
        halved = optimizer.set_hparams(state, {"learning_rate": rate / 2})
        results = [_descend(optimizer, weights, state=start)[1] for start in (state, halved)]
        require(not all(map(np.array_equal, *results)), "Half the rate changes nothing.")


def _survives_zero_gradients(optimizer: RuleOptimizer) -> None:
    """Gradients and weights that are all zero must give finite results."""
    zeros = [tf.zeros(shape) for shape in _SHAPES]
    require_finite(_descend(optimizer, _tensors(_SHAPES), [zeros, zeros]))
    require_finite(_descend(optimizer, zeros, [zeros, _tensors(_SHAPES)]))


def _descends(optimizer: RuleOptimizer) -> None:
    """Thirty steps on `|w|**2 / 2` must lower it, with the learning rate that was given."""
    weights = first = _tensors([(5,), (4, 3)])
    state = optimizer.initialize(_specs(weights))
    with randomness.seeded(0, 0):
        for _ in range(30):
            state, weights = optimizer.next(state, weights, weights)
    before, after = (float(tf.linalg.global_norm(w)) ** 2 / 2 for w in (first, weights))
    require(after < before, f"It went from {before:.4g} to {after:.4g}.")


def _has_a_config(optimizer: RuleOptimizer) -> None:
    """Its config must pass through JSON and build the same optimizer."""
    config = json.loads(json.dumps(optimizer.get_config()))
    rebuilt, weights = registry.build_from(type(optimizer.rule), config), _tensors(_SHAPES)
    require_close(_descend(rebuilt, weights), _descend(optimizer, weights), 0)


def _has_seeded_noise(optimizer: RuleOptimizer) -> None:
    """Noise must come from `tf.random.stateless_*` with `fo.random_seed()`."""
    try:
        graphs = _graph(optimizer), _graph(optimizer)
    except Exception:
        return  # Another check says why the rule cannot be traced.
    source = randomness.unseeded_source(*graphs)
    require(source is None, f"It comes from {source}.")


def _runs_in_tff(optimizer: RuleOptimizer) -> None:
    """TFF must be able to type its state, and that type must not change with a step."""
    tff = protocol.require_tff("This check")
    specs = tuple(tf.TensorSpec(shape) for shape in _SHAPES)
    state = tff.tensorflow.computation(lambda: optimizer.initialize(specs)).type_signature.result
    weights = tff.types.tensorflow_to_type(specs)
    step = tff.tensorflow.computation(lambda s, w: optimizer.next(s, w, w)[0], state, weights)
    require(state.is_equivalent_to(step.type_signature.result), "The type changes.")


def _descend(
    optimizer: RuleOptimizer,
    weights: _Weights,
    gradients: Sequence[Sequence[tf.Tensor | None]] | None = None,
    state: State | None = None,
) -> tuple[State, _Weights]:
    if gradients is None:
        shapes = [weight.shape for weight in weights]
        gradients = [_tensors(shapes, seed, weights[0].dtype) for seed in range(1, _STEPS + 1)]
    with randomness.seeded(0, 0):
        current: State = state or optimizer.initialize(_specs(weights))
        for gradient in gradients:
            current, weights = optimizer.next(current, weights, gradient)
    return current, weights


def _graph(optimizer: RuleOptimizer) -> tf.Graph:
    specs = _specs(_tensors(_SHAPES))
    step = tf.function(lambda weights: _descend(optimizer, weights, [weights]), autograph=False)
    return step.get_concrete_function(specs).graph


def _tensors(shapes: Sequence[Any], seed: int = 0, dtype: tf.DType = tf.float32) -> _Weights:
    generator = np.random.default_rng(seed)
    return [tf.constant(generator.standard_normal(tuple(shape)), dtype) for shape in shapes]


def _specs(structure: Any) -> Any:
    return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), structure)
