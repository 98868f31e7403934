"""A whole round, as the engines receive it."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms.base import Algorithm, defines
from federated_opt.core import curves, hparams, randomness
from federated_opt.core.curves import Curve
from federated_opt.core.protocol import Optimizer
from federated_opt.core.round_part import Nest, RoundPart, Weights, count_bytes
from federated_opt.rounds import hooks
from federated_opt.rounds.client import ClientWork
from federated_opt.rounds.client_optimizer import ClientOptimizer, first_hparams
from federated_opt.rounds.graphs import specs_of
from federated_opt.rounds.server import ServerWork
from federated_opt.rounds.sharing import Sharing
from federated_opt.rounds.state import (
    Broadcast,
    ByPart,
    ClientSettings,
    ClientState,
    RoundSettings,
    ServerState,
)
from federated_opt.rounds.task import Task
from federated_opt.rounds.uploads import Uploads


def sides(
    task: Task,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer,
    algorithm: Algorithm,
    aggregator: Aggregator,
    server_zeros: tuple[str, ...] = (),
    weights: Weights = (),
    cohort_size: int | None = None,
) -> tuple[ClientWork, ServerWork]:
    """Returns the two sides of a round. Only a factory of TFF needs to see the model's weights."""
    is_held = defines(algorithm, "client_optimizer_gradient")
    client_optimizer = dataclasses.replace(client_optimizer, is_held_by_server=is_held)
    sharing = Sharing.of(task, algorithm, aggregator)
    uploads = Uploads.of(task, (algorithm, aggregator), sharing, weights, cohort_size)
    return (
        ClientWork(client_optimizer, algorithm, aggregator, sharing, uploads),
        ServerWork(
            server_optimizer,
            algorithm,
            aggregator,
            client_optimizer,
            sharing,
            uploads,
            server_zeros,
        ),
    )


class Start(NamedTuple):
    """The values of a first round. Every later round has the same structures and shapes."""

    server: ServerState
    broadcast: Broadcast
    client: ClientState


@dataclasses.dataclass(frozen=True)
class Round:
    """The two sides of a round, with the numbers that one run gives them.

    Attributes:
        seed: The run's seed.
        client_sizes: The number of training examples of every client, if that is known.
        clients_per_round: The cohort's configured size, likewise.
    """

    client: ClientWork
    server: ServerWork
    seed: int | tf.Tensor
    batch_size: int
    client_sizes: np.ndarray | None
    clients_per_round: int | None

    def start(self, task: Task, weights: tuple[tf.Tensor, ...]) -> Start:
        """Returns the states from which a run with these initial weights begins."""
        trainable = tuple(weights[i] for i in task.trainable)
        client_optimizer = self.client.optimizer
        with randomness.seeded(self.seed, hooks.Noise.FIRST_STATE):
            optimizer = self.server.optimizer.initialize(specs_of(trainable))
            optimizer = tf.nest.map_structure(tf.convert_to_tensor, optimizer)
            server = ServerState(
                weights,
                optimizer,
                self._first_states("shared", trainable),
                processes=self.server.uploads.first_process_states(),
            )
            client = ClientState(
                (),
                self._first_states("memory", trainable),
                self.client.sharing.private_part(weights),
            )
            given = self._unchanging.client_settings.optimizer_hparams
            if client_optimizer.keep_state:
                client = client._replace(optimizer=client_optimizer.new_state(trainable, given))
            if client_optimizer.is_held_by_server:
                held = client_optimizer.new_state(trainable, given)
                server = server._replace(client_optimizer=held)
        return Start(server, self.broadcast(server, rounds_done=0), client)

    def broadcast(
        self, state: ServerState, rounds_done: int | tf.Tensor, levels: ByPart | None = None
    ) -> Broadcast:
        """Returns what the clients of the next round receive, under these `levels` if given."""
        settings = self._unchanging.settings._replace(
            rounds_done=tf.convert_to_tensor(rounds_done),
            hparams=self._hparams(rounds_done, levels or self.levels),
        )
        for_clients = self._unchanging.client_settings
        return Broadcast(state.weights, state.shared, settings, for_clients, state.client_optimizer)

    def bytes_down(self, state: ServerState) -> int:
        """Returns what one client receives. Weights that never change are not sent again."""
        sharing = self.client.sharing
        travelling = {*sharing.trainable, *sharing.statistics}.difference(sharing.private)
        weights = [state.weights[i] for i in travelling]
        pairs = zip(self._parts, state.shared, strict=True)
        states = [shared for (part, _), shared in pairs if part.sends_shared]
        held = self.client.optimizer.bytes_down(state.client_optimizer)
        return count_bytes([weights, states]) + held

    @functools.cached_property
    def levels(self) -> ByPart:
        """The hyperparameters before their schedules, in 32 bits as in an optimizer's state."""
        return ByPart(
            *(
                {name: hparams.store(curve.valid, curve.level) for name, curve in by_name.items()}
                for _, by_name in self._parts
            )
        )

    @functools.cached_property
    def _unchanging(self) -> Broadcast:
        """The fields of a broadcast that are the same in every round."""
        optimizer = self.client.optimizer.optimizer
        population: dict[str, np.float64] = {}
        if (sizes := self.client_sizes) is not None:
            weight = len(sizes) if self.server.aggregator.weighting == "uniform" else sizes.sum()
            population.update(weight=np.float64(weight), mean_examples=sizes.mean())
        if self.clients_per_round is not None:
            population.update(clients_per_round=np.float64(self.clients_per_round))
        settings = RoundSettings(tf.cast(self.seed, tf.int64), 0, ByPart(), population)
        client = ClientSettings(first_hparams(optimizer), self.batch_size)
        return tf.nest.map_structure(
            tf.convert_to_tensor, Broadcast((), ByPart(), settings, client)
        )

    @functools.cached_property
    def _parts(self) -> list[tuple[RoundPart, dict[str, Curve]]]:
        parts = self.client.algorithm, self.client.aggregator
        return [(part, curves.curves_of(part)) for part in parts]

    def _hparams(self, rounds_done: int | tf.Tensor, levels: ByPart) -> ByPart:
        # Schedules are followed out here, so that the graphs see plain numbers.
        return ByPart(
            *(
                {name: _value(curve, own[name], rounds_done) for name, curve in by_name.items()}
                for (_, by_name), own in zip(self._parts, levels, strict=True)
            )
        )

    def _first_states(self, method: str, trainable: Weights) -> ByPart:
        """Returns what the algorithm's and the aggregator's `shared`, or `memory`, return."""
        dtype = hooks.client_dtype(trainable)
        seen = trainable, self.client.sharing.shared_part(trainable)
        states: list[Nest] = []
        for (part, _), values, weights in zip(
            self._parts, self._hparams(0, self.levels), seen, strict=True
        ):
            first = getattr(hooks.bound(part, values, dtype), method)
            state = first(hooks.floats_as(dtype, weights))
            state = hooks.as_tensors(part, f"the result of `{method}`", state)
            states.append(hooks.floats_as(dtype, state))
        return ByPart(*states)


def _value(curve: Curve, stored: Nest, rounds_done: int | tf.Tensor) -> tf.Tensor:
    level = hparams.as_float64(stored)
    return level if curve.factor is None else level * curve.factor(hparams.as_float64(rounds_done))
