"""A round in TFF's federated operations, for the `tff` engine and for TFF's own models alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from federated_opt.core.round_part import Nest
from federated_opt.learning import tff_graphs
from federated_opt.learning.round.batches import Batches
from federated_opt.learning.round.client_work import ClientWork
from federated_opt.learning.round.definition import Start
from federated_opt.learning.round.graphs import specs_of, stacked_specs_of
from federated_opt.learning.round.server_work import ServerWork
from federated_opt.learning.round.state import (
    Aggregated,
    Broadcast,
    ServerState,
    Stack,
    Survey,
    Totals,
    zeros,
)
from federated_opt.learning.round.task import Task
from federated_opt.learning.tff_aggregator import TffAggregator
from federated_opt.learning.tff_graphs import Computation, traced_outside, type_of


class Outputs(NamedTuple):
    """A round's placed results. All but `measurements` are flat tuples.

    Attributes:
        server: The server's new state, and then the `RoundMetrics`.
        client_states: The clients' new states.
        reports: What each client's model has measured.
        measurements: What a TFF aggregator has measured, if there is one.
    """

    server: Any
    client_states: Any
    reports: Any
    measurements: Any


class FederatedRound:
    """Call it inside a federated computation.

    Attributes:
        server_specs: What it takes at the server: the broadcast and the server optimizer's state.
        client_specs: What it takes at each client: its data, its state and its place in a stack.
        report_specs: The structure of a client's report.
    """

    def __init__(
        self,
        sides: tuple[ClientWork, ServerWork],
        task: Task,
        start: Start,
        data_spec: Nest,
        batches_of: Callable[[Any, Nest, Broadcast], Batches],
        for_clients: Callable[..., Computation],
    ) -> None:
        """Traces the round.

        Args:
            sides: The clients' work and the server's.
            task: The server's task, whose variables are never used.
            start: Values, or specs, like those of every round.
            data_spec: The specs of a client's data.
            batches_of: Takes a client's task, its data and the broadcast.
            for_clients: Takes a function whose first argument is a client's task, and the specs of
                its other arguments.
        """
        (self._work, self._server_work), self._task = sides, task
        self._batches_of = batches_of
        broadcast, optimizer = specs_of((start.broadcast, start.server.optimizer))
        self.server_specs = broadcast, optimizer
        self.client_specs = data_spec, specs_of(start.client), tf.TensorSpec([], tf.int32)
        self._survey = None
        if self._work.has_survey:
            self._survey = for_clients(self._answer, broadcast, self.client_specs)
            self._add_survey = traced_outside(_add_survey, self.server_specs, self._survey.result)
        self._surveyed_specs = self._add_survey.result if self._survey else self.server_specs
        self._client = for_clients(self._train, self._surveyed_specs[0], self.client_specs)
        self.report_specs = self._client.result[3]

    def __call__(self, at_server: Any, at_clients: Any) -> Outputs:
        if self._survey is not None:
            broadcast = tff.federated_broadcast(tff_graphs.select(at_server, self.server_specs, 0))
            answers = tff.federated_sum(self._survey.map(broadcast, at_clients))
            at_server = self._add_survey.map(at_server, answers)
        broadcast = tff.federated_broadcast(tff_graphs.select(at_server, self._surveyed_specs, 0))
        outputs = self._client.map(broadcast, at_clients)
        totals, rows, states, reports = (self._client.select(outputs, i) for i in range(4))

        specs = [self._surveyed_specs, self._client.result[0]]
        arguments, measurements = [at_server, tff.federated_sum(totals)], None
        aggregator, row_spec = self._work.aggregator, self._client.result[1]
        if isinstance(aggregator, TffAggregator):
            aggregated, measurements = self._aggregate(aggregator, at_server, totals, rows)
            arguments.append(aggregated)
            specs.append(Aggregated(row_spec[1].message, self.server_specs[0].shared.aggregator))
        elif aggregator.stacks:
            arguments.append(_stack(rows, row_spec))
            specs.append(stacked_specs_of(row_spec))
        from_server = traced_outside(self._end, *specs).map(*arguments)
        return Outputs(from_server, states, reports, measurements)

    def _answer(self, task: Task, broadcast: Broadcast, own: Nest) -> Survey:
        data, state, _ = own
        return self._work.survey(task, broadcast, self._batches_of(task, data, broadcast), state)

    def _train(self, task: Task, broadcast: Broadcast, own: Nest) -> Nest:
        data, state, position = own
        if (optimizer := self._work.optimizer).keep_state:
            # A process's hyperparameters can be set between rounds.
            given = broadcast.client_settings.optimizer_hparams
            state = state._replace(optimizer=optimizer.with_hparams(state.optimizer, given))
        output = self._work.run(task, broadcast, self._batches_of(task, data, broadcast), state)
        return output.totals, (position, output.stack), output.state, output.report

    def _end(self, own: Nest, totals: Totals, gathered: Nest = ()) -> Nest:
        broadcast, optimizer = own
        if gathered and not isinstance(gathered, Aggregated):
            positions, stack = gathered
            gathered = tf.nest.map_structure(lambda t: tf.gather(t, tf.argsort(positions)), stack)
        held = broadcast.client_optimizer
        state = ServerState(broadcast.weights, optimizer, broadcast.shared, held)
        return self._server_work.run(self._task, state, broadcast.settings, totals, gathered)

    def _aggregate(
        self, aggregator: TffAggregator, at_server: Any, totals: Any, rows: Any
    ) -> tuple[Any, Any]:
        """Runs TFF's process, and returns `Aggregated` as a flat tuple, with its measurements."""
        totals_spec, row_spec = self._client.result[:2]
        process = aggregator.process(row_spec[1].message)
        state_type = process.initialize.type_signature.result.member
        stored_specs = self.server_specs[0].shared.aggregator[1]

        def vote(totals: Totals, row: tuple[tf.Tensor, Stack]) -> Nest:
            reported, update = row[1]
            weight = totals.clients if aggregator.weighting == "uniform" else totals.examples
            update = [tf.where(reported, tensor, tf.zeros_like(tensor)) for tensor in update]
            return update, tf.cast(weight, tf.float32)

        @tff.tensorflow.computation(at_server.type_signature.member, state_type)
        def current_state(flat: Any, first: Any) -> Any:
            broadcast, _ = tf.nest.pack_sequence_as(self._surveyed_specs, list(flat))
            has_started, stored = broadcast.shared.aggregator
            pairs = zip(stored, _leaves(first), strict=True)
            chosen = [tf.where(has_started, tf.cast(old, new.dtype), new) for old, new in pairs]
            return tff.structure.pack_sequence_as(state_type, chosen)

        @tff.tensorflow.computation
        def flat_result(update: Any, state: Any) -> tuple[tf.Tensor, ...]:
            pairs = zip(_leaves(state), stored_specs, strict=True)
            return *update, tf.constant(True), *(tf.cast(t, spec.dtype) for t, spec in pairs)

        voting = traced_outside(vote, totals_spec, row_spec)
        votes = voting.map(totals, rows)
        weights = [votes[len(votes) - 1]] if aggregator.is_weighted else []
        state = tff.federated_map(current_state, (at_server, process.initialize()))
        output = process.next(state, voting.select(votes, 0), *weights)
        return tff.federated_map(flat_result, (output.result, output.state)), output.measurements


def _add_survey(own: Nest, survey: Survey) -> Nest:
    broadcast, optimizer = own
    return broadcast.with_survey(survey), optimizer


def _leaves(value: Any) -> list[tf.Tensor]:
    """Flattens in the order of TFF's types, which `tf.nest` does not keep for dictionaries."""
    return tff.structure.flatten(tff.structure.from_container([value], recursive=True))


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
        traced_outside(append, stack_spec, row_spec).computation,
        traced_outside(join, stack_spec, stack_spec).computation,
        tff.federated_computation(lambda stack: stack, type_of(stack_spec)),
    )
