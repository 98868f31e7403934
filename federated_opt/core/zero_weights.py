"""Refuses an optimizer that TFF's Mime Lite would run wrongly.

That algorithm advances the optimizer's state with zeros in place of the weights, and discards the
state of the clients' own steps. Whether that matters is tried out, so it covers users' rules too.
"""

import collections
import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.declarations import bind, mask_fields
from federated_opt.core.errors import InputError, listing
from federated_opt.core.members import Member
from federated_opt.core.rule import OptimizerPart
from federated_opt.core.structures import maths_dtype
from federated_opt.core.wrapper import Wrapper

_State: TypeAlias = collections.OrderedDict[str, Any]
_Arrays: TypeAlias = list[np.ndarray]
_Initialize: TypeAlias = Callable[[Any], _State]
_Step: TypeAlias = Callable[[_State, Any, Any], tuple[_State, Any]]

# Schedules may start late. The last step is a multiple of most periods that a rule may have.
_STEPS_TAKEN = (0, 1, 2, 10, 100, 1000, 10_000, 90_090_000 - 1)
_LONGEST_AXIS = 16


def is_tffs_call() -> bool:
    """Returns whether the step being traced is the one that TFF gives zeros."""
    frame = None if tf.executing_eagerly() else inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "update_optimizer_state":
            return frame.f_globals["__name__"].startswith("tensorflow_federated.")
        frame = frame.f_back
    return False


def check(
    members: Sequence[Member[OptimizerPart]], initialize: _Initialize, step: _Step, weights: Any
) -> None:
    """Refuses an optimizer that gathers steps, or whose state depends on the weights."""
    for member in members:
        part = bind(member.part, {name: curve.level for name, curve in member.curves.items()})
        if isinstance(part, Wrapper) and tf.get_static_value(part.steps_per_update()) != 1:
            raise _refusal(f"discards the state of the clients' steps, which {part.name} needs")
    real = tf.nest.map_structure(lambda w: tf.TensorSpec(w.shape, maths_dtype(w.dtype)), weights)
    keys = _differing_keys(initialize, step, real, steps_taken=[0], tolerance=1e-5)
    # Only float64 tells a tiny weight decay from rounding, but a user's rule may not support it.
    with contextlib.suppress(TypeError, ValueError):
        small = _small_specs(members, weights)
        keys = keys or _differing_keys(initialize, step, small, _STEPS_TAKEN, tolerance=1e-12)
    if keys:
        slots = [f"`{k}` of {m.part.name}" for m in members for k in m.kept_keys if k in keys]
        raise _refusal(
            "advances the optimizer's state with all-zero weights, so it would compute the wrong "
            + listing(slots)
        )


def _refusal(reason: str) -> InputError:
    return InputError(
        f"TFF's Mime Lite {reason}. Choose another base optimizer, or use "
        "`fo.learning.build_process(..., algorithm=fo.algorithms.MimeLite())`, which passes the "
        "real weights, and says so if it cannot run an optimizer either."
    )


def _small_specs(members: Sequence[Member[OptimizerPart]], weights: Any) -> Any:
    """Returns float64 specs on which many steps are quick, unless a mask may read their sizes."""
    masks = [getattr(m.part, name) for m in members for name in mask_fields(m.part)]
    most = math.inf if any(map(callable, masks)) else _LONGEST_AXIS
    return tf.nest.map_structure(
        lambda w: tf.TensorSpec([min(size, most) for size in w.shape], tf.float64), weights
    )


def _differing_keys(
    initialize: _Initialize, step: _Step, specs: Any, steps_taken: Sequence[int], tolerance: float
) -> list[str]:
    """Returns the first entries of the state that differ between zeros and other weights."""
    with tf.Graph().as_default() as graph:
        graph.seed = 0  # A rule's noise is then the same in both sessions.
        initial = tf.nest.map_structure(tf.convert_to_tensor, initialize(specs))
        inputs = tf.nest.map_structure(
            lambda t: tf.compat.v1.placeholder(t.dtype, t.shape), (initial, specs, specs)
        )
        advanced = tf.nest.map_structure(tf.convert_to_tensor, step(*inputs)[0])

    def run(session: Any, *values: Any) -> _State:
        feeds = zip(tf.nest.flatten(inputs), tf.nest.flatten(values), strict=True)
        return session.run(advanced, dict(feeds))

    options = tf.compat.v1.ConfigProto()
    # Optimizing the graph would take longer than these few steps do.
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    with (
        tf.compat.v1.Session(graph=graph, config=options) as one,
        tf.compat.v1.Session(graph=graph, config=options) as other,
    ):
        state, _ = one.run(initial), other.run(initial)
        if state.get("learning_rate") == 0:  # TFF's scheduled form replaces the rate.
            state["learning_rate"] = 0.1
        for taken, weights, gradients in _trials(tf.nest.flatten(specs), steps_taken):
            state["step"] = taken
            try:
                real = run(one, state, weights, gradients)
                state = run(other, state, list(map(np.zeros_like, weights)), gradients)
            except tf.errors.InvalidArgumentError:  # A table of rates may end before this step.
                break
            if keys := [key for key in state if not _agree(state[key], real[key], tolerance)]:
                return keys
    return []


def _trials(
    specs: Sequence[tf.TensorSpec], steps_taken: Sequence[int]
) -> Iterator[tuple[int, _Arrays, _Arrays]]:
    """Yields counts of steps, with weights and gradients to try."""
    generator = np.random.default_rng(0)
    for taken in steps_taken:
        weights = [generator.normal(size=tuple(spec.shape)) for spec in specs]
        gradients = [generator.normal(size=tuple(spec.shape)) for spec in specs]
        yield taken, weights, gradients
        # Some rules, such as SGDP, use the weights only if they are orthogonal to the gradient.
        apart = [gradient * (w < 0) for gradient, w in zip(gradients, weights, strict=True)]
        yield taken, [np.maximum(w, 0) for w in weights], apart


def _agree(one: Any, other: Any, tolerance: float) -> bool:
    pairs = zip(tf.nest.flatten(one), tf.nest.flatten(other), strict=True)
    return all(np.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs)
