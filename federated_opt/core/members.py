"""Where a rule or wrapper stands in an optimizer: its keys in the state, and its tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import tensorflow as tf

from federated_opt.core import curves, masks
from federated_opt.core.declarations import bind
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import widen
from federated_opt.core.rule import OptimizerPart

_Part = TypeVar("_Part", bound=OptimizerPart, covariant=True)


@dataclasses.dataclass(frozen=True)
class Place:
    """One side of any number of partitions.

    Attributes:
        prefix: What the keys in the state begin with.
        choices: Each partition's mask from the outermost on, and whether this is its chosen side.
    """

    prefix: str = ""
    choices: tuple[tuple[masks.Mask, bool], ...] = ()

    def side(self, mask: masks.Mask, is_chosen: bool) -> "Place":
        """Returns a side of one more partition."""
        prefix = self.prefix if is_chosen else self.prefix + "otherwise_"
        return Place(prefix, (*self.choices, (mask, is_chosen)))

    def positions(self, weights: Sequence[Any]) -> list[int]:
        """Returns which of all the weights, or their specs, are on this side."""
        positions = list(range(len(weights)))
        for mask, is_chosen in self.choices:
            flags = masks.select("mask", mask, [weights[i] for i in positions])
            positions = [i for i, flag in zip(positions, flags, strict=True) if flag == is_chosen]
        return positions

    def initial_positions(self, specs: Sequence[tf.TensorSpec]) -> list[int]:
        """The same, but no mask has to fit the specs that callers use to read hyperparameters."""
        try:
            return self.positions(specs)
        except InputError:
            if [spec.shape.rank for spec in specs] not in ([], [0]):
                raise
            return []


class Member(Generic[_Part]):
    """A rule or wrapper in its place.

    Attributes:
        curves: Its hyperparameters, by their own names.
        slot_keys: The key in the state for each of its slots.
        model_slot_keys: The same for its scalars.
    """

    def __init__(self, part: _Part, place: Place) -> None:
        self.part, self.place = part, place
        self.curves = curves.curves_of(part)
        self.slot_keys = {name: self.key(name) for name in part.slots()}
        self.model_slot_keys = {name: self.key(name) for name in part.model_slots()}

    def key(self, name: str) -> str:
        """Returns the key in the state for one of the part's names."""
        return self.place.prefix + name

    def values(self, state: Mapping[str, Any], clock: Any, dtype: tf.DType) -> dict[str, tf.Tensor]:
        """Returns each hyperparameter's float64 value at `clock`, for maths in `dtype`."""
        values = {}
        for name, curve in self.curves.items():
            stored = tf.convert_to_tensor(state[self.key(name)])
            if dtype == tf.float64 and stored.dtype == tf.float32:
                value = widen(stored, curve.level)
            else:
                value = tf.cast(stored, tf.float64)
            if curve.factor is not None:
                value *= curve.factor(tf.cast(clock, tf.float64))
            values[name] = value
        return values

    def bound(self, state: Mapping[str, Any], clock: Any, dtype: tf.DType) -> _Part:
        """Returns the part with its hyperparameters as tensors of `dtype`."""
        values = self.values(state, clock, dtype)
        return bind(self.part, {name: tf.cast(value, dtype) for name, value in values.items()})
