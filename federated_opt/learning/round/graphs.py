"""Tracing that happens once."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

_Nest = TypeVar("_Nest")


def specs_of(structure: _Nest) -> _Nest:
    """Returns the `tf.TensorSpec` of every tensor in a structure."""
    return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), structure)


def stacked_specs_of(structure: _Nest) -> _Nest:
    """The same, with a first axis of any length."""
    return tf.nest.map_structure(lambda t: tf.TensorSpec([None, *t.shape], t.dtype), structure)


def trace(function: Callable[..., Any], *specs: Any) -> Any:
    """Returns the function as a concrete function, which cannot trace again."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def operation_types(graph: tf.Graph) -> set[str]:
    """Returns the kinds of operation in a graph, and in the loops and functions that it calls."""
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *inner)}


class FlatFunction:
    """Like `trace`, for calls from Python, where TensorFlow is slow to check nested arguments.

    Attributes:
        result: The specs of the function's result.
        traced: The concrete function, from a flat list of tensors to another.
    """

    def __init__(self, function: Callable[..., Any], *specs: Any) -> None:
        def on_leaves(*leaves: tf.Tensor) -> list[tf.Tensor]:
            result = function(*tf.nest.pack_sequence_as(specs, leaves))
            self.result = specs_of(result)
            return tf.nest.flatten(result)

        self.traced = trace(on_leaves, *tf.nest.flatten(specs))
        self._dtypes = [spec.dtype for spec in tf.nest.flatten(specs)]
        self._captured = list(self.traced.captured_inputs)

    def __call__(self, *arguments: Any) -> Any:
        return tf.nest.pack_sequence_as(self.result, self.on_leaves(tf.nest.flatten(arguments)))

    def on_leaves(self, leaves: Sequence[Any]) -> list[tf.Tensor]:
        """Runs the function from a flat list of tensors or arrays to another."""
        tensors = [
            leaf if isinstance(leaf, tf.Tensor) else tf.constant(leaf, dtype)
            for leaf, dtype in zip(leaves, self._dtypes, strict=True)
        ]
        # The public call spends longer on binding its arguments than a small round takes.
        return self.traced._call_flat(tensors, self._captured)

    def with_variables(self, handles: Mapping[int, tf.Tensor]) -> "FlatFunction":
        """Returns the same graph on other variables, given their handles by the old ones' `id`."""
        other = copy.copy(self)
        other._captured = [handles.get(id(tensor), tensor) for tensor in self._captured]
        return other
