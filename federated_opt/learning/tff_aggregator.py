"""One of TFF's aggregation factories in the place of an `Aggregator`."""

import dataclasses
import functools
import hashlib
import math
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from federated_opt.aggregators import Aggregator
from federated_opt.core import protocol
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Nest, Weights
from federated_opt.learning.round.graphs import specs_of


class TffAggregator(Aggregator):
    """Hands each update to TFF's process, which takes the place of `decode`.

    Attributes:
        factory: What creates the process.
        fingerprint: Stands in the record for a factory that was given as an object.
    """

    factory: ClassVar[Any]
    is_weighted: ClassVar[bool]
    stacks = True
    estimates_mean = False
    sends_shared = False

    fingerprint: str = ""

    def check(self) -> None:
        super().check()
        if not self.is_weighted and self.weighting != "uniform":
            raise InputError("This TFF factory takes no weights; remove `weighting`.")

    @classmethod
    def process(cls, update: Weights) -> Any:
        """Returns TFF's process for updates like this one."""
        tff = protocol.require_tff("A TFF aggregator")
        value_type = tff.types.tensorflow_to_type(tuple(specs_of(update)))
        weight_type = [tff.TensorType(np.float32)] if cls.is_weighted else []
        return cls.factory.create(value_type, *weight_type)

    def shared(self, weights: Weights) -> Nest:
        """Returns whether the process has started, and room for its state."""
        tff = protocol.require_tff("A TFF aggregator")
        state_type = self.process(weights).initialize.type_signature.result.member
        return False, tuple(tf.zeros(t.shape, t.dtype) for t in tff.structure.flatten(state_type))

    def bytes_sent(self, message: Nest) -> float:
        return math.nan  # Only the factory knows how it encodes.


def is_factory(value: Any) -> bool:
    """Returns whether a value is one of TFF's aggregation factories."""
    if "tensorflow_federated" not in sys.modules:
        return False
    kinds = protocol.require_tff("A TFF aggregator").aggregators
    return isinstance(value, kinds.WeightedAggregationFactory | kinds.UnweightedAggregationFactory)


@functools.lru_cache(maxsize=64)
def class_for(factory: Any) -> type[TffAggregator]:
    """Returns the aggregator that runs a factory."""
    kinds = protocol.require_tff("A TFF aggregator").aggregators
    takes_weights, wrapped = isinstance(factory, kinds.WeightedAggregationFactory), factory

    class OfFactory(TffAggregator):
        name = "tff_factory"
        factory = wrapped
        is_weighted = takes_weights

        _: dataclasses.KW_ONLY
        weighting: str = "examples" if takes_weights else "uniform"

    return OfFactory


def with_fingerprint(factory: Any) -> TffAggregator:
    """Returns the aggregator for a factory, with a hash that changes with its settings."""
    tff, aggregator = protocol.require_tff("A TFF aggregator"), class_for(factory)
    # TFF's compression leaves small tensors as they are.
    process = aggregator.process((tf.zeros([3]), tf.zeros([256, 256])))
    protos = map(tff.framework.serialize_computation, (process.initialize, process.next))
    facts = sorted(fact for proto in protos for fact in _facts_in(proto))
    return aggregator(fingerprint=hashlib.sha256(b"".join(facts)).hexdigest()[:16])


def _facts_in(message: Any) -> Iterator[bytes]:
    """Yields a computation's operations and numbers. Its names differ from trace to trace."""
    if message.DESCRIPTOR.name == "Any":
        graph = tf.compat.v1.GraphDef()
        message = graph if message.Unpack(graph) else message
    if message.DESCRIPTOR.name == "Literal":
        yield message.SerializeToString()
    if message.DESCRIPTOR.name == "NodeDef":
        yield message.op.encode()
        if message.op == "Const" and message.attr["dtype"].type != tf.string.as_datatype_enum:
            yield message.attr["value"].SerializeToString()
        return
    for field, value in message.ListFields():
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for item in value if field.label == field.LABEL_REPEATED else [value]:
                yield from _facts_in(item)
