"""The `tff` engine: the round as a federated computation, run by TFF's own runtime.

Clients' states go in and come out at `CLIENTS`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from federated_opt.core.round_part import Nest
from federated_opt.learning.federated_round import FederatedRound
from federated_opt.learning.round.batches import ClientData
from federated_opt.learning.round.definition import Round, Start
from federated_opt.learning.round.state import (
    Broadcast,
    RoundMetrics,
    ServerState,
)
from federated_opt.learning.tff_graphs import Computation, traced_outside, type_of
from federated_opt.simulation.data import nests
from federated_opt.simulation.engines import tff_worker
from federated_opt.simulation.engines.engine import Cohort, Engine, Host, RoundResult
from federated_opt.simulation.round import descriptions
from federated_opt.simulation.tasks.task_pool import TaskPool


class TffEngine(Engine):
    """Runs clients on TFF's worker process."""

    def __init__(self, definition: Round, start: Start, tasks: TaskPool, host: Host) -> None:
        self._computation = host.graphs.get(
            ("tff", tasks, descriptions.graph_keys(definition, start)),
            lambda: _federated_round(definition, start, tasks),
        )
        self._context = host.service("tff", lambda: tff_worker.execution_context(tasks.threads))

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
    task = tasks.task

    def for_clients(function: Callable[..., Nest], *specs: Nest) -> Computation:
        return traced_outside(functools.partial(function, task), *specs, model=task.model)

    sides = definition.client, definition.server
    federated = FederatedRound(
        sides,
        task,
        start,
        ClientData.specs(task.specs),
        lambda _, data, broadcast: data.batches(broadcast),
        for_clients,
    )

    @tff.federated_computation(
        tff.FederatedType(type_of(federated.server_specs), tff.SERVER),
        tff.FederatedType(type_of(federated.client_specs), tff.CLIENTS),
    )
    def run_round(at_server: Any, at_clients: Any) -> Any:
        outputs = federated(at_server, at_clients)
        return outputs.server, outputs.client_states if tf.nest.flatten(start.client) else ()

    return run_round
