"""Finds the layer that each weight of a model belongs to."""

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from federated_opt.algorithms import ModelWeight


def describe(
    variables: Sequence[Any], trainable: Collection[int], models: Sequence[Any], traced_pass: Any
) -> list[ModelWeight]:
    """Describes the variables, of which these Keras models or layers may own some."""
    # Inner layers are listed after those that hold them, so the innermost owner remains.
    layers = [layer for model in models for layer in model._flatten_layers()]
    owners = {id(weight): layer for layer in layers for weight in layer.weights}
    # A subclassed model may create its layers in any order, so the pass decides which is last.
    by_handle = {id(variable.handle): variable for variable in variables}
    used = [by_handle[id(h)] for h, _ in traced_pass.graph.captures if id(h) in by_handle]
    in_order = dict.fromkeys(id(owners[id(v)]) for v in used if id(v) in owners)
    numbers = {identity: number for number, identity in enumerate(in_order)}
    return [
        ModelWeight(
            name=getattr(variable, "path", variable.name),
            is_trainable=position in trainable,
            layer=numbers.get(id(owners.get(id(variable)))),
            is_batch_norm=isinstance(owners.get(id(variable)), tf.keras.layers.BatchNormalization),
        )
        for position, variable in enumerate(variables)
    ]
