"""The `local` engine: clients run in this process, one at a time on each thread or in blocks."""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.engines import server_side
from federated_opt.engines.base import Cohort, Engine, Host, PendingRound, RoundResult
from federated_opt.engines.blocks import batching_rule
from federated_opt.engines.blocks.phase import BatchedPhase
from federated_opt.engines.client_side import ClientSide, Request
from federated_opt.engines.threads import ThreadedPhase
from federated_opt.experiment import descriptions
from federated_opt.rounds.definition import Round, Start
from federated_opt.rounds.graphs import specs_of
from federated_opt.rounds.state import Broadcast, Measured, ServerState
from federated_opt.tasks import stateless_task
from federated_opt.tasks.task_pool import TaskPool


class LocalEngine(Engine):
    """Runs clients on threads of this process.

    Attributes:
        clients: What runs the clients' side of a round.
        servers: What runs the server's.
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
        if start.server.processes:
            raise InputError('An aggregator of TFF runs on its runtime only; set engine = "tff".')
        # The two sides are kept apart, so a sweep traces each optimizer once, not each pair.
        client_key, server_key = descriptions.graph_keys(definition, start)
        # With `batched = true`, a run takes the graphs of a trial among many, and rounds alike.
        cohorts_a_call = math.inf if batched else cohorts_a_call
        in_blocks: ClientSide | str = "it would not pay"
        if batching_rule.pays(definition, start, cohorts_a_call) if batched is None else batched:
            in_blocks = _in_blocks(definition, start, tasks, host, client_key, cohorts_a_call)
        if isinstance(in_blocks, ClientSide):
            self.clients, self.is_batched = in_blocks, True
        elif batched:
            raise InputError(f"These clients cannot be batched: {in_blocks}. Remove `batched`.")
        else:
            phase = functools.partial(ThreadedPhase, tasks)
            self.clients = host.graphs.get(
                ("threaded clients", tasks, client_key),
                lambda: ClientSide.trace(definition, start, phase),
            )
        output, settings = self.clients.training.result, self.clients.broadcast.settings
        self.stacked = [tf.TensorSpec(rows.shape[1:]) for rows in tf.nest.flatten(output.stack)]
        step = functools.partial(definition.server.run, tasks.task)
        is_looped = self.is_batched and cohorts_a_call > 1 and not output.stack
        trace = server_side.in_one_loop if is_looped else server_side.one_by_one
        self.servers = host.graphs.get(
            ("local server", tasks, server_key, is_looped),
            lambda: trace(step, specs_of(start.server), settings, *output[:2]),
        )

    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        return run_rounds(self.clients, self.servers, [(state, Request(broadcast, cohort))])[0]


def run_rounds(
    clients: ClientSide, servers: server_side.Servers, rounds: Sequence[tuple[ServerState, Request]]
) -> list[RoundResult]:
    """Runs the clients of several runs, and then their servers."""
    states, requests = zip(*rounds, strict=True)
    trained = clients.run(requests)
    stepped = servers(
        [
            (state, broadcast.settings, output.totals, output.stack)
            for state, (broadcast, output) in zip(states, trained, strict=True)
        ]
    )
    return [
        RoundResult(state, bool(are_finite), output.state, Measured(*np.transpose(output.measured)))
        for (state, are_finite), (_, output) in zip(stepped, trained, strict=True)
    ]


def run_together(rounds: Sequence[PendingRound]) -> None:
    """Fills in the results of several runs' rounds, whose clients share blocks where they can."""
    groups: dict[Hashable, tuple[LocalEngine, list[PendingRound]]] = {}
    for pending in rounds:
        if isinstance(engine := pending.engine, LocalEngine) and pending.result is None:
            key = id(engine.clients), id(engine.servers), id(pending.cohort.inputs)
            groups.setdefault(key, (engine, []))[1].append(pending)
    for engine, group in groups.values():
        asked = [(one.state, Request(one.broadcast, one.cohort)) for one in group]
        results = run_rounds(engine.clients, engine.servers, asked)
        for pending, result in zip(group, results, strict=True):
            pending.result = result


def _in_blocks(
    definition: Round,
    start: Start,
    tasks: TaskPool,
    host: Host,
    key: Hashable,
    cohorts_a_call: float,
) -> ClientSide | str:
    """Returns the batched clients, or the reason why there are none."""
    if reason := stateless_task.obstacle(tasks.task):
        return reason
    blocks = batching_rule.blocks_for(definition, start, tasks.task, cohorts_a_call)

    def trace() -> ClientSide | str:
        task = stateless_task.StatelessTask(tasks.task, blocks.rows)
        phase = functools.partial(BatchedPhase, tasks, task, blocks.clients)
        try:
            return ClientSide.trace(definition, start, phase)
        except Exception as error:
            # A fault of the user's own shows here too, and is then raised as the threads raise it.
            ClientSide.trace(definition, start, functools.partial(ThreadedPhase, tasks))
            return f"TensorFlow cannot vectorize the round ({_cause(error):.200})"

    return host.graphs.get(("batched clients", tasks, key, blocks), trace)


def _cause(error: Exception) -> str:
    """Returns the first line of the message, past any traceback that AutoGraph has put there."""
    metadata = getattr(error, "ag_error_metadata", None)
    return (metadata.cause_message if metadata else str(error)).partition("\n")[0]
