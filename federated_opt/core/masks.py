"""Masks choose tensors by shape or position, since TFF drops variable names."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, check_names

# "matrices", "vectors", booleans in the structure of the weights, or a function of a TensorSpec.
Mask: TypeAlias = str | Sequence[object] | Mapping[Any, object] | Callable[[tf.TensorSpec], bool]

_NAMED: dict[str, Callable[[tf.TensorSpec], bool]] = {
    "matrices": lambda spec: spec.shape.rank >= 2,
    "vectors": lambda spec: spec.shape.rank < 2,
}


def field(default: Any = dataclasses.MISSING) -> Any:
    """Declares a field of a rule or wrapper that holds a mask, which is then checked."""
    return dataclasses.field(default=default, metadata={"mask": True})


def check(name: str, mask: Mask) -> Mask:
    """Returns `mask` with any structure of booleans flattened. Errors call it `name`."""
    if isinstance(mask, str):
        check_names(f"`{name}`", [mask], _NAMED)
    if isinstance(mask, str) or callable(mask):
        return mask
    flags = tf.nest.flatten(mask)
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise InputError(
            f'`{name}` must be "matrices", "vectors", one boolean per tensor or a function of a '
            f"`tf.TensorSpec`, found {mask!r}."
        )
    return tuple(bool(flag) for flag in flags)


def select(name: str, mask: Mask, weights: Sequence[tf.Tensor | tf.TensorSpec]) -> list[bool]:
    """Returns, for each of the flat `weights`, whether the checked mask `name` chooses it."""
    chooses = _NAMED[mask] if isinstance(mask, str) else mask
    if callable(chooses):
        return [bool(chooses(tf.TensorSpec(w.shape, w.dtype))) for w in weights]
    if len(chooses) != len(weights):
        raise InputError(
            f"`{name}` has {len(chooses)} entries but there are {len(weights)} weight tensors. "
            "Give one boolean per trainable tensor. Inside a partition, only that side's count."
        )
    return list(map(bool, chooses))
