"""Arranges a rule and its wrappers as layers, with clipping and partitions among them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from federated_opt.core import clipping, masks
from federated_opt.core.layer import Entries, Layer, Tensors, Work
from federated_opt.core.members import Member, Place
from federated_opt.core.rule import Rule, overrides_method
from federated_opt.core.rule_layer import RuleLayer, sees_whole_model
from federated_opt.core.wrapper import Wrapper
from federated_opt.core.wrapper_layer import WrapperLayer


class Split(Wrapper):
    """A wrapper that leaves some tensors to a second optimizer, `otherwise`."""

    mask: masks.Mask = masks.field()
    otherwise: Any = dataclasses.field()


def arrange(rule: Rule, wrappers: Sequence[Wrapper], place: Place) -> Layer:
    """Returns the outermost layer, for wrappers that are listed from the innermost on."""
    return _ClippingLayer(*_unclipped(rule, wrappers, place))


def _unclipped(
    rule: Rule, wrappers: Sequence[Wrapper], place: Place
) -> tuple[list[Member[Rule]], Layer]:
    """Returns the rules whose clipping is still to come before a layer, and that layer."""
    if not any(wrapper.precedes_clipping or isinstance(wrapper, Split) for wrapper in wrappers):
        return [Member(rule, place)], _without_clipping(rule, wrappers, place)
    *inner, outer = wrappers
    if outer.precedes_clipping:
        return [], WrapperLayer(outer, place, arrange(rule, inner, place))
    if not isinstance(outer, Split):
        clippers, layer = _unclipped(rule, inner, place)
        return clippers, WrapperLayer(outer, place, layer)
    chosen, rest = place.side(outer.mask, True), place.side(outer.mask, False)
    clippers, layer = _unclipped(rule, inner, chosen)
    other_clippers, other_layer = _unclipped(outer.otherwise.rule, outer.otherwise.wrappers, rest)
    sides = (chosen, layer), (rest, other_layer)
    return [*clippers, *other_clippers], _SplitLayer(Member(outer, place), *sides)


def _without_clipping(rule: Rule, wrappers: Sequence[Wrapper], place: Place) -> Layer:
    needs_own_layer = sees_whole_model(rule) or any(
        overrides_method(wrapper, Wrapper, "around") for wrapper in wrappers
    )
    if not (wrappers and needs_own_layer):
        return RuleLayer(rule, wrappers, place)
    *inner, outer = wrappers
    return WrapperLayer(outer, place, _without_clipping(rule, inner, place))


class _ClippingLayer(Layer):
    def __init__(self, rules: Sequence[Member[Rule]], inner: Layer) -> None:
        self._rules, self._inner, self.members = rules, inner, inner.members

    def _step(self, state: Entries, work: Work) -> tuple[Entries, Tensors]:
        for rule in self._rules:
            limits = [name for name in clipping.KEYWORDS if name in rule.curves]
            if limits and (own := work.only(rule.place.positions(work.specs)).gradients):
                values = rule.values(state, work.time().clock, work.widest_dtype)
                clipped = clipping.clip(own, {name: values[name] for name in limits})
                work = dataclasses.replace(work, gradients={**work.gradients, **clipped})
        return self._inner.step(state, work)


class _SplitLayer(Layer):
    def __init__(self, split: Member[Split], *sides: tuple[Place, Layer]) -> None:
        self._sides = sides
        self.members = [*(member for _, layer in sides for member in layer.members), split]

    def _step(self, state: Entries, work: Work) -> tuple[Entries, Tensors]:
        changes: Entries = {}
        weights: Tensors = {}
        for place, layer in self._sides:
            own_changes, own_weights = layer.step(state, work.only(place.positions(work.specs)))
            changes.update(own_changes)
            weights.update(own_weights)
        return changes, weights
