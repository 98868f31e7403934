"""The client's side of a round: train, upload, encode."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm, Client
from federated_opt.core import randomness
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import as_float64
from federated_opt.core.round_part import Nest, Weights, count_bytes
from federated_opt.learning.round import hooks
from federated_opt.learning.round.client_loop import Batches, ClientLoop
from federated_opt.learning.round.client_optimizer import ClientOptimizer, Descent
from federated_opt.learning.round.state import (
    Broadcast,
    ByPart,
    ClientData,
    ClientOutput,
    ClientState,
    Stack,
    Totals,
)
from federated_opt.learning.round.task import Task, replaced


class Trained(NamedTuple):
    """A client after its last step.

    Attributes:
        weights: All of the model's weights.
        optimizer: The optimizer's state.
        loss: The mean loss over the steps' examples.
        client: What the algorithm knows of the client.
    """

    weights: tuple[tf.Tensor, ...]
    optimizer: Nest
    loss: tf.Tensor
    client: Client


@dataclasses.dataclass(frozen=True)
class ClientWork:
    """What every client does."""

    optimizer: ClientOptimizer
    algorithm: Algorithm
    aggregator: Aggregator

    def run(
        self, task: Task, broadcast: Broadcast, data: ClientData, state: ClientState
    ) -> ClientOutput:
        """Runs one client's round. If it sends anything that is not finite, it is dropped."""
        received = tf.nest.flatten(broadcast.shared)
        with randomness.seeded(data.seed, hooks.Noise.CLIENT):
            trained = self.train(task, broadcast, data, state)
            update, statistics = (
                tuple(broadcast.weights[i] - trained.weights[i] for i in positions)
                for positions in (task.trainable, task.statistics)
            )
            extras, algorithm_memory = self._upload(broadcast, trained.client, update)
            sent = extras.pop("update")
            message, size, aggregator_memory = self._encode(broadcast, trained.client, sent, state)
        if list(map(id, tf.nest.flatten(broadcast.shared))) != list(map(id, received)):
            raise InputError(
                "A client cannot change an entry of `client.shared`. Upload the change, and apply "
                "it to `server.shared`."
            )

        reported = hooks.all_finite([update, statistics, sent, extras, message])
        clients = tf.cast(reported, tf.float64)
        examples = clients * tf.cast(data.span[0], tf.float64)
        weight = clients if self.aggregator.weighting == "uniform" else examples
        size += count_bytes([extras, statistics])
        totals = Totals(
            clients=clients,
            examples=examples,
            loss=_times(examples, trained.loss),
            bytes_up=size,
            message=() if self.aggregator.stacks else _times(weight, message),
            extras=_times(weight, extras),
            statistics=_times(weight, statistics),
        )
        new_state = ClientState(
            trained.optimizer if self.optimizer.keep_state else (),
            ByPart(algorithm_memory, aggregator_memory),
        )
        return ClientOutput(
            totals,
            Stack(reported, message) if self.aggregator.stacks else (),
            tf.nest.map_structure(lambda new, old: tf.where(reported, new, old), new_state, state),
        )

    def train(
        self, task: Task, broadcast: Broadcast, data: ClientData, state: ClientState
    ) -> Trained:
        """Takes one client's local steps."""
        received = tuple(broadcast.weights[i] for i in task.trainable)
        dtype = hooks.client_dtype(received)
        algorithm = hooks.bound(self.algorithm, broadcast.settings.hparams.algorithm, dtype)
        batches = Batches.of(data, broadcast.client_settings.batch_size)
        steps = batches.count_before(batches.end)
        descent = self.optimizer.begin(broadcast, received, state.optimizer)
        examples = tf.cast(batches.epoch_size, dtype)

        def received_loss() -> tf.Tensor:
            task.start(broadcast.weights, data.seed)
            task.hold(received)
            return tf.cast(batches.mean_over_an_epoch(task.loss_sum), dtype)

        client = Client(
            weights=hooks.floats_as(dtype, received),
            shared=broadcast.shared.algorithm,
            memory=state.memory.algorithm,
            scratch={},
            round=tf.cast(broadcast.settings.rounds_done + 1, dtype),
            examples=examples,
            steps=tf.cast(steps, dtype),
            relative_size=examples / tf.cast(broadcast.settings.mean_examples, dtype),
            weight=tf.ones((), dtype) if self.aggregator.weighting == "uniform" else examples,
            _mean_rate=lambda: tf.cast(_mean_rate(descent, steps), dtype),
            _hparams=lambda: hooks.floats_as(dtype, dict(descent.first_hparams())),
            _loss=received_loss,
        )

        first = hooks.conform(algorithm, "the result of `begin`", algorithm.begin(client), received)
        client.memory = hooks.conform(
            algorithm, "`client.memory`", client.memory, state.memory.algorithm
        )
        client.scratch = hooks.as_tensors(algorithm, "`client.scratch`", client.scratch)
        task.start(broadcast.weights, data.seed)
        task.hold(first)
        last = ClientLoop(task, algorithm, client, batches).run(descent)

        client.memory, client.scratch = last.memory, last.scratch
        weights = replaced(broadcast.weights, task.trained())
        loss = last.loss_sum / tf.cast(batches.end - batches.begin, tf.float64)
        return Trained(weights, last.optimizer, loss, client)

    def _upload(
        self, broadcast: Broadcast, client: Client, update: Weights
    ) -> tuple[dict[str, Nest], Nest]:
        """Returns the algorithm's entries, and its new memory."""
        dtype, memory = hooks.client_dtype(update), client.memory
        algorithm = hooks.bound(self.algorithm, broadcast.settings.hparams.algorithm, dtype)
        update = hooks.floats_as(dtype, update)
        client = dataclasses.replace(client)
        entries = algorithm.upload(client, update)
        if not isinstance(entries, Mapping) or "update" not in entries:
            raise InputError(
                f'In {algorithm.name}, `upload` must return a dictionary with an entry "update".'
            )
        sent = hooks.conform(algorithm, 'the uploaded "update"', entries["update"], update)
        tensors = hooks.as_tensors(algorithm, "the result of `upload`", {**entries, "update": sent})
        return tensors, hooks.conform(algorithm, "`client.memory`", client.memory, memory)

    def _encode(
        self, broadcast: Broadcast, client: Client, update: Weights, state: ClientState
    ) -> tuple[Nest, tf.Tensor, Nest]:
        """Returns the aggregator's message, its size in bytes, and the new memory."""
        dtype, memory = hooks.client_dtype(update), state.memory.aggregator
        aggregator = hooks.bound(self.aggregator, broadcast.settings.hparams.aggregator, dtype)
        client = dataclasses.replace(
            client, shared=broadcast.shared.aggregator, memory=memory, scratch={}
        )
        message = aggregator.encode(client, update)
        message = hooks.as_tensors(aggregator, "the result of `encode`", message)
        return (
            message,
            as_float64(aggregator.bytes_sent(message)),
            hooks.conform(aggregator, "`client.memory`", client.memory, memory),
        )


def _mean_rate(descent: Descent, steps: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.map_fn(descent.rate, tf.range(steps), fn_output_signature=tf.float64))


def _times(weight: tf.Tensor, structure: Nest) -> Nest:
    """Weights in float64. With a weight of zero, even NaN becomes zero."""
    return tf.nest.map_structure(
        lambda tensor: tf.math.multiply_no_nan(tf.cast(tensor, tf.float64), weight), structure
    )
