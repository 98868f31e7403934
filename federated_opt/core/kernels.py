"""Runs a rule's per-tensor maths over many tensors, quickly.

Small tensors are joined. Heavy work goes through XLA, which fuses a rule's passes over memory.
The rest runs as plain operations.
"""

import collections
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from federated_opt.core import batching, inspection
from federated_opt.core.batching import Batch, Leaf, Slots
from federated_opt.core.errors import InputError
from federated_opt.core.maths import Maths, Scalars

# Elements times passes over them. Below this, launching XLA costs more than fusing saves.
_WORTH_COMPILING = 1_000_000
_MOST_COMPILED = 12  # Shapes. Each takes about 0.1 s to compile, so only the heaviest are.
_PASSES: dict[Hashable, int] = {}


def update_all(
    maths: Maths, leaves: Mapping[int, Leaf], scalars: Scalars, skippable: Sequence[str]
) -> tuple[dict[int, tf.Tensor], dict[str, dict[int, tf.Tensor]]]:
    """Returns the new weights and slots of leaves that share a dtype.

    Each hyperparameter in `skippable` is hidden from the rule while it is zero.
    """
    if maths.own_parts:
        maths = inspection.verified(maths, leaves.values(), scalars, skippable)
    batches = batching.join(leaves, maths.elementwise, maths.joinable)

    def update(hidden: Sequence[str]) -> list[tuple[tf.Tensor, Slots]]:
        visible = {name: value for name, value in scalars.hparams.items() if name not in hidden}
        return _update_batches(maths, batches, scalars._replace(hparams=visible))

    results = _for_zeros({name: scalars.hparams[name] for name in skippable}, update)
    weights: dict[int, tf.Tensor] = {}
    slots: dict[str, dict[int, tf.Tensor]] = collections.defaultdict(dict)
    for batch, (weight, new_slots) in zip(batches, results, strict=True):
        weights.update(batch.split(weight))
        for name, slot in new_slots.items():
            slots[name].update(batch.split(slot))
    return weights, slots


def _for_zeros(values: Mapping[str, tf.Tensor], function: Callable[[list[str]], Any]) -> Any:
    """Calls `function` with the names of those values that are zero when the graph runs."""
    if not values:
        return function([])
    (name, value), *others = values.items()

    def branch(zeros: list[str]) -> Any:
        return _for_zeros(dict(others), lambda more: function(zeros + more))

    if (known := tf.get_static_value(value)) is not None:
        return branch([name] if known == 0 else [])
    return tf.cond(tf.equal(value, 0), lambda: branch([name]), lambda: branch([]))


def _update_batches(
    maths: Maths, batches: Sequence[Batch], scalars: Scalars
) -> list[tuple[tf.Tensor, Slots]]:
    load: collections.Counter[tuple[int, ...]] = collections.Counter()
    for batch in batches:
        load[tuple(batch.leaf.weight.shape)] += batch.leaf.weight.shape.num_elements() or 0
    heaviest = dict(load.most_common(_MOST_COMPILED)) if maths.compilable and _may_use_xla() else {}

    results = []
    for batch in batches:
        shape, stacked = batch.leaf.weight.shape, batch.kind == "stacked"
        update: Callable[..., Any] = maths.on_stack if stacked else maths.on_one
        size = shape.num_elements() or 0
        is_candidate = tuple(shape) in heaviest and size > batching.SMALL
        if is_candidate and size * _passes(maths, batch, scalars) >= _WORTH_COMPILING:
            update = _compiled(maths, stacked, tuple(shape))
        weight, changed = update(batch.leaf, scalars)
        results.append((weight, {**batch.leaf.slots, **changed}))
    return results


def _may_use_xla() -> bool:
    value = os.environ.get("FEDOPT_XLA") or "1"
    if value not in ("0", "1"):
        raise InputError(f"FEDOPT_XLA must be 0 (off) or 1 (on), found {value!r}.")
    return value == "1"


def _passes(maths: Maths, batch: Batch, scalars: Scalars) -> int:
    """Counts the operations of the plain maths that produce a whole tensor."""
    skip = int(batch.kind == "stacked")
    leaf = tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape[skip:], t.dtype), batch.leaf)
    key = maths, leaf.weight.shape.rank, tuple(scalars.hparams)
    if key not in _PASSES:
        plain = tf.function(lambda *arguments: maths.on_one(*arguments), autograph=False)
        operations = plain.get_concrete_function(leaf, scalars).graph.get_operations()
        work = [
            op for op in operations if op.outputs and op.type not in ("Placeholder", "Identity")
        ]
        _PASSES[key] = sum(op.outputs[0].shape == leaf.weight.shape for op in work)
    return _PASSES[key]


@functools.lru_cache(maxsize=256)
def _compiled(maths: Maths, stacked: bool, shape: tuple[int, ...]) -> Callable[..., Any]:
    # A function per shape, because TensorFlow warns about one that is traced again and again.
    def update(leaf: Leaf, scalars: Scalars) -> tuple[tf.Tensor, Slots]:
        return (maths.on_stack if stacked else maths.on_one)(leaf, scalars)

    return tf.function(update, jit_compile=True, autograph=False)
