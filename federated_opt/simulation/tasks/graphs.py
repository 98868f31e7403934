"""Tracing that happens once."""

from collections.abc import Callable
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
