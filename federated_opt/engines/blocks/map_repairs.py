"""Works around two weak spots of `tf.vectorized_map`, while a block is traced."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for.pfor import _pfor_converter_registry, _PforInput, wrap


@contextlib.contextmanager
def broadcasting_by_known_ranks() -> Iterator[None]:
    """Lines up the operands of an element-wise operation while tracing.

    TensorFlow 2.14 leaves that to about ten more operations for each operand. Building and folding
    those takes a third of the time that a block needs to start.
    """
    usual = _PforInput.expanddim_inputs_for_broadcast

    def line_up(call: Any) -> None:
        if any(operand.t.shape.rank is None for operand in call.inputs):
            usual(call)
            return
        own_ranks = [operand.t.shape.rank - operand.is_stacked for operand in call.inputs]
        for index, rank in enumerate(own_ranks):
            for _ in range(max(own_ranks) - rank if call.inputs[index].is_stacked else 0):
                call.inputs[index] = wrap(tf.expand_dims(call.inputs[index].t, 1), True)

    _PforInput.expanddim_inputs_for_broadcast = line_up
    try:
        yield
    finally:
        _PforInput.expanddim_inputs_for_broadcast = usual


@contextlib.contextmanager
def top_k_member_by_member() -> Iterator[None]:
    """Hides the vectorized `top_k` of current TensorFlow, which fails if members differ in `k`."""
    registry = _pfor_converter_registry
    hidden = {name: registry.pop(name) for name in ["TopKV2"] if name in registry}
    try:
        yield
    finally:
        registry.update(hidden)
