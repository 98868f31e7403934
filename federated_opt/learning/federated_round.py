"""A round in TFF's federated operations, for the `tff` engine and for TFF's own models alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from federated_opt.core.round_part import Nest
from federated_opt.learning.tff_graphs import Computation, Placed
from federated_opt.learning.tff_uploads import Carrier, Received
from federated_opt.rounds.batches import Batches
from federated_opt.rounds.definition import Round, Start
from federated_opt.rounds.graphs import specs_of
from federated_opt.rounds.state import (
    Broadcast,
    ClientResult,
    ClientState,
    Notes,
    ProcessState,
    ServerResult,
    ServerState,
)
from federated_opt.rounds.task import Task


class AtServer(NamedTuple):
    """What a round takes at the server: the broadcast, and the state that is no part of that."""

    broadcast: Broadcast
    optimizer: Nest
    processes: dict[str, ProcessState]


class AtClient(NamedTuple):
    """What a round takes at each client. `position` is its place in a stack."""

    data: Nest
    state: ClientState
    position: tf.Tensor


class Ended(NamedTuple):
    """What a round leaves at the server, with the number of clients that reported."""

    result: ServerResult
    clients: tf.Tensor


class Outputs(NamedTuple):
    """A round's placed results.

    Attributes:
        server: `Ended`.
        clients: Each client's `ClientResult`.
        measurements: What a TFF aggregator has measured, if there is one.
    """

    server: Placed
    clients: Placed
    measurements: Any


class FederatedRound:
    """Call it inside a federated computation, with flat tuples.

    Attributes:
        server_specs: What it takes at the server.
        client_specs: What it takes at each client.
    """

    def __init__(
        self,
        definition: Round,
        task: Task,
        start: Start,
        data_spec: Nest,
        batches_of: Callable[[Any, Nest, Broadcast], Batches],
        for_clients: Callable[..., Computation],
    ) -> None:
        """Takes the parts of the round.

        Args:
            definition: The clients' work and the server's.
            task: The server's task, whose variables are never used.
            start: Values, or specs, like those of every round.
            data_spec: The specs of a client's data.
            batches_of: Takes a client's task, its data and the broadcast.
            for_clients: Takes a function whose first argument is a client's task, and the specs of
                its other arguments.
        """
        self._work, self._server_work, self._task = definition.client, definition.server, task
        self._batches_of, self._for_clients = batches_of, for_clients
        broadcast, optimizer = specs_of((start.broadcast, start.server.optimizer))
        self.server_specs = AtServer(broadcast, optimizer, self._work.uploads.process_specs())
        self.client_specs = AtClient(data_spec, specs_of(start.client), tf.TensorSpec([], tf.int32))

    def __call__(self, flat_at_server: Any, flat_at_clients: Any) -> Outputs:
        at_server = Placed(flat_at_server, self.server_specs)
        at_clients = Placed(flat_at_clients, self.client_specs)
        carrier = Carrier(self._work.uploads, self._work.aggregator)

        def exchange(work: Callable[..., ClientResult]) -> tuple[Placed, Placed]:
            sent = at_server.part(self._sent_down)
            computation = self._for_clients(work, sent.specs, self.client_specs)
            results = computation.map(tff.federated_broadcast(sent.value), at_clients.value)
            received = carrier(
                results.part(lambda result: result.upload),
                at_clients.part(lambda own: own.position),
                at_server.part(lambda own: own.processes),
            )
            return results, Placed.zip((at_server, received))

        if self._work.has_survey:
            answers, received = exchange(self._answer)
            at_server = received.map(self._after_survey)
        results, received = exchange(self._train)
        if self._work.has_survey:
            results = Placed.zip((results, answers.part(lambda a: a.notes))).map(_with_notes)
        return Outputs(received.map(self._end), results, carrier.measurements)

    def _sent_down(self, own: AtServer) -> Broadcast:
        """Clients do not get the server's seed, with which they could take away its noise."""
        return own.broadcast._replace(settings=own.broadcast.settings._replace(seed=()))

    def _answer(self, task: Task, broadcast: Broadcast, own: AtClient) -> ClientResult:
        batches = self._batches_of(task, own.data, broadcast)
        return self._work.survey(task, broadcast, batches, own.state)

    def _train(self, task: Task, broadcast: Broadcast, own: AtClient) -> ClientResult:
        batches = self._batches_of(task, own.data, broadcast)
        return self._work.run(task, broadcast, batches, own.state)

    def _after_survey(self, both: tuple[AtServer, Received]) -> AtServer:
        own, received = both
        survey = self._server_work.survey(received.totals, received.stack, received.processed)
        processes = {**own.processes, **received.states}
        return AtServer(own.broadcast.with_survey(survey), own.optimizer, processes)

    def _end(self, both: tuple[AtServer, Received]) -> Ended:
        (broadcast, optimizer, processes), (totals, stack, processed, new_states) = both
        state = ServerState(
            broadcast.weights, optimizer, broadcast.shared, broadcast.client_optimizer
        )
        result = self._server_work.run(
            self._task, state, broadcast.settings, totals, stack, processed
        )
        state = result.state._replace(processes={**processes, **new_states})
        return Ended(result._replace(state=state), totals.counts.clients)


def _with_notes(both: tuple[ClientResult, Notes]) -> ClientResult:
    result, of_survey = both
    return result._replace(notes=result.notes.after(of_survey))
