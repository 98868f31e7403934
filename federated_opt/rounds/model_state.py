"""Finds what a Keras model changes by itself in a training pass."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from federated_opt.core.errors import listing, log
from federated_opt.rounds.graphs import operation_types

_UNSEEDED_OPERATIONS = {
    "RandomUniform",
    "RandomUniformInt",
    "RandomStandardNormal",
    "TruncatedNormal",
    "RandomShuffle",
}
_READING_OPERATIONS = {"ReadVariableOp", "ResourceGather"}
_WRITING_OPERATIONS = ("Assign", "Rng", "ResourceScatter")


def random_states(model: Any) -> list[Any]:
    """Returns the variables from which the model's random layers draw."""
    if not hasattr(model, "submodules"):  # Keras 3 lists them among the variables.
        weights = {id(weight) for weight in model.weights}
        return [v for v in model.variables if id(v) not in weights and "seed_generator" in v.path]
    # Keras 2 draws from kernels whose state cannot be set, so each layer is handed a generator.
    states = []
    for layer in model.submodules:
        if (source := getattr(layer, "_random_generator", None)) is not None:
            states.append(tf.Variable(tf.zeros([3], tf.int64), trainable=False))
            generator = tf.random.Generator(state=states[-1], alg="philox")
            vars(source).update(_rng_type="stateful", _built=True, _generator=generator)
    return states


def changed_by(traced_pass: Any, models: Sequence[Any], variables: Sequence[Any]) -> list[int]:
    """Returns the positions of the variables that a pass does more than read, metrics aside."""
    changed = _handles(traced_pass, lambda operation, handle: not _only_reads(operation, handle))
    changed = changed.difference(*map(_metric_handles, models))
    return [i for i, variable in enumerate(variables) if id(variable.handle) in changed]


def draws_unseeded(traced_pass: Any) -> bool:
    """Returns whether a pass has noise that cannot be drawn a second time."""
    return bool(operation_types(traced_pass.graph) & _UNSEEDED_OPERATIONS)


def warn_of_hidden_state(traced_pass: Any, model: Any, known: Sequence[Any]) -> None:
    """Warns of noise that the seed does not decide, and of state that no round resets."""
    written = _handles(
        traced_pass, lambda operation, _: operation.type.startswith(_WRITING_OPERATIONS)
    )
    written -= {id(variable.handle) for variable in known} | _metric_handles(model)
    hidden = [variable.name for variable in traced_pass.variables if id(variable.handle) in written]
    is_random = any("seed_generator" in name or "StateVar" in name for name in hidden)
    if is_random or draws_unseeded(traced_pass):
        log.warning(
            "The model draws random numbers from `tf.random`, or from `keras.random` without a "
            "`SeedGenerator` of its own, so this run will not repeat exactly. Keras's random "
            "layers, such as Dropout, do."
        )
    elif hidden:
        log.warning(
            "The model changes state that is not among its weights (%s). That passes from client "
            "to client, and is neither averaged nor saved, so this run will not repeat exactly.",
            listing(hidden, most=3),
        )


def _handles(traced_pass: Any, is_sought: Callable[[tf.Operation, tf.Tensor], bool]) -> set[int]:
    return {
        id(handle)
        for handle, inside in traced_pass.graph.captures
        if any(is_sought(operation, inside) for operation in inside.consumers())
    }


def _only_reads(operation: tf.Operation, handle: tf.Tensor) -> bool:
    """A call of a function, or a loop, lists the inputs that it only reads."""
    attributes = operation.node_def.attr
    if "_read_only_resource_inputs" not in attributes:
        return operation.type in _READING_OPERATIONS
    read_only = attributes["_read_only_resource_inputs"].list.i
    return all(i in read_only for i, given in enumerate(operation.inputs) if given is handle)


def _metric_handles(model: Any) -> set[int]:
    return {id(variable.handle) for metric in model.metrics for variable in metric.variables}
