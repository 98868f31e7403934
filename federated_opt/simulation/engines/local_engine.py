"""The `local` engine: each thread loops over its share of the cohort inside one graph."""

import functools
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core.protocol import Optimizer
from federated_opt.simulation.round import client_work
from federated_opt.simulation.round.client_loop import ClientData
from federated_opt.simulation.round.client_work import Broadcast, ClientWork, ServerState, Totals
from federated_opt.simulation.round.cohorts import Assignment
from federated_opt.simulation.tasks.keras_task import KerasTask
from federated_opt.simulation.tasks.task_pool import TaskPool, specs_of, trace

_ORDER = tf.TensorSpec([None, None], tf.int32)


class Clients:
    """The client side, traced for one kind of optimizer."""

    def __init__(
        self, replicas: TaskPool, work: ClientWork, broadcast: Broadcast, keep_state: bool
    ) -> None:
        self._replicas, self._work, self._keep_state = replicas, work, keep_state
        shared = specs_of(broadcast), *replicas.task.specs(), _ORDER
        function: Callable[..., Any]
        if keep_state:
            totals = client_work.zero_totals(replicas.first, broadcast.weights)
            state = work.initial_state(replicas.first, broadcast)
            function, own = (
                self._one_client,
                (tf.TensorSpec([], tf.int64), *specs_of((totals, state))),
            )
        else:
            function, own = self._many_clients, (tf.TensorSpec([None, 3], tf.int64),)
        self._functions = [
            trace(functools.partial(function, r), *shared, *own) for r in replicas.all
        ]

    def run(
        self,
        broadcast: Broadcast,
        x: tf.Tensor,
        y: tf.Tensor,
        cohort: Sequence[Assignment],
        states: Mapping[int, Any],
    ) -> tuple[list[Totals], dict[int, Any]]:
        """Returns each thread's totals, and the new states of clients that keep theirs."""
        new_states: dict[int, Any] = {}

        def stateless_lane(function: Callable[..., Any], share: list[Assignment]) -> Totals:
            ends = np.cumsum([0] + [job.order.shape[1] for job in share]).tolist()
            table = [(ends[i], ends[i + 1], job.seed) for i, job in enumerate(share)]
            order = (
                np.concatenate([job.order for job in share], axis=1)
                if share
                else np.zeros((0, 0), np.int32)
            )
            return function(broadcast, x, y, order, np.array(table, np.int64).reshape(-1, 3))

        def stateful_lane(function: Callable[..., Any], share: list[Assignment]) -> Totals:
            totals = client_work.zero_totals(self._replicas.first, broadcast.weights)
            for job in share:
                state = states.get(job.client) or self._work.initial_state(
                    self._replicas.first, broadcast
                )
                totals, new_states[job.client] = function(
                    broadcast, x, y, job.order, np.int64(job.seed), totals, state
                )
            return totals

        lane = stateful_lane if self._keep_state else stateless_lane
        shares = balance(cohort, len(self._functions), int(broadcast.batch_size))
        jobs = [functools.partial(lane, *job) for job in zip(self._functions, shares, strict=True)]
        return self._replicas.run(jobs), new_states

    def _many_clients(
        self,
        replica: KerasTask,
        broadcast: Broadcast,
        x: tf.Tensor,
        y: tf.Tensor,
        order: tf.Tensor,
        table: tf.Tensor,
    ) -> Totals:
        """Each line of `table` has a client's first and last column in `order`, and its seed."""

        def add_client(index: tf.Tensor, totals: Totals) -> tuple[tf.Tensor, Totals]:
            start, end, seed = tf.unstack(table[index])
            share, _ = self._work.update(
                replica, broadcast, ClientData(x, y, order[:, start:end], seed)
            )
            return index + 1, client_work.add(totals, share)

        count, initial = (
            tf.shape(table)[0],
            (0, client_work.zero_totals(replica, broadcast.weights)),
        )
        return tf.while_loop(
            lambda index, _: index < count, add_client, initial, parallel_iterations=1
        )[1]

    def _one_client(
        self,
        replica: KerasTask,
        broadcast: Broadcast,
        x: tf.Tensor,
        y: tf.Tensor,
        order: tf.Tensor,
        seed: tf.Tensor,
        totals: Totals,
        state: Any,
    ) -> tuple[Totals, Any]:
        share, new_state = self._work.update(
            replica, broadcast, ClientData(x, y, order, seed), state
        )
        was_dropped = share.counts[-1] > 0
        return client_work.add(totals, share), tf.cond(
            was_dropped, lambda: state, lambda: new_state
        )


def trace_server(
    replicas: TaskPool, optimizer: Optimizer, state: ServerState
) -> Callable[..., Any]:
    """Returns the server's step, as a function of its state and each thread's totals."""

    def step(state: ServerState, lanes: list[Totals]) -> Any:
        return client_work.server_update(optimizer, replicas.first, state, client_work.add(*lanes))

    totals = specs_of(client_work.zero_totals(replicas.first, state.broadcast.weights))
    traced = trace(step, specs_of(_with_hparams(state, ())), [totals] * len(replicas.all))

    def run(state: ServerState, lanes: list[Totals]) -> Any:
        # The clients' hyperparameters go around the graph, so it serves any client optimizer.
        new_state, metrics = traced(_with_hparams(state, ()), lanes)
        return _with_hparams(new_state, state.broadcast.hparams), metrics

    return run


def _with_hparams(state: ServerState, hparams: Any) -> ServerState:
    return state._replace(broadcast=state.broadcast._replace(hparams=hparams))


def balance(cohort: Sequence[Assignment], lanes: int, batch_size: int) -> list[list[Assignment]]:
    """Shares out the cohort: the largest client first, each to the least loaded thread."""
    shares: list[list[Assignment]] = [[] for _ in range(lanes)]
    loads = [(0, lane) for lane in range(lanes)]
    for job in sorted(cohort, key=lambda job: -job.order.size):
        load, lane = loads[0]
        shares[lane].append(job)
        # Starting and finishing a client costs about as much as one more batch.
        heapq.heapreplace(loads, (load + job.order.size + batch_size, lane))
    return shares
