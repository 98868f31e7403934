"""Where a rule or wrapper stands in an optimizer: its keys in the state, and its tensors."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import tensorflow as tf

from federated_opt.core import curves, masks
from federated_opt.core.declarations import bind
from federated_opt.core.hparams import as_float64, widen
from federated_opt.core.rule import Namespace, OptimizerPart
from federated_opt.core.structures import maths_dtype

_Part = TypeVar("_Part", bound=OptimizerPart, covariant=True)

# Tensors by the position of their weight among all weights.
Tensors: TypeAlias = dict[int, tf.Tensor]
# Some or all of a state, in which each slot is `Tensors`.
Entries: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Side:
    """One side of any number of partitions.

    Attributes:
        prefix: What its keys in the state begin with.
        choices: Each partition's mask from the outermost on, and whether this is its chosen side.
    """

    prefix: str = ""
    choices: tuple[tuple[masks.Mask, bool], ...] = ()

    def split(self, mask: masks.Mask) -> tuple["Side", "Side"]:
        """Returns the side that one more mask chooses, and the other side."""
        chosen = Side(self.prefix, (*self.choices, (mask, True)))
        return chosen, Side(self.prefix + "otherwise_", (*self.choices, (mask, False)))

    def among(self, weights: Sequence[tf.Tensor]) -> Tensors:
        """Returns those of all the weights, or of their specs, that are on this side."""
        own = dict(enumerate(weights))
        for mask, is_chosen in self.choices:
            flags = masks.select("mask", mask, list(own.values()))
            own = {i: own[i] for i, flag in zip(own, flags, strict=True) if flag == is_chosen}
        return own


class Member(Generic[_Part]):
    """A rule or wrapper on its side.

    Attributes:
        curves: Its hyperparameters, by their own names.
        slot_keys: The key in the state for each of its slots.
        model_slot_keys: The key for each of its scalars.
        kept_keys: Both kinds of key, which are those that a step may change.
        skipped_at_zero: The hyperparameters whose arithmetic is left out while they are zero.
    """

    def __init__(self, part: _Part, side: Side) -> None:
        self.part, self.side = part, side
        self.curves = curves.curves_of(part)
        self.slot_keys = {name: self.key(name) for name in part.slots()}
        self.model_slot_keys = {name: self.key(name) for name in part.model_slots()}
        self.kept_keys = [*self.slot_keys.values(), *self.model_slot_keys.values()]
        # A schedule that passes through zero follows the full equations.
        self.skipped_at_zero = [
            name
            for name, declared in part.declarations().items()
            if declared.skip_at_zero and self.curves[name].factor is None
        ]

    def key(self, name: str) -> str:
        """Returns the key in the state for one of the part's names."""
        return self.side.prefix + name

    def values(self, state: Entries, clock: tf.Tensor, dtype: tf.DType) -> dict[str, tf.Tensor]:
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

    def bound(self, state: Entries, clock: tf.Tensor, dtype: tf.DType) -> _Part:
        """Returns the part with its hyperparameters as tensors of `dtype`."""
        values = self.values(state, clock, dtype)
        return bind(self.part, {name: tf.cast(value, dtype) for name, value in values.items()})

    def slot_specs(self, name: str, weights: Tensors) -> dict[int, tf.TensorSpec]:
        """Returns the specs of one slot for these weights, or for their specs."""
        return {
            i: tf.TensorSpec(self.part.slot_shape(name, tuple(w.shape)), maths_dtype(w.dtype))
            for i, w in weights.items()
        }

    def start(self, state: Entries, weights: Tensors) -> dict[str, Tensors]:
        """Returns the first values of those slots that do not start at zero."""
        dtypes = dict.fromkeys(maths_dtype(weight.dtype) for weight in weights.values())
        bound = {dtype: self.bound(state, 0, dtype) for dtype in dtypes}
        slots: dict[str, Tensors] = collections.defaultdict(dict)
        for i, weight in weights.items():
            dtype = maths_dtype(weight.dtype)
            for name, slot in bound[dtype].start(tf.cast(weight, dtype)).items():
                slots[self.key(name)][i] = slot
        return slots

    def slots_of(self, state: Entries, position: int) -> Namespace:
        """Returns the slots of one weight, for the part to read and assign to."""
        return Namespace(**{name: state[key][position] for name, key in self.slot_keys.items()})

    def model_slots_of(self, state: Entries) -> Namespace:
        """Returns the part's scalars, for it to read and assign to."""
        return Namespace(**{name: state[key] for name, key in self.model_slot_keys.items()})

    def written(
        self, state: Entries, model_slots: Namespace, slots: Mapping[int, Namespace]
    ) -> Entries:
        """Returns the state with what the part has assigned to its scalars and slots."""
        undeclared = vars(model_slots).keys() - self.model_slot_keys.keys()
        undeclared.update(*(vars(own).keys() - self.slot_keys.keys() for own in slots.values()))
        if undeclared:
            raise ValueError(
                f"{self.part.name} sets {sorted(undeclared)}, which `slots` or `model_slots` omits."
            )
        state = dict(state)
        for name, key in self.model_slot_keys.items():
            state[key] = tf.ensure_shape(as_float64(getattr(model_slots, name)), ())
        for name, key in self.slot_keys.items():
            state[key] = {**state[key], **{i: getattr(own, name) for i, own in slots.items()}}
        return state
