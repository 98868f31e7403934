"""Runs the update of one tensor over many tensors, quickly.

Small tensors are joined, unless a user wrote any of the maths. Heavy work goes through XLA, which
fuses a rule's passes over memory. The rest runs as plain operations.
"""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from federated_opt.core import batching, randomness
from federated_opt.core.batching import Bundle, Leaf, Slots
from federated_opt.core.cache import Cache
from federated_opt.core.declarations import bind, is_built_in
from federated_opt.core.errors import InputError
from federated_opt.core.rule import Namespace, Rule
from federated_opt.core.wrapper import Wrapper

# Below this many elements times passes over them, launching XLA costs more than fusing saves.
_WORTH_COMPILING = 1_000_000
_MOST_COMPILED = 12  # Each shape takes about 0.1 s to compile, so only the heaviest are compiled.
_COMPILED = Cache(256)

# A new weight, and those of its slots that changed.
_Updated: TypeAlias = tuple[tf.Tensor, Slots]


class Scalars(NamedTuple):
    """A step's scalars: the hyperparameters, and the coefficients of the rule and each wrapper."""

    hparams: Mapping[str, tf.Tensor]
    coefficients: Sequence[Mapping[str, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A rule and its wrappers with only their options set, so that equal maths is compiled once."""

    rule: Rule
    wrappers: tuple[Wrapper, ...]

    def update_all(
        self, leaves: Mapping[int, Leaf], scalars: Scalars, skippable: Sequence[str]
    ) -> tuple[dict[int, tf.Tensor], dict[str, dict[int, tf.Tensor]]]:
        """Returns the new weights and slots of leaves that share a dtype.

        Each hyperparameter in `skippable` is hidden from the rule while it is zero.
        """
        is_ours = all(is_built_in(type(part)) for part in (self.rule, *self.wrappers))
        bundles = batching.join(leaves, self._is_elementwise, joinable=is_ours)
        results = self._without_zeros(bundles, scalars, skippable)
        weights: dict[int, tf.Tensor] = {}
        slots: dict[str, dict[int, tf.Tensor]] = collections.defaultdict(dict)
        for bundle, (weight, new_slots) in zip(bundles, results, strict=True):
            weights.update(bundle.split(weight))
            for name, slot in new_slots.items():
                slots[name].update(bundle.split(slot))
        return weights, slots

    @property
    def _is_elementwise(self) -> bool:
        return all(part.elementwise for part in (self.rule, *self.wrappers))

    def _without_zeros(
        self, bundles: Sequence[Bundle], scalars: Scalars, skippable: Sequence[str]
    ) -> list[_Updated]:
        """Branches on whether each of `skippable` is zero when the graph runs."""
        if not skippable:
            return self._update_bundles(bundles, scalars)
        name, *rest = skippable
        hidden = scalars._replace(hparams={n: v for n, v in scalars.hparams.items() if n != name})
        without, in_full = (
            functools.partial(self._without_zeros, bundles, s, rest) for s in (hidden, scalars)
        )
        if (known := tf.get_static_value(scalars.hparams[name])) is not None:
            return without() if known == 0 else in_full()
        return tf.cond(tf.equal(scalars.hparams[name], 0), without, in_full)

    def _update_bundles(self, bundles: Sequence[Bundle], scalars: Scalars) -> list[_Updated]:
        load: collections.Counter[tuple[int, ...]] = collections.Counter()
        if _may_use_xla() and all(part.compilable for part in (self.rule, *self.wrappers)):
            for bundle in bundles:
                load[tuple(bundle.leaf.weight.shape)] += _size(bundle)
        heaviest = dict(load.most_common(_MOST_COMPILED))

        results = []
        for bundle in bundles:
            update: Callable[..., _Updated]
            update = self._on_stack if bundle.kind == "stacked" else self._on_one
            shape = tuple(bundle.leaf.weight.shape)
            if shape in heaviest and _size(bundle) > batching.SMALL:
                key = self, bundle.kind, shape, tuple(scalars.hparams)
                update = _COMPILED.get(
                    key, functools.partial(self._compiled_if_heavy, update, bundle, scalars)
                )
            weight, changed = update(bundle.leaf, scalars)
            results.append((weight, {**bundle.leaf.slots, **changed}))
        return results

    def _compiled_if_heavy(
        self, update: Callable[..., _Updated], bundle: Bundle, scalars: Scalars
    ) -> Callable[..., _Updated]:
        skip = int(bundle.kind == "stacked")
        leaf = tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape[skip:], t.dtype), bundle.leaf)
        plain = tf.function(lambda *arguments: self._on_one(*arguments), autograph=False)
        with randomness.seeded(0, 0):  # This trace must not use up any of the run's seeds.
            graph = plain.get_concrete_function(leaf, scalars).graph
        passes = sum(
            op.outputs[0].shape == leaf.weight.shape
            for op in graph.get_operations()
            if op.outputs and op.type not in ("Placeholder", "Identity")
        )
        # A compiled function is used again, so it would repeat the seed that it was traced with.
        if _size(bundle) * passes < _WORTH_COMPILING or randomness.draws(graph):
            return update
        return tf.function(lambda *arguments: update(*arguments), jit_compile=True, autograph=False)

    def _on_one(self, leaf: Leaf, scalars: Scalars) -> _Updated:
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
            author = " or ".join(part.name for part in (self.rule, *self.wrappers))
            raise ValueError(f"{author} sets {sorted(undeclared)}, which `slots` omits.")
        return weight, {k: v for k, v in vars(slots).items() if v is not leaf.slots[k]}

    def _on_stack(self, leaf: Leaf, scalars: Scalars) -> _Updated:
        if self._is_elementwise:
            return self._on_one(leaf, scalars)
        return tf.vectorized_map(lambda one: self._on_one(one, scalars), leaf, warn=False)


def _size(bundle: Bundle) -> int:
    return bundle.leaf.weight.shape.num_elements() or 0


def _may_use_xla() -> bool:
    value = os.environ.get("FEDOPT_XLA") or "1"
    if value not in ("0", "1"):
        raise InputError(f"FEDOPT_XLA must be 0 (off) or 1 (on), found {value!r}.")
    return value == "1"
