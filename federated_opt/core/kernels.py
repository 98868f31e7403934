"""Runs a rule's per-tensor maths over many tensors, quickly.

Large tensors go through XLA, which fuses a rule's passes over memory. Small tensors of one shape
are stacked and updated together, since their cost is the number of operations. The rest run as
plain operations.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from federated_opt.core.rule import Namespace, Rule, Wrapper, bind

_SMALL = 4096  # Elements. Up to here, copying into a stack is cheaper than a call per tensor.
_FEWEST_STACKED = 4
_WORTH_COMPILING = 16384  # Elements in a call. Below this, launching XLA costs more than it saves.
_MOST_COMPILED = 12  # Shapes. Each takes about 0.1 s to compile, so only the heaviest are.

Slots = dict[str, tf.Tensor]


class Leaf(NamedTuple):
    """One weight with its gradient and slots, all in the dtype of the maths."""

    weight: tf.Tensor
    gradient: tf.Tensor
    slots: Slots


class Scalars(NamedTuple):
    """A step's scalars: the hyperparameters, and the coefficients of the rule and each wrapper."""

    hparams: Mapping[str, tf.Tensor]
    coefficients: Sequence[Mapping[str, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Maths:
    """A rule and its wrappers with only their options set, so that equal maths is traced once."""

    rule: Rule
    wrappers: tuple[Wrapper, ...]

    def __call__(self, leaf: Leaf, scalars: Scalars) -> tuple[tf.Tensor, Slots]:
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
        if all(part.elementwise for part in (self.rule, *self.wrappers)):
            return self(leaf, scalars)
        return tf.vectorized_map(lambda one: self(one, scalars), leaf, warn=False)


def update_all(
    maths: Maths, leaves: Mapping[int, Leaf], scalars: Scalars
) -> dict[int, tuple[tf.Tensor, Slots]]:
    """Returns the new weight and the changed slots of each leaf. All leaves share a dtype."""
    by_shape = collections.defaultdict(list)
    for index, leaf in leaves.items():
        by_shape[tuple(leaf.weight.shape)].append(index)
    sizes = {shape: tf.TensorShape(shape).num_elements() or 0 for shape in by_shape}
    heaviest = sorted(by_shape, key=lambda shape: -sizes[shape] * len(by_shape[shape]))
    compilable = all(part.compilable for part in (maths.rule, *maths.wrappers))

    results = {}
    for rank, shape in enumerate(heaviest):
        indices, size = by_shape[shape], sizes[shape]
        stacked = 0 < size <= _SMALL and len(indices) >= _FEWEST_STACKED
        update: Callable[..., Any] = maths.on_stack if stacked else maths
        elements = size * len(indices) if stacked else size
        if compilable and rank < _MOST_COMPILED and elements >= _WORTH_COMPILING:
            update = _compiled(maths, stacked, shape, len(indices) if stacked else 1)
        if stacked:
            stack = tf.nest.map_structure(lambda *t: tf.stack(t), *[leaves[i] for i in indices])
            weight, slots = update(stack, scalars)
            columns = {name: tf.unstack(slot) for name, slot in slots.items()}
            for row, (index, new) in enumerate(zip(indices, tf.unstack(weight), strict=True)):
                results[index] = new, {name: column[row] for name, column in columns.items()}
        else:
            results.update({index: update(leaves[index], scalars) for index in indices})
    return results


@functools.lru_cache(maxsize=256)
def _compiled(maths: Maths, stacked: bool, *shape: object) -> Callable[..., Any]:
    # A function per shape, because TensorFlow warns about one that is traced again and again.
    def update(leaf: Leaf, scalars: Scalars) -> tuple[tf.Tensor, Slots]:
        return (maths.on_stack if stacked else maths)(leaf, scalars)

    return tf.function(update, jit_compile=True, autograph=False)
