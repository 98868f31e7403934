"""Carries the clients' uploads to the server, by TFF's federated operations.

A client sends its values as they are, in the model's dtype. The server weights and widens them.
"""

from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from federated_opt.aggregators.routes import Route
from federated_opt.core.round_part import Nest
from federated_opt.learning import tff_processes
from federated_opt.learning.tff_graphs import Placed
from federated_opt.rounds import hooks
from federated_opt.rounds.graphs import stacked_specs_of
from federated_opt.rounds.state import Counts, ProcessState, Upload, add_totals
from federated_opt.rounds.uploads import UPDATE, Uploads

_COUNT_BITS = 32


class Received(NamedTuple):
    """What the server has of a cohort's uploads.

    Attributes:
        processed: By item, what a process of TFF has made of it.
        states: The new states of those processes.
    """

    totals: Upload
    stack: Upload | tuple[()]
    processed: dict[str, Nest]
    states: dict[str, Nest]


def carry(uploads: Uploads, upload: Placed, position: Placed, states: Placed) -> tuple[Nest, Any]:
    """Returns a `Received` of placed values, and what the update's process has measured.

    A stack has the clients in the order of their `position`.
    """
    processed, new_states, measured, is_secure = {}, {}, {}, False
    for name in uploads.on_routes(upload.specs, Route.PROCESS).items:
        process, output, processed[name] = _process(uploads, name, upload, states)
        state = Placed.of(output.state, uploads.routes.process_state)
        new_states[name] = state.map(lambda tensors: ProcessState(tf.constant(True), tensors))
        measured[name], is_secure = output.measurements, tff_processes.sums_securely(process)
    if is_secure:  # Every item then has a process, so only the counts are left to add up.
        counts = upload.part(lambda whole: whole.counts)
        total = Placed(tff.federated_secure_sum_bitwidth(counts.value, _COUNT_BITS), counts.specs)
        totals: Nest = total.map(lambda counts: uploads.summand(Upload(counts, {})))
    else:
        averaged = upload.part(lambda whole: uploads.on_routes(whole, Route.MEAN))
        totals = averaged.aggregate(uploads.summand, add_totals)
    stack = _stacked(position, upload.part(uploads.row)) if uploads.row(upload.specs) else ()
    return Received(totals, stack, processed, new_states), measured.get(UPDATE, ())


def _stacked(position: Placed, row: Placed) -> Nest:
    def as_stack(row: Nest) -> Nest:
        return tf.nest.map_structure(lambda tensor: tensor[None], row)

    def join(stack: Nest, more: Nest) -> Nest:
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), stack, more)

    def in_order(stacked: tuple[tf.Tensor, Upload]) -> Upload:
        positions, stack = stacked
        return tf.nest.map_structure(lambda t: tf.gather(t, tf.argsort(positions)), stack)

    rows = Placed.zip((position, row))
    return rows.aggregate(as_stack, join, stacked_specs_of(rows.specs)).map(in_order)


def _process(uploads: Uploads, name: str, upload: Placed, states: Placed) -> Nest:
    """Returns an item's process, the output of its `next`, and the aggregate."""
    own = upload.part(lambda whole: (whole.counts, whole.items[name]))
    values = own.map(_for_a_process)
    assert uploads.routes.process_for is not None
    process = uploads.routes.process_for(values.specs)
    arguments = [_current_state(process, states.part(lambda by_item: by_item[name]))]
    arguments.append(values.typed_as(process.next.type_signature.parameter[1].member))
    if process.is_weighted:
        weight = upload.part(lambda whole: whole.counts.weight)
        arguments.append(weight.map(lambda count: tf.cast(count, tf.float32)).value[0])
    output = process.next(*arguments)
    specs = tf.nest.pack_sequence_as(own.specs[1], values.specs)
    return process, output, Placed.of(output.result, specs)


def _for_a_process(own: tuple[Counts, Nest]) -> tuple[tf.Tensor, ...]:
    """Returns an item as floats of one dtype. A process must get zeros from a dropped client."""
    counts, tensors = own[0], tf.nest.flatten(own[1])
    dtype = hooks.client_dtype(tensors)
    zero = tf.zeros((), dtype)
    return tuple(tf.where(counts.clients > 0, tf.cast(t, dtype), zero) for t in tensors)


def _current_state(process: Any, stored: Placed) -> Any:
    """Only TFF's runtime can make a process's first state, so the first round does that."""

    def choose(both: tuple[ProcessState, Nest]) -> Nest:
        state, first = both
        if not first:
            return ()
        # A lone tensor would come back from `tf.cond` without its tuple.
        return tf.nest.flatten(tf.cond(state.has_started, lambda: state.tensors, lambda: first))

    first = Placed.of(process.initialize(), stored.specs.tensors)
    state_type = process.initialize.type_signature.result.member
    return Placed.zip((stored, first)).map(choose).typed_as(state_type)
