"""Joins small tensors, whose cost is the count of operations, so one call updates many."""

import collections
from collections.abc import Mapping
from typing import Literal, NamedTuple

import tensorflow as tf

SMALL = 4096  # Up to this many elements, copying a tensor is cheaper than a call of its own.
_FEWEST_STACKED = 4
_FEWEST_CHAINED = 12

Slots = dict[str, tf.Tensor]


class Leaf(NamedTuple):
    """One weight with its gradient and slots, all in the dtype of the maths."""

    weight: tf.Tensor
    gradient: tf.Tensor
    slots: Slots


class Bundle(NamedTuple):
    """Leaves joined into one: alone, stacked along a new first axis, or flattened end to end."""

    kind: Literal["single", "stacked", "chained"]
    shapes: dict[int, tf.TensorShape]
    leaf: Leaf

    def split(self, tensor: tf.Tensor) -> dict[int, tf.Tensor]:
        """Returns each leaf's part of a tensor that is laid out like `leaf.weight`."""
        if self.kind == "chained":
            flat = tf.split(tensor, [shape.num_elements() for shape in self.shapes.values()])
            parts = map(_reshape, flat, self.shapes.values())
        else:
            parts = tf.unstack(tensor) if self.kind == "stacked" else [tensor]
        return dict(zip(self.shapes, parts, strict=True))


def join(leaves: Mapping[int, Leaf], elementwise: bool, joinable: bool) -> list[Bundle]:
    """Stacks small leaves of one shape and, for elementwise maths, chains the other small ones."""
    small = collections.defaultdict(list)
    for index, leaf in leaves.items():
        if joinable and 0 < (leaf.weight.shape.num_elements() or 0) <= SMALL:
            small[tuple(leaf.weight.shape)].append(index)
    stacks = [group for group in small.values() if len(group) >= _FEWEST_STACKED]
    loose = [index for group in small.values() if len(group) < _FEWEST_STACKED for index in group]
    chain = loose if elementwise and len(loose) >= _FEWEST_CHAINED else []

    def bundle(kind: Literal["single", "stacked", "chained"], indices: list[int]) -> Bundle:
        combine = {
            "single": lambda tensor: tensor,
            "stacked": lambda *tensors: tf.stack(tensors),
            "chained": lambda *tensors: tf.concat([_flat(tensor) for tensor in tensors], 0),
        }[kind]
        leaf = tf.nest.map_structure(combine, *[leaves[index] for index in indices])
        return Bundle(kind, {index: leaves[index].weight.shape for index in indices}, leaf)

    joined = set(chain).union(*stacks)
    bundles = [bundle("single", [index]) for index in leaves if index not in joined]
    bundles += [bundle("stacked", indices) for indices in stacks]
    return [*bundles, bundle("chained", chain)] if chain else bundles


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    return _reshape(tensor, tf.TensorShape([tensor.shape.num_elements()]))


def _reshape(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)
