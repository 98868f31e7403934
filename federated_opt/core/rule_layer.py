"""The innermost layer: a rule, with the wrappers that can run in the same pass over a tensor."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from federated_opt.core import kernels, masks
from federated_opt.core.batching import Leaf
from federated_opt.core.declarations import bind
from federated_opt.core.hparams import as_float64
from federated_opt.core.layer import (
    Entries,
    Layer,
    Tensors,
    Work,
    read_model_slots,
    written_model_slots,
)
from federated_opt.core.maths import Maths, Scalars
from federated_opt.core.members import Member, Place
from federated_opt.core.rule import ModelTensor, Namespace, Rule, Time, overrides_method
from federated_opt.core.wrapper import Wrapper


class RuleLayer(Layer):
    """Updates together the tensors that share a dtype and their hyperparameters."""

    def __init__(self, rule: Rule, wrappers: Sequence[Wrapper], place: Place) -> None:
        self._rule = Member(rule, place)
        self.members = [self._rule, *(Member(wrapper, place) for wrapper in wrappers)]
        self._maths = Maths.of(rule, wrappers)
        self._slot_keys = {name: key for m in self.members for name, key in m.slot_keys.items()}
        self._skippable = [name for member in self.members for name in skipped_at_zero(member)]

    def _step(self, state: Entries, work: Work) -> tuple[Entries, Tensors]:
        time, work = work.time(), self._with_decay_mask(work)
        leaves = {
            i: Leaf(weight, work.gradients[i], {n: state[k][i] for n, k in self._slot_keys.items()})
            for i, weight in work.weights.items()
        }
        changes, of_model = self._model_coefficients(state, work, time, leaves)
        changes.update({key: dict(state[key]) for key in self._slot_keys.values()})

        groups: dict[Hashable, list[int]] = collections.defaultdict(list)
        for i, weight in work.weights.items():
            groups[weight.dtype, _hashable(work.factors.get(i, {}))].append(i)
        weights: Tensors = {}
        for group in groups.values():
            dtype = work.weights[group[0]].dtype
            values = _scaled(self._values(state, time, dtype), work.factors.get(group[0], {}))
            coefficients = [dict(bind(m.part, values).coefficients(time)) for m in self.members]
            coefficients[0].update(of_model)
            scalars = _cast(Scalars(values, coefficients), dtype)
            stepped, slots = kernels.update_all(
                self._maths, {i: leaves[i] for i in group}, scalars, self._skippable
            )
            weights.update(stepped)
            for name, slot in slots.items():
                changes[self._slot_keys[name]].update(slot)
        return changes, weights

    def _with_decay_mask(self, work: Work) -> Work:
        if (mask := self._rule.part.weight_decay_mask) is None:
            return work
        positions = self._rule.place.positions(work.specs)
        decays = masks.select("weight_decay_mask", mask, [work.specs[i] for i in positions])
        exempt = {i: 0 for i, decay in zip(positions, decays, strict=True) if not decay}
        return work.with_factor("weight_decay", exempt)

    def _values(self, state: Entries, time: Time, dtype: tf.DType) -> dict[str, tf.Tensor]:
        by_member = [member.values(state, time.clock, dtype) for member in self.members]
        return {name: value for values in by_member for name, value in values.items()}

    def _model_coefficients(
        self, state: Entries, work: Work, time: Time, leaves: Mapping[int, Leaf]
    ) -> tuple[Entries, Mapping[str, tf.Tensor]]:
        """Returns the rule's new scalars in the state, and those that it passes to `update`."""
        if not sees_whole_model(self._rule.part):
            return {}, {}
        values = self._values(state, time, work.widest_dtype)
        tensors = [
            ModelTensor(
                leaf.weight,
                leaf.gradient,
                Namespace(**leaf.slots),
                Namespace(**_scaled(values, work.factors.get(i, {}))),
            )
            for i, leaf in _cast(leaves, tf.float64).items()
        ]
        model_slots = read_model_slots(self._rule, state)
        coefficients = bind(self._rule.part, values).model_coefficients(time, model_slots, tensors)
        return written_model_slots(self._rule, model_slots), coefficients


def sees_whole_model(rule: Rule) -> bool:
    """Returns whether a tensor's update depends on the other tensors."""
    return overrides_method(rule, Rule, "model_coefficients")


def skipped_at_zero(member: Member[Any]) -> list[str]:
    """Returns the hyperparameters whose arithmetic is left out while they are zero."""
    # A schedule that passes through zero follows the full equations.
    return [
        name
        for name, declared in member.part.declarations().items()
        if declared.skip_at_zero and member.curves[name].factor is None
    ]


def _scaled(values: Mapping[str, tf.Tensor], factors: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    scaled = dict(values)
    for name in sorted(factors.keys() & values.keys()):
        # A zero that is known while tracing lets the rule leave its arithmetic out.
        is_zero = not tf.is_tensor(factors[name]) and factors[name] == 0
        scaled[name] = as_float64(0) if is_zero else values[name] * as_float64(factors[name])
    return scaled


def _hashable(factors: Mapping[str, Any]) -> Hashable:
    return frozenset((name, f.ref() if tf.is_tensor(f) else f) for name, f in factors.items())


def _cast(structure: Any, dtype: tf.DType) -> Any:
    return tf.nest.map_structure(lambda value: tf.cast(value, dtype), structure)
