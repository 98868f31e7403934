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
from federated_opt.data import nests
from federated_opt.engines import tff_worker
from federated_opt.engines.base import Cohort, Engine, Host, RoundResult
from federated_opt.engines.cohorts import Assignment
from federated_opt.experiment import descriptions
from federated_opt.learning.federated_round import AtServer, Ended, FederatedRound
from federated_opt.learning.tff_graphs import Computation, traced_outside, type_of
from federated_opt.rounds.batches import ClientData
from federated_opt.rounds.definition import Round, Start
from federated_opt.rounds.state import Broadcast, Measured, ServerState
from federated_opt.tasks.task_pool import TaskPool

_IDLE = Assignment(client=0, order=np.zeros(1, np.int32), span=(0, 0, 0), seed=0)


class TffEngine(Engine):
    """Runs clients on TFF's worker process."""

    def __init__(self, definition: Round, start: Start, tasks: TaskPool, host: Host) -> None:
        self._computation = host.graphs.get(
            ("tff", tasks, descriptions.graph_keys(definition, start)),
            lambda: _federated_round(definition, start, tasks),
        )
        self._context = host.service("tff", lambda: tff_worker.execution_context(tasks.threads))
        self._idle_state = tf.nest.map_structure(lambda tensor: tensor[None], start.client)

    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        # The weights and the shared states are in the broadcast, and need not travel twice.
        at_server = _flat(AtServer(broadcast, state.optimizer, state.processes))
        count = len(cohort.assignments)
        # TFF cannot return a value at no clients, so one without examples stands in for none.
        sent = cohort if count else cohort._replace(assignments=[_IDLE], states=self._idle_state)
        at_clients = [_client_values(sent, i) for i in range(len(sent.assignments))]
        with tff.framework.get_context_stack().install(self._context):
            from_server, from_clients = self._computation(at_server, at_clients)
        state, are_finite, _ = tf.nest.pack_sequence_as(
            Ended(state, None, None), [tf.convert_to_tensor(v) for v in from_server]
        )
        *states, measured = (np.stack(rows)[:count] for rows in zip(*from_clients, strict=True))
        packed = tf.nest.pack_sequence_as(cohort.states, states)
        return RoundResult(state, bool(are_finite), packed, Measured(*measured.T))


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
        kept = outputs.clients.part(lambda result: (result.state, result.measured))
        return outputs.server.value, kept.value

    return run_round
