"""What can be read from one of TFF's aggregation processes without running it."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core import protocol

_RANDOM_OPERATION = re.compile("Random|TruncatedNormal|Multinomial")
_DEEPEST_SETTING = 8  # Objects may refer to one another in a circle.


def state_specs(process: Any) -> tuple[tf.TensorSpec, ...]:
    """Returns the specs of its state's tensors, in the order of TFF's type."""
    tff = protocol.require_tff("A TFF aggregator")
    state_type = process.initialize.type_signature.result.member
    return tuple(tf.TensorSpec(t.shape, t.dtype) for t in tff.structure.flatten(state_type))


def draws_random_numbers(process: Any) -> bool:
    """Returns whether any of its operations does."""
    return any(_RANDOM_OPERATION.search(node.op) for node in _parts(process, "NodeDef"))


def sums_securely(process: Any) -> bool:
    """Returns whether it uses one of TFF's secure sums."""
    return any("secure" in intrinsic.uri for intrinsic in _parts(process, "Intrinsic"))


def fingerprint(process: Any) -> str:
    """Returns a hash of its operations and numbers. Its names differ from trace to trace."""
    facts = [literal.SerializeToString() for literal in _parts(process, "Literal")]
    for node in _parts(process, "NodeDef"):
        facts.append(node.op.encode())
        if node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum:
            facts.append(node.attr["value"].SerializeToString())
    return _hash(sorted(facts))


def fingerprint_of_settings(factory: Any) -> str:
    """Returns a hash of the classes and numbers that a factory holds, at any depth."""
    return _hash(setting.encode() for setting in _settings(factory, _DEEPEST_SETTING))


def _settings(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str | int | float | np.generic | tf.TensorSpec):
        yield repr(value)
    elif depth:
        yield type(value).__name__
        inner = (
            value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        )
        for part in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _settings(part, depth - 1)


def _hash(facts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(facts)).hexdigest()[:16]


def _parts(process: Any, kind: str) -> Iterator[Any]:
    """Yields the protocol buffers of one kind, in its computations and in their graphs."""
    serialize = protocol.require_tff("A TFF aggregator").framework.serialize_computation
    waiting = [serialize(process.initialize), serialize(process.next)]
    while waiting:
        message, graph = waiting.pop(), tf.compat.v1.GraphDef()
        if message.DESCRIPTOR.name == "Any" and message.Unpack(graph):
            message = graph
        if message.DESCRIPTOR.name == kind:
            yield message
        if message.DESCRIPTOR.name == "NodeDef":
            continue
        for field, value in message.ListFields():
            if field.message_type is not None and not field.message_type.GetOptions().map_entry:
                waiting.extend(value if field.label == field.LABEL_REPEATED else [value])
