"""The `local` engine: each thread loops over its share of the cohort inside one graph."""

import functools
import heapq
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Nest
from federated_opt.learning.round.batches import Batches, ClientData
from federated_opt.learning.round.client_work import ClientWork
from federated_opt.learning.round.definition import Round, Start
from federated_opt.learning.round.graphs import FlatFunction, specs_of, stacked_specs_of, trace
from federated_opt.learning.round.server_work import ServerWork
from federated_opt.learning.round.state import (
    Broadcast,
    ClientOutput,
    ClientState,
    RoundMetrics,
    RoundSettings,
    ServerState,
    Stack,
    Totals,
    add_totals,
    zeros,
)
from federated_opt.learning.round.task import Rows
from federated_opt.learning.tff_aggregator import TffAggregator
from federated_opt.simulation.engines.engine import Cohort, Engine, Host, RoundResult
from federated_opt.simulation.round import descriptions
from federated_opt.simulation.round.cohorts import Assignment
from federated_opt.simulation.tasks.keras_task import KerasTask
from federated_opt.simulation.tasks.task_pool import TaskPool


class LocalEngine(Engine):
    """Runs clients on threads of this process."""

    def __init__(self, definition: Round, start: Start, tasks: TaskPool, host: Host) -> None:
        if isinstance(definition.client.aggregator, TffAggregator):
            raise InputError('An aggregator of TFF runs on its runtime only; set engine = "tff".')
        self._tasks = tasks
        # The two sides are kept apart, so a sweep traces each optimizer once, not each pair.
        client_key, server_key = descriptions.graph_keys(definition, start)
        self._surveys, self._lanes, broadcast = host.graphs.get(
            ("local clients", tasks, client_key),
            lambda: _trace_clients(definition.client, tasks, start),
        )
        output, state = self._lanes[0].result, specs_of(start.server)
        self._server = host.graphs.get(
            ("local server", tasks, server_key),
            lambda: _trace_server(definition.server, tasks, state, broadcast.settings, output),
        )

    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        sizes = [end - begin for _, begin, end in (job.span for job in cohort.assignments)]
        busy = min(max(len(sizes), 1), len(self._lanes))  # A cohort may be empty.
        shares = balance(sizes, busy, int(broadcast.client_settings.batch_size))

        def run_on(lanes: Sequence[FlatFunction]) -> list[ClientOutput]:
            return self._tasks.run(
                [
                    functools.partial(_run_lane, lane, broadcast, cohort, share)
                    for lane, share in zip(lanes[:busy], shares, strict=True)
                ]
            )

        if self._surveys:
            answers: list[Nest] = [output.totals for output in run_on(self._surveys)]
            broadcast = broadcast.with_survey(add_totals(*answers))
        outputs = run_on(self._lanes)
        stack, states = _in_cohort_order([(out.stack, out.state) for out in outputs], shares)
        totals = [output.totals for output in outputs]
        totals += [zeros(idle.result.totals) for idle in self._lanes[busy:]]
        state, metrics = self._server(state, broadcast.settings, totals, stack)
        return RoundResult(state, states, metrics)


def balance(sizes: Sequence[int], lanes: int, batch_size: int) -> list[list[int]]:
    """Shares out positions in the cohort: the largest client first, to the least loaded thread."""
    shares: list[list[int]] = [[] for _ in range(lanes)]
    loads = [(0, lane) for lane in range(lanes)]
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        load, lane = loads[0]
        shares[lane].append(position)
        # Starting and finishing a client costs about as much as one more batch.
        heapq.heapreplace(loads, (load + sizes[position] + batch_size, lane))
    return shares


def _run_lane(
    lane: FlatFunction, broadcast: Broadcast, cohort: Cohort, share: list[int]
) -> ClientOutput:
    jobs: list[Assignment] = [cohort.assignments[position] for position in share]
    ends = np.cumsum([0] + [len(job.order) for job in jobs]).tolist()
    table = np.array(
        [(ends[i], ends[i + 1], job.seed, *job.span) for i, job in enumerate(jobs)], np.int64
    ).reshape(-1, 6)
    order = np.concatenate([np.zeros(0, np.int32), *(job.order for job in jobs)])
    states = tf.nest.map_structure(lambda stacked: stacked[share], cohort.states)
    return lane(broadcast, cohort.inputs.tensors, order, table, states)


def _in_cohort_order(by_lane: Sequence[Nest], shares: Sequence[list[int]]) -> Nest:
    if not tf.nest.flatten(by_lane[0]):
        return by_lane[0]
    order = np.argsort(np.concatenate(shares))
    return tf.nest.map_structure(lambda *rows: np.concatenate(rows)[order], *by_lane)


def _trace_clients(
    work: ClientWork, tasks: TaskPool, start: Start
) -> tuple[list[FlatFunction], list[FlatFunction], Broadcast]:
    """Returns each thread's survey, if any, and its training, with the specs of their broadcast."""

    def survey(*arguments: Nest) -> ClientOutput:
        answer: Nest = work.survey(*arguments)
        return ClientOutput(answer, (), ClientState())

    broadcast, state = specs_of((start.broadcast, start.client))
    surveys = []
    if work.has_survey:
        surveys = tasks.for_each_thread(_trace_lane(survey, tasks.task, broadcast, state))
        broadcast = broadcast.with_survey(surveys[0].result.totals)
    return (
        surveys,
        tasks.for_each_thread(_trace_lane(work.run, tasks.task, broadcast, state)),
        broadcast,
    )


def _trace_lane(
    work: Callable[[KerasTask, Broadcast, Batches, ClientState], ClientOutput],
    task: KerasTask,
    broadcast_spec: Broadcast,
    state_spec: ClientState,
) -> FlatFunction:
    """Returns a function that runs several clients, adds their totals and stacks the rest."""
    data_spec = ClientData.specs(task.specs)
    one_client = trace(
        lambda broadcast, data, state: work(task, broadcast, data.batches(broadcast), state),
        broadcast_spec,
        data_spec,
        state_spec,
    )
    output: ClientOutput = one_client.structured_outputs
    own_specs = specs_of((output.stack, output.state))

    def many_clients(
        broadcast: Broadcast,
        examples: Rows,
        order: tf.Tensor,
        table: tf.Tensor,
        states: ClientState,
    ) -> ClientOutput:
        """Each line of `table` has a client's limits in `order`, its seed and its span."""

        def add_client(index: tf.Tensor, totals: Totals, rows: Nest) -> Nest:
            first, end, seed, *positions = tf.unstack(table[index])
            span = tf.cast(tf.stack(positions), tf.int32)
            state = tf.nest.map_structure(lambda stacked: stacked[index], states)
            client = one_client(
                broadcast, ClientData(examples, order[first:end], span, seed), state
            )
            own = tf.nest.flatten((client.stack, client.state))
            rows = [array.write(index, row) for array, row in zip(rows, own, strict=True)]
            return index + 1, add_totals(totals, client.totals), rows

        count = tf.shape(table)[0]
        no_rows = [
            tf.TensorArray(spec.dtype, count, element_shape=spec.shape)
            for spec in tf.nest.flatten(own_specs)
        ]
        _, totals, rows = tf.while_loop(
            lambda index, *_: index < count,
            add_client,
            (0, zeros(output.totals), no_rows),
            parallel_iterations=1,
        )
        stacked = tf.nest.pack_sequence_as(own_specs, [array.stack() for array in rows])
        return ClientOutput(totals, *stacked)

    table_spec = tf.TensorSpec([None, 6], tf.int64)
    specs = data_spec.examples, data_spec.order, table_spec, stacked_specs_of(state_spec)
    return FlatFunction(many_clients, broadcast_spec, *specs)


def _trace_server(
    work: ServerWork,
    tasks: TaskPool,
    state: ServerState,
    settings: RoundSettings,
    lane: ClientOutput,
) -> FlatFunction:
    """Returns the server's side, as a function that takes each thread's totals."""

    def step(
        state: ServerState, settings: RoundSettings, totals: list[Totals], stack: Stack
    ) -> tuple[ServerState, RoundMetrics]:
        return work.run(tasks.task, state, settings, add_totals(*totals), stack)

    return FlatFunction(step, state, settings, [lane.totals] * tasks.threads, lane.stack)
