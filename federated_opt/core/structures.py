"""Flattens weights, gradients and slots, and names the tensor that does not match."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from federated_opt.core.errors import InputError


def maths_dtype(dtype: Any) -> tf.DType:
    """Returns the dtype of the arithmetic and the slots for a weight of this dtype."""
    return tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32


def flatten_weights(weights: Any) -> list[tf.Tensor]:
    """Returns the values of the weights, in `tf.nest.flatten` order."""
    return [tf.convert_to_tensor(weight) for weight in tf.nest.flatten(weights)]


def labels(root: str, structure: Any) -> list[str]:
    """Returns a label such as `weights['dense'][0]` for every leaf."""
    paths = tf.__internal__.nest.yield_flat_paths(structure)
    return [root + "".join(f"[{key!r}]" for key in path) for path in paths]


def names(structure: Any) -> list[str]:
    """Returns the place of every leaf in a structure, such as `['dense'][0]`."""
    return labels("", structure)


def flatten_gradients(
    gradients: Any, weights: Any, flat_weights: Sequence[tf.Tensor]
) -> list[tf.Tensor | None]:
    """Returns a dense gradient or `None` for each weight. Lists and tuples count as alike."""
    paths, gradient_paths = labels("", weights), labels("", gradients)
    if set(paths) != set(gradient_paths):
        missing = [f"weights{p} has no gradient" for p in paths if p not in gradient_paths]
        extra = [f"gradients{p} has no weight" for p in gradient_paths if p not in paths]
        raise InputError(
            f"Weights and gradients differ in structure: {'; '.join(missing[:1] + extra[:1])}. "
            "Pass them in the same structure, with None for a weight that has no gradient."
        )
    by_path = dict(zip(gradient_paths, tf.nest.flatten(gradients), strict=True))
    return [_dense(path, by_path[path], w) for path, w in zip(paths, flat_weights, strict=True)]


def _dense(path: str, gradient: Any, weight: tf.Tensor) -> tf.Tensor | None:
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        rows = weight.shape[0] if weight.shape.rank else 0
        if gradient.dense_shape is not None:
            rows = tf.convert_to_tensor(gradient.dense_shape)[0]
        gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    gradient = tf.convert_to_tensor(gradient, dtype_hint=weight.dtype)
    if gradient.dtype != weight.dtype or not gradient.shape.is_compatible_with(weight.shape):
        raise InputError(
            f"gradients{path} is {_describe(gradient)} but weights{path} is {_describe(weight)}. "
            "A gradient needs the shape and dtype of its weight."
        )
    if not weight.dtype.is_floating:
        raise InputError(f"weights{path} is {_describe(weight)}; only floats can be optimized.")
    return gradient if gradient.shape == weight.shape else tf.ensure_shape(gradient, weight.shape)


def read_slot(
    name: str, slot: Any, expected: Mapping[int, tf.TensorSpec], weights: Any
) -> dict[int, tf.Tensor]:
    """Returns a slot's tensors by their weights' positions, checked against the specs there."""
    fix = "Initialize the state with the specs of these weights."
    tensors = [tf.convert_to_tensor(tensor) for tensor in slot]
    if len(tensors) < len(expected):
        label = labels("weights", weights)[list(expected)[len(tensors)]]
        raise InputError(f"state[{name!r}] has no tensor for {label}. {fix}")
    if len(tensors) > len(expected):
        raise InputError(f"state[{name!r}][{len(expected)}] has no weight. {fix}")
    for index, (position, spec) in enumerate(expected.items()):
        if not spec.is_compatible_with(tensors[index]):
            raise InputError(
                f"state[{name!r}][{index}] is {_describe(tensors[index])} but "
                f"{labels('weights', weights)[position]} needs {_describe(spec)}. {fix}"
            )
    return dict(zip(expected, tensors, strict=True))


def _describe(tensor: tf.Tensor | tf.TensorSpec) -> str:
    return f"{tensor.dtype.name} of shape {tensor.shape}"
