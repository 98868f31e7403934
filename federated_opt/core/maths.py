"""The update of one tensor: a rule, with its wrappers around it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from federated_opt.core.batching import Leaf, Slots
from federated_opt.core.declarations import bind, options_only
from federated_opt.core.rule import Namespace, Rule, Wrapper


class Scalars(NamedTuple):
    """A step's scalars: the hyperparameters, and the coefficients of the rule and each wrapper."""

    hparams: Mapping[str, tf.Tensor]
    coefficients: Sequence[Mapping[str, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Maths:
    """A rule and its wrappers with only their options set, so that equal maths is traced once.

    Attributes:
        elementwise: Whether tensors of any shapes may be joined end to end.
        compilable: Whether XLA may run it.
        joinable: Whether tensors may be joined at all.
        objection: Why the rule's claim to be elementwise was rejected, if it was.
    """

    rule: Rule
    wrappers: tuple[Wrapper, ...]
    elementwise: bool
    compilable: bool
    joinable: bool = True
    objection: str | None = None

    @classmethod
    def of(cls, rule: Rule, wrappers: Sequence[Wrapper]) -> "Maths":
        """Takes the rule and the wrappers at their word."""
        parts = (rule, *wrappers)
        return cls(
            options_only(rule),
            tuple(map(options_only, wrappers)),
            elementwise=all(part.elementwise for part in parts),
            compilable=all(part.compilable for part in parts),
        )

    def on_one(self, leaf: Leaf, scalars: Scalars) -> tuple[tf.Tensor, Slots]:
        """Returns the new weight and those slots that changed."""
        slots = Namespace(**leaf.slots)
        rule_c, *wrapper_cs = [Namespace(**c) for c in scalars.coefficients]
        wrappers = [bind(wrapper, scalars.hparams) for wrapper in self.wrappers]
        gradient = leaf.gradient
        for wrapper in wrappers:
            gradient = wrapper.before(leaf.weight, gradient, slots)
        weight = bind(self.rule, scalars.hparams).update(leaf.weight, gradient, slots, rule_c)
        for wrapper, c in zip(wrappers, wrapper_cs, strict=True):
            weight = wrapper.after(weight, slots, c)
        if undeclared := vars(slots).keys() - leaf.slots.keys():
            raise ValueError(f"{self.rule.name} sets {sorted(undeclared)}, which `slots` omits.")
        return weight, {k: v for k, v in vars(slots).items() if v is not leaf.slots[k]}

    def on_stack(self, leaf: Leaf, scalars: Scalars) -> tuple[tf.Tensor, Slots]:
        """The same for tensors stacked along a new first axis."""
        if self.elementwise:
            return self.on_one(leaf, scalars)
        return tf.vectorized_map(lambda one: self.on_one(one, scalars), leaf, warn=False)
