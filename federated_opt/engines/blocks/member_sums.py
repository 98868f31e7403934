"""Makes a vectorized sum round the same for a member, wherever it stands in its block.

Eigen adds along a middle axis in an order that depends on the result's place in memory. Along the
last axis it does not, so the axes to add along are moved there.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for.pfor import _pfor_converter_registry, wrap


@contextlib.contextmanager
def in_a_fixed_order() -> Iterator[None]:
    """Replaces the forms that `tf.vectorized_map` gives to sums, and adds one that it lacks."""
    registry = _pfor_converter_registry
    usual = dict(registry)
    registry.update(
        Sum=functools.partial(_reduction, tf.reduce_sum, usual["Sum"]),
        Mean=functools.partial(_reduction, tf.reduce_mean, usual["Mean"]),
        BiasAddGrad=_bias_gradient,
        L2Loss=_half_sum_of_squares,
    )
    try:
        yield
    finally:
        del registry["L2Loss"]
        registry.update(usual)


def _reduction(reduce: Callable[..., tf.Tensor], usual: Callable[[Any], Any], call: Any) -> Any:
    stacked, axes = call.stacked_input(0), tf.get_static_value(call.op.inputs[1])
    rank = call.op.inputs[0].shape.rank
    if axes is None or not rank:
        return usual(call)
    added = sorted({1 + int(axis) % rank for axis in axes.flat})
    result = _along_last_axes(reduce, stacked, rank + 1, added)
    for axis in added if call.get_attr("keep_dims") else ():
        result = tf.expand_dims(result, axis)
    return wrap(result, True)


def _bias_gradient(call: Any) -> Any:
    """A `Dense` layer's bias runs along the last axis."""
    rank = call.op.inputs[0].shape.rank + 1
    added = list(range(1, rank - 1))
    return wrap(_along_last_axes(tf.reduce_sum, call.stacked_input(0), rank, added), True)


def _half_sum_of_squares(call: Any) -> Any:
    """L2 regularizers and `tf.linalg.global_norm` use this operation."""
    added = list(range(1, call.op.inputs[0].shape.rank + 1))
    return wrap(tf.reduce_sum(tf.square(call.stacked_input(0)), added) / 2, True)


def _along_last_axes(
    reduce: Callable[..., tf.Tensor], tensor: tf.Tensor, rank: int, added: list[int]
) -> tf.Tensor:
    kept = [axis for axis in range(rank) if axis not in added]
    if kept + added != list(range(rank)):
        tensor = tf.transpose(tensor, kept + added)
    return reduce(tensor, list(range(len(kept), rank)))
