"""Clients one at a time: each thread loops over its part of the cohort inside one graph."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.engines.base import Cohort
from federated_opt.engines.client_side import ClientOutput, Work, joined
from federated_opt.rounds.batches import ClientData
from federated_opt.rounds.graphs import FlatFunction, specs_of, stacked_specs_of, trace
from federated_opt.rounds.state import Broadcast, ClientState, Upload, add_totals, zeros
from federated_opt.rounds.task import Rows
from federated_opt.tasks.keras_task import KerasTask
from federated_opt.tasks.task_pool import TaskPool

_COLUMNS = 7  # For each client: its two limits in the order of rows, its seed, its id and its span.


class ThreadedPhase:
    """A `Phase` for any model."""

    def __init__(
        self, tasks: TaskPool, work: Work, broadcast: Broadcast, state: ClientState
    ) -> None:
        self._tasks = tasks
        self._lanes = tasks.for_each_thread(_trace_lane(work, tasks.task, broadcast, state))
        self.result: ClientOutput = self._lanes[0].result

    def __call__(self, cohorts: Sequence[Cohort]) -> list[ClientOutput]:
        return [self._run(cohort) for cohort in cohorts]

    def _run(self, cohort: Cohort) -> ClientOutput:
        parts = cohort.divide(len(self._lanes))
        jobs = [
            functools.partial(_run_lane, lane, cohort.part(part))
            for lane, part in zip(self._lanes, parts, strict=False)
        ]
        return joined(self._tasks.run(jobs), parts)


def _run_lane(lane: FlatFunction, cohort: Cohort) -> ClientOutput:
    inputs, broadcast, jobs, states = cohort
    ends = np.cumsum([0] + [len(job.order) for job in jobs]).tolist()
    lines = [(*ends[i : i + 2], job.seed, job.client, *job.span) for i, job in enumerate(jobs)]
    table = np.array(lines, np.int64).reshape(-1, _COLUMNS)
    order = np.concatenate([np.zeros(0, np.int32), *(job.order for job in jobs)])
    return lane(broadcast, inputs.tensors, order, table, states)


def _trace_lane(
    work: Work, task: KerasTask, broadcast_spec: Broadcast, state_spec: ClientState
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
    own_specs = specs_of(output[1:])

    def many_clients(
        broadcast: Broadcast,
        examples: Rows,
        order: tf.Tensor,
        table: tf.Tensor,
        states: ClientState,
    ) -> ClientOutput:
        def add_client(index: tf.Tensor, totals: Upload, rows: Nest) -> Nest:
            first, end, seed, number, *positions = tf.unstack(table[index])
            span = tf.cast(tf.stack(positions), tf.int32)
            state = tf.nest.map_structure(lambda stacked: stacked[index], states)
            data = ClientData(examples, order[first:end], span, seed, number)
            client = one_client(broadcast, data, state)
            own = tf.nest.flatten(client[1:])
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

    table_spec = tf.TensorSpec([None, _COLUMNS], tf.int64)
    specs = data_spec.examples, data_spec.order, table_spec, stacked_specs_of(state_spec)
    return FlatFunction(many_clients, broadcast_spec, *specs)
