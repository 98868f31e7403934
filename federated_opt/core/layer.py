"""A step runs through layers that each pass it on to the next, with the rule innermost."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from federated_opt.core.hparams import as_float64
from federated_opt.core.members import Member
from federated_opt.core.rule import Namespace, OptimizerPart, Time

# Tensors by the position of their weight among all weights.
Tensors: TypeAlias = dict[int, tf.Tensor]
# Some or all of a state, in which each slot is `Tensors`.
Entries: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Work:
    """What a layer is asked to do.

    Attributes:
        specs: Those of all weights.
        structure: All weights, as the caller has nested them.
        weights: The weights to update, in the dtype of the maths.
        gradients: One for each of `weights`.
        steps_taken: How many steps came before this one.
        clock: What schedules follow, or `None` for `steps_taken`.
        factors: For some of `weights`, what multiplies hyperparameters of the rule.
    """

    specs: Sequence[tf.TensorSpec]
    structure: Any
    weights: Tensors
    gradients: Tensors
    steps_taken: tf.Tensor
    clock: Any = None
    factors: Mapping[int, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def widest_dtype(self) -> tf.DType:
        """The dtype for maths on all tensors together."""
        return tf.float64 if any(spec.dtype == tf.float64 for spec in self.specs) else tf.float32

    def time(self) -> Time:
        """Returns the counters of this step."""
        clock = self.steps_taken if self.clock is None else self.clock
        return Time(tf.cast(self.steps_taken + 1, tf.float64), tf.cast(clock, tf.float64))

    def only(self, positions: Sequence[int]) -> "Work":
        """Returns the work on some of the weights."""
        kept = [i for i in positions if i in self.weights]
        return dataclasses.replace(
            self,
            weights={i: self.weights[i] for i in kept},
            gradients={i: self.gradients[i] for i in kept},
        )

    def with_factor(self, name: str, by_position: Mapping[int, Any]) -> "Work":
        """Returns the work with a hyperparameter multiplied further, for some of the weights."""
        factors = {i: dict(own) for i, own in self.factors.items()}
        for i, factor in by_position.items():
            own = factors.setdefault(i, {})
            own[name] = own[name] * factor if name in own else factor
        return dataclasses.replace(self, factors=factors)


class Layer(abc.ABC):
    """Part of a step.

    Attributes:
        members: The rules and wrappers of this layer and all inside it, in the state's order.
    """

    members: Sequence[Member[OptimizerPart]]

    def step(self, state: Entries, work: Work) -> tuple[Entries, Tensors]:
        """Returns the entries of the state that change, and the new weights."""
        return self._step(state, work) if work.weights else ({}, {})

    @abc.abstractmethod
    def _step(self, state: Entries, work: Work) -> tuple[Entries, Tensors]:
        """The same, for work on at least one weight."""


def assigned(part: OptimizerPart, slots: Namespace, keys: Mapping[str, str]) -> Entries:
    """Returns what a rule or wrapper has left in its slots, by the state's keys."""
    if undeclared := vars(slots).keys() - keys.keys():
        raise ValueError(
            f"{part.name} sets {sorted(undeclared)}, which `slots` or `model_slots` omits."
        )
    return {key: getattr(slots, name) for name, key in keys.items()}


def read_model_slots(member: Member[OptimizerPart], state: Entries) -> Namespace:
    """Returns a member's scalars, for it to assign to."""
    return Namespace(**{name: state[key] for name, key in member.model_slot_keys.items()})


def written_model_slots(member: Member[OptimizerPart], slots: Namespace) -> Entries:
    """Returns the entries for what `read_model_slots` gave out."""
    entries = assigned(member.part, slots, member.model_slot_keys)
    return {key: tf.ensure_shape(as_float64(value), ()) for key, value in entries.items()}
