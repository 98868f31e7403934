"""The update of one tensor: a rule, with its wrappers around it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from federated_opt.core.batching import Leaf, Slots
from federated_opt.core.declarations import bind, is_built_in, options_only
from federated_opt.core.rule import Namespace, Rule
from federated_opt.core.wrapper import Wrapper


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
        objection: Why the claim to be elementwise was rejected, if it was.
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

    @property
    def own_parts(self) -> list[Rule | Wrapper]:
        """The rule and the wrappers that a user wrote."""
        parts: list[Rule | Wrapper] = [self.rule, *self.wrappers]
        return [part for part in parts if not is_built_in(type(part))]

    @property
    def author(self) -> str:
        """Names the parts that a fault in this maths may come from."""
        return " or ".join(part.name for part in self.own_parts) or self.rule.name

    def on_one(self, leaf: Leaf, scalars: Scalars) -> tuple[tf.Tensor, Slots]:
        """Returns the new weight and those slots that changed."""
        slots = Namespace(**leaf.slots)
        rule_c, *wrapper_cs = [Namespace(**c) for c in scalars.coefficients]
        bound = [bind(wrapper, scalars.hparams) for wrapper in self.wrappers]
        wrappers = list(zip(bound, wrapper_cs, strict=True))
        gradient = leaf.gradient
        for wrapper, c in reversed(wrappers):
            gradient = wrapper.before(leaf.weight, gradient, slots, c)
        weight = bind(self.rule, scalars.hparams).update(leaf.weight, gradient, slots, rule_c)
        for wrapper, c in wrappers:
            weight = wrapper.after(leaf.weight, weight, slots, c)
        if undeclared := vars(slots).keys() - leaf.slots.keys():
            raise ValueError(f"{self.author} sets {sorted(undeclared)}, which `slots` omits.")
        return weight, {k: v for k, v in vars(slots).items() if v is not leaf.slots[k]}

    def on_stack(self, leaf: Leaf, scalars: Scalars) -> tuple[tf.Tensor, Slots]:
        """The same for tensors stacked along a new first axis."""
        if self.elementwise:
            return self.on_one(leaf, scalars)
        return tf.vectorized_map(lambda one: self.on_one(one, scalars), leaf, warn=False)
