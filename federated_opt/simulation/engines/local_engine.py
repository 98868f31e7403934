"""The `local` engine: clients run in this process, one at a time on each thread or in blocks."""

import functools
from collections.abc import Hashable, Sequence

from federated_opt.core.errors import InputError
from federated_opt.learning.round.definition import Round, Start
from federated_opt.learning.round.graphs import FlatFunction, specs_of
from federated_opt.learning.round.state import Broadcast, ClientOutput, ServerState
from federated_opt.learning.tff_aggregator import TffAggregator
from federated_opt.simulation.engines import batching_rule
from federated_opt.simulation.engines.batched import BatchedPhase
from federated_opt.simulation.engines.client_side import ClientSide, Request
from federated_opt.simulation.engines.engine import Cohort, Engine, Host, PendingRound, RoundResult
from federated_opt.simulation.engines.threaded import ThreadedPhase
from federated_opt.simulation.round import descriptions
from federated_opt.simulation.tasks import stateless_task
from federated_opt.simulation.tasks.task_pool import TaskPool


class LocalEngine(Engine):
    """Runs clients on threads of this process.

    Attributes:
        clients: What runs the clients' side of a round.
    """

    def __init__(
        self,
        definition: Round,
        start: Start,
        tasks: TaskPool,
        host: Host,
        batched: bool | None = None,
        cohorts_a_call: float = 1,
    ) -> None:
        """Takes the key `batched`, and how many cohorts will be there to fill a call's blocks.

        That is a fraction on a Ray worker, none on its driver, and any number in a large grid.
        """
        if isinstance(definition.client.aggregator, TffAggregator):
            raise InputError('An aggregator of TFF runs on its runtime only; set engine = "tff".')
        # The two sides are kept apart, so a sweep traces each optimizer once, not each pair.
        client_key, server_key = descriptions.graph_keys(definition, start)
        in_blocks: ClientSide | str = "it would not pay"
        if batching_rule.pays(definition, start, cohorts_a_call) if batched is None else batched:
            in_blocks = _in_blocks(definition, start, tasks, host, client_key)
        if isinstance(in_blocks, ClientSide):
            self.clients, self.is_batched = in_blocks, True
        elif batched:
            raise InputError(f"These clients cannot be batched: {in_blocks}. Remove `batched`.")
        else:
            phase = functools.partial(ThreadedPhase, tasks)
            self.clients = host.graphs.get(
                ("threaded clients", tasks, client_key),
                lambda: ClientSide.trace(definition.client, start, phase),
            )
        output, settings = self.clients.training.result, self.clients.broadcast.settings
        step = functools.partial(definition.server.run, tasks.task)
        self._server = host.graphs.get(
            ("local server", tasks, server_key),
            lambda: FlatFunction(step, specs_of(start.server), settings, *output[:2]),
        )

    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        return self.end_round(state, *self.clients.run([Request(broadcast, cohort)])[0])

    def end_round(
        self, state: ServerState, broadcast: Broadcast, output: ClientOutput
    ) -> RoundResult:
        """Runs the server, after the clients have trained on this broadcast."""
        state, metrics = self._server(state, broadcast.settings, output.totals, output.stack)
        return RoundResult(state, output.state, metrics)


def run_together(rounds: Sequence[PendingRound]) -> None:
    """Fills in the results of several runs' rounds, whose clients share blocks where they can."""
    groups: dict[Hashable, list[tuple[LocalEngine, PendingRound]]] = {}
    for pending in rounds:
        if isinstance(engine := pending.engine, LocalEngine) and pending.result is None:
            key = id(engine.clients), id(pending.cohort.inputs)
            groups.setdefault(key, []).append((engine, pending))
    for group in groups.values():
        requests = [Request(pending.broadcast, pending.cohort) for _, pending in group]
        clients = group[0][0].clients
        for (engine, pending), trained in zip(group, clients.run(requests), strict=True):
            pending.result = engine.end_round(pending.state, *trained)


def _in_blocks(
    definition: Round, start: Start, tasks: TaskPool, host: Host, key: Hashable
) -> ClientSide | str:
    """Returns the batched clients, or the reason why there are none."""
    if reason := stateless_task.obstacle(tasks.task):
        return reason
    blocks = batching_rule.blocks_for(definition, start, tasks.task)

    def trace() -> ClientSide | str:
        task = stateless_task.StatelessTask(tasks.task, blocks.rows)
        phase = functools.partial(BatchedPhase, tasks, task, blocks.clients)
        try:
            return ClientSide.trace(definition.client, start, phase)
        except Exception as error:
            # A fault of the user's own shows here too, and is then raised as the threads raise it.
            ClientSide.trace(definition.client, start, functools.partial(ThreadedPhase, tasks))
            return f"TensorFlow cannot vectorize the round ({str(error).splitlines()[0]:.200})"

    return host.graphs.get(("batched clients", tasks, key, blocks), trace)
