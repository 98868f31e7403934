"""The `tff` engine: the round as a federated computation, run by TFF's own runtime.

Clients' states go in and come out at `CLIENTS`.
"""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from federated_opt.core.round_part import Nest
from federated_opt.learning.round.definition import Round, Start
from federated_opt.learning.round.graphs import specs_of, stacked_specs_of
from federated_opt.learning.round.state import (
    Broadcast,
    ClientData,
    RoundMetrics,
    ServerState,
    zeros,
)
from federated_opt.simulation.data import nests
from federated_opt.simulation.engines import tff_worker
from federated_opt.simulation.engines.engine import Cohort, Engine, Host, RoundResult
from federated_opt.simulation.engines.tff_graphs import Computation, type_of
from federated_opt.simulation.round import descriptions
from federated_opt.simulation.tasks.task_pool import TaskPool


class TffEngine(Engine):
    """Runs clients on TFF's worker process."""

    def __init__(self, definition: Round, start: Start, tasks: TaskPool, host: Host) -> None:
        self._computation = host.graphs.get(
            ("tff", tasks, descriptions.graph_keys(definition, start)),
            lambda: _federated_round(definition, start, tasks),
        )
        self._context = host.service("tff", lambda: tff_worker.execution_context(len(tasks.all)))

    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        # The weights and the shared states are in the broadcast, and need not travel twice.
        at_server = _flat((broadcast, state.optimizer))
        at_clients = [_client_values(cohort, i) for i in range(len(cohort.assignments))]
        with tff.framework.get_context_stack().install(self._context):
            from_server, from_clients = self._computation(at_server, at_clients)
        state, metrics = tf.nest.pack_sequence_as(
            (state, RoundMetrics(*RoundMetrics._fields)),
            [tf.convert_to_tensor(v) for v in from_server],
        )
        stacked = [np.stack(rows) for rows in zip(*from_clients, strict=True)]
        return RoundResult(state, tf.nest.pack_sequence_as(cohort.states, stacked), metrics)


def _client_values(cohort: Cohort, position: int) -> tuple[np.ndarray, ...]:
    """Returns a client's own examples as tensors, which TFF moves much faster than datasets."""
    job = cohort.assignments[position]
    rows, order = np.unique(job.order, return_inverse=True)
    order, span = order.astype(np.int32), np.array(job.span, np.int32)
    data = ClientData(nests.take(cohort.inputs.arrays, rows), order, span, np.int64(job.seed))
    state = tf.nest.map_structure(lambda stacked: stacked[position], cohort.states)
    return _flat((data, state, np.int32(position)))


def _flat(structure: Nest) -> tuple[np.ndarray, ...]:
    return tuple(np.asarray(leaf) for leaf in tf.nest.flatten(structure))


def _federated_round(definition: Round, start: Start, tasks: TaskPool) -> Any:
    server_specs = specs_of((start.broadcast, start.server.optimizer))
    data_spec = ClientData.specs(tasks.first.specs)
    client_specs = data_spec, specs_of(start.client), tf.TensorSpec([], tf.int32)

    def run_client(broadcast: Broadcast, own: Nest) -> Nest:
        data, state, position = own
        output = definition.client.run(tasks.first, broadcast, data, state)
        return output.totals, (position, output.stack), output.state

    client = Computation(run_client, server_specs[0], client_specs, model=tasks.first.model)
    totals_spec, row_spec, state_spec = client.result
    stacks = definition.server.aggregator.stacks

    def run_server(own: Nest, totals: Nest, rows: Nest = None) -> Nest:
        (broadcast, optimizer), stack = own, ()
        if rows is not None:
            positions, stack = rows
            stack = tf.nest.map_structure(lambda t: tf.gather(t, tf.argsort(positions)), stack)
        state = ServerState(broadcast.weights, optimizer, broadcast.shared)
        return definition.server.run(tasks.first, state, broadcast.settings, totals, stack)

    stack_specs = [stacked_specs_of(row_spec)] if stacks else []
    server = Computation(run_server, server_specs, totals_spec, *stack_specs)

    @tff.federated_computation(
        tff.FederatedType(type_of(server_specs), tff.SERVER),
        tff.FederatedType(type_of(client_specs), tff.CLIENTS),
    )
    def run_round(at_server: Any, at_clients: Any) -> Any:
        broadcast = tff.federated_broadcast(_select(at_server, server_specs, 0))
        outputs = tff.federated_map(client.computation, (broadcast, at_clients))
        aggregates = [tff.federated_sum(_select(outputs, client.result, 0))]
        if stacks:
            aggregates.append(_stack(_select(outputs, client.result, 1), row_spec))
        from_server = tff.federated_map(server.computation, (at_server, *aggregates))
        has_state = bool(tf.nest.flatten(state_spec))
        return from_server, _select(outputs, client.result, 2) if has_state else ()

    return run_round


def _select(value: Any, structures: Nest, index: int) -> Any:
    """Returns the tensors of one structure, from a placed value that holds several end to end."""
    sizes = [len(tf.nest.flatten(structure)) for structure in structures]
    positions = range(sum(sizes[:index]), sum(sizes[: index + 1]))
    pick = tff.federated_computation(
        lambda flat: tuple(flat[i] for i in positions), value.type_signature.member
    )
    return tff.federated_map(pick, value)


def _stack(rows: Any, row_spec: Nest) -> Any:
    """Gathers the clients' values at the server, along a new first axis and in any order."""
    stack_spec = stacked_specs_of(row_spec)

    def join(stack: Nest, more: Nest) -> Nest:
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), stack, more)

    def append(stack: Nest, row: Nest) -> Nest:
        return join(stack, tf.nest.map_structure(lambda tensor: tensor[None], row))

    return tff.federated_aggregate(
        rows,
        tff.tensorflow.computation(lambda: tuple(tf.nest.flatten(zeros(stack_spec))))(),
        Computation(append, stack_spec, row_spec).computation,
        Computation(join, stack_spec, stack_spec).computation,
        tff.federated_computation(lambda stack: stack, type_of(stack_spec)),
    )
