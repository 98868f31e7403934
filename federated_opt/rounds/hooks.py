"""Converts what goes into the methods of algorithms and aggregators, and checks what comes out."""

import enum
from collections.abc import Iterable, Mapping
from typing import TypeVar

import tensorflow as tf

from federated_opt.core import declarations, structures
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Nest, RoundPart, Weights
from federated_opt.rounds.task import Gradient

_Part = TypeVar("_Part", bound=RoundPart)
_Structure = TypeVar("_Structure")


class Noise(enum.IntEnum):
    """Keeps the seeds of a run's phases apart. Renumbering them would change results."""

    # These are negative because random layers pair a client's seed with 0, 1, 2, ...
    FIRST_STATE = -1
    CLIENT = -2
    STEP = -3
    SERVER = -4
    SURVEY = -5
    RATE = -6


def client_dtype(weights: Iterable[tf.Tensor]) -> tf.DType:
    """Returns the one float dtype in which a client's methods work."""
    return tf.float64 if any(weight.dtype == tf.float64 for weight in weights) else tf.float32


def floats_as(dtype: tf.DType, structure: _Structure) -> _Structure:
    """Casts the floats in a structure of tensors."""
    return tf.nest.map_structure(
        lambda tensor: tf.cast(tensor, dtype) if tensor.dtype.is_floating else tensor, structure
    )


def filled(gradient: Gradient, weights: Weights) -> Weights:
    """Returns a gradient as an algorithm sees it: in one dtype, with zeros in place of `None`."""
    pairs = zip(gradient, weights, strict=True)
    dense = tuple(tf.zeros_like(weight) if part is None else part for part, weight in pairs)
    return floats_as(client_dtype(weights), dense)


def bound(part: _Part, hparams: Mapping[str, tf.Tensor], dtype: tf.DType) -> _Part:
    """Returns the part with its hyperparameters as this round's tensors."""
    return declarations.bind(part, floats_as(dtype, hparams))


def as_tensors(part: RoundPart, what: str, value: Nest) -> Nest:
    """Returns a structure that a part made with tensors for leaves, or refuses it."""
    try:
        tensors = tf.nest.map_structure(tf.convert_to_tensor, value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"In {part.name}, {what} must be tensors, alone or in tuples, lists and "
            f"dictionaries; found {value!r:.80}."
        ) from error
    for label, tensor in zip(structures.labels("", tensors), tf.nest.flatten(tensors), strict=True):
        if not tensor.shape.is_fully_defined():
            raise InputError(
                f"In {part.name}, {what}{label} has shape {tensor.shape}, but it must be the same "
                "for every client and round. Give it a fixed shape, or use `tf.ensure_shape`."
            )
    return tensors


def conform(part: RoundPart, what: str, value: object, like: _Structure) -> _Structure:
    """Returns a value that a part made in the structure and dtypes of `like`, or refuses it."""
    if value is like:
        return like
    found = dict(zip(structures.labels("", value), tf.nest.flatten(value), strict=True))
    wanted = dict(zip(structures.labels("", like), tf.nest.flatten(like), strict=True))
    if found.keys() != wanted.keys() or any(leaf is None for leaf in found.values()):
        raise InputError(
            f"In {part.name}, {what} must have the structure {_shapes(like)}, found "
            f"{_shapes(value)}."
        )
    tensors = []
    for label, model in wanted.items():
        tensor = tf.convert_to_tensor(found[label], dtype_hint=model.dtype)
        if not tensor.shape.is_compatible_with(model.shape):
            raise InputError(
                f"In {part.name}, {what}{label} must have shape {model.shape}, found "
                f"{tensor.shape}."
            )
        if tensor.dtype.is_floating and not model.dtype.is_floating:
            raise InputError(
                f"In {part.name}, {what}{label} began as {model.dtype.name}, so it cannot hold "
                "fractions. Start it as a float, such as 0.0."
            )
        if tensor.shape != model.shape:
            tensor = tf.ensure_shape(tensor, model.shape)
        tensors.append(tf.cast(tensor, model.dtype))
    return tf.nest.pack_sequence_as(like, tensors)


def all_finite(structure: Nest) -> tf.Tensor:
    """Returns whether no float is NaN or infinite, either of which would show in a sum."""
    distinct = {id(t): t for t in tf.nest.flatten(structure) if t.dtype.is_floating}
    sums = [tf.reduce_sum(tf.cast(t, structures.maths_dtype(t.dtype))) for t in distinct.values()]
    return tf.math.is_finite(tf.add_n([tf.cast(total, tf.float64) for total in sums]))


def _shapes(structure: Nest) -> str:
    shapes = tf.nest.map_structure(lambda leaf: getattr(leaf, "shape", leaf), structure)
    return f"{shapes!r:.200}".replace("TensorShape", "tensor")
