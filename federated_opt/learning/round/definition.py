"""A whole round, as the engines receive it."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core import curves, hparams, randomness
from federated_opt.core.curves import Curve
from federated_opt.core.round_part import Nest, RoundPart, Weights, count_bytes
from federated_opt.learning.round import hooks
from federated_opt.learning.round.client_optimizer import first_hparams
from federated_opt.learning.round.client_work import ClientWork
from federated_opt.learning.round.graphs import specs_of
from federated_opt.learning.round.server_work import ServerWork
from federated_opt.learning.round.state import (
    Broadcast,
    ByPart,
    ClientSettings,
    ClientState,
    RoundSettings,
    ServerState,
)
from federated_opt.learning.round.task import Task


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
        client_sizes: The number of training examples of every client.
    """

    client: ClientWork
    server: ServerWork
    seed: int
    batch_size: int
    client_sizes: np.ndarray

    def start(self, task: Task, weights: tuple[tf.Tensor, ...]) -> Start:
        """Returns the states from which a run with these initial weights begins."""
        trainable = tuple(weights[i] for i in task.trainable)
        client_optimizer = self.client.optimizer
        with randomness.seeded(self.seed, hooks.Noise.FIRST_STATE):
            optimizer = self.server.optimizer.initialize(specs_of(trainable))
            optimizer = tf.nest.map_structure(tf.convert_to_tensor, optimizer)
            server = ServerState(weights, optimizer, self._first_states("shared", trainable))
            client = ClientState(memory=self._first_states("memory", trainable))
            if client_optimizer.keep_state:
                given = self._unchanging.client_settings.optimizer_hparams
                client = client._replace(optimizer=client_optimizer.new_state(trainable, given))
        return Start(server, self.broadcast(server, rounds_done=0), client)

    def broadcast(self, state: ServerState, rounds_done: int) -> Broadcast:
        """Returns what the clients of the next round receive."""
        settings = self._unchanging.settings._replace(
            rounds_done=tf.constant(rounds_done), hparams=self._hparams(rounds_done)
        )
        return Broadcast(state.weights, state.shared, settings, self._unchanging.client_settings)

    def bytes_down(self, task: Task, state: ServerState) -> int:
        """Returns what one client receives. Weights that never change are not sent again."""
        weights = [state.weights[i] for i in (*task.trainable, *task.statistics)]
        pairs = zip(self._parts, state.shared, strict=True)
        return count_bytes([weights, [shared for (part, _), shared in pairs if part.sends_shared]])

    @functools.cached_property
    def _unchanging(self) -> Broadcast:
        """The fields of a broadcast that are the same in every round."""
        optimizer, sizes = self.client.optimizer.optimizer, self.client_sizes
        population = len(sizes) if self.server.aggregator.weighting == "uniform" else sizes.sum()
        settings = RoundSettings(
            np.int64(self.seed), 0, ByPart(), np.float64(population), sizes.mean()
        )
        client = ClientSettings(first_hparams(optimizer), self.batch_size)
        return tf.nest.map_structure(
            tf.convert_to_tensor, Broadcast((), ByPart(), settings, client)
        )

    @functools.cached_property
    def _parts(self) -> list[tuple[RoundPart, dict[str, Curve]]]:
        parts = self.client.algorithm, self.client.aggregator
        return [(part, curves.curves_of(part)) for part in parts]

    def _hparams(self, rounds_done: int) -> ByPart:
        # Schedules are followed out here, so that the graphs see plain numbers.
        return ByPart(
            *(
                {name: _value(curve, rounds_done) for name, curve in by_name.items()}
                for _, by_name in self._parts
            )
        )

    def _first_states(self, method: str, weights: Weights) -> ByPart:
        """Returns what the algorithm's and the aggregator's `shared`, or `memory`, return."""
        dtype = hooks.client_dtype(weights)
        states: list[Nest] = []
        for (part, _), values in zip(self._parts, self._hparams(0), strict=True):
            first = getattr(hooks.bound(part, values, dtype), method)
            state = first(hooks.floats_as(dtype, weights))
            state = hooks.as_tensors(part, f"the result of `{method}`", state)
            states.append(hooks.floats_as(dtype, state))
        return ByPart(*states)


def _value(curve: Curve, rounds_done: int) -> tf.Tensor:
    """Rounds the level to 32 bits, as an optimizer's state does, and applies the schedule."""
    level = hparams.as_float64(float(hparams.store(curve.valid, curve.level)))
    return level if curve.factor is None else level * curve.factor(hparams.as_float64(rounds_done))
