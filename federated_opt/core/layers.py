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

    precedes_clipping = True

    mask: masks.Mask = masks.field()
    otherwise: Any = dataclasses.field()


def arrange(rule: Rule, wrappers: Sequence[Wrapper], place: Place) -> Layer:
    """Returns the outermost layer, for wrappers that are listed from the innermost on."""
    if not any(wrapper.precedes_clipping for wrapper in wrappers):
        return _ClippingLayer(Member(rule, place), _without_clipping(rule, wrappers, place))
    *inner, outer = wrappers
    if not isinstance(outer, Split):
        return WrapperLayer(outer, place, arrange(rule, inner, place))
    chosen, rest = place.side(outer.mask, True), place.side(outer.mask, False)
    return _SplitLayer(
        Member(outer, place),
        (chosen, arrange(rule, inner, chosen)),
        (rest, arrange(outer.otherwise.rule, outer.otherwise.wrappers, rest)),
    )


def _without_clipping(rule: Rule, wrappers: Sequence[Wrapper], place: Place) -> Layer:
    needs_own_layer = sees_whole_model(rule) or any(
        overrides_method(wrapper, Wrapper, "around") for wrapper in wrappers
    )
    if not (wrappers and needs_own_layer):
        return RuleLayer(rule, wrappers, place)
    *inner, outer = wrappers
    return WrapperLayer(outer, place, _without_clipping(rule, inner, place))


class _ClippingLayer(Layer):
    def __init__(self, rule: Member[Rule], inner: Layer) -> None:
        self._rule, self._inner, self.members = rule, inner, inner.members

    def _step(self, state: Entries, work: Work) -> tuple[Entries, Tensors]:
        if limits := [name for name in clipping.KEYWORDS if name in self._rule.curves]:
            values = self._rule.values(state, work.time().clock, work.widest_dtype)
            clipped = clipping.clip(work.gradients, {name: values[name] for name in limits})
            work = dataclasses.replace(work, gradients=clipped)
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
