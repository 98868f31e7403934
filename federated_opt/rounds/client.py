"""The client's side of a round: train, upload, encode."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm, Client
from federated_opt.algorithms.base import defines
from federated_opt.core import randomness
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import as_float64
from federated_opt.core.round_part import Nest, Weights
from federated_opt.rounds import hooks
from federated_opt.rounds.batches import Batches
from federated_opt.rounds.client_loop import ClientLoop
from federated_opt.rounds.client_optimizer import ClientOptimizer, Descent
from federated_opt.rounds.sharing import Sharing
from federated_opt.rounds.state import Broadcast, ByPart, ClientResult, ClientState, Measured
from federated_opt.rounds.task import Task, replaced
from federated_opt.rounds.uploads import EXTRAS, STATISTICS, SURVEY, UPDATE, Uploads, bytes_of
from federated_opt.rounds.whole_data import WholeData


class Trained(NamedTuple):
    """A client after its last step.

    Attributes:
        weights: All of the model's weights.
        optimizer: The optimizer's state.
        loss: The mean loss over the steps' examples.
        client: What the algorithm knows of the client.
        report: What the model has measured.
    """

    weights: tuple[tf.Tensor, ...]
    optimizer: Nest
    loss: tf.Tensor
    client: Client
    report: Nest


@dataclasses.dataclass(frozen=True)
class ClientWork:
    """What every client does."""

    optimizer: ClientOptimizer
    algorithm: Algorithm
    aggregator: Aggregator
    sharing: Sharing
    uploads: Uploads

    @property
    def has_survey(self) -> bool:
        """Whether a round begins with `survey`."""
        return defines(self.algorithm, "survey")

    def survey(
        self, task: Task, broadcast: Broadcast, batches: Batches, state: ClientState
    ) -> ClientResult:
        """Returns one client's part of the survey. An answer that is not finite counts for none."""
        broadcast = self._with_private(broadcast, state)
        with randomness.seeded(batches.seed, hooks.Noise.SURVEY):
            algorithm, client, _ = self._prepare(task, broadcast, batches, state)
            answer = hooks.as_tensors(algorithm, "the result of `survey`", algorithm.survey(client))
        if _identities([client.memory, client.scratch]) != _identities(state.memory.algorithm):
            raise InputError(
                f"In {algorithm.name}, what `survey` assigns would be lost. Assign it in `begin`."
            )
        reports = hooks.all_finite([answer, client.weight]) & (batches.examples > 0)
        upload = self.uploads.pack(reports, batches.examples, {SURVEY: answer})
        size = bytes_of(upload, message_bytes=0)
        return ClientResult(upload, ClientState(), _vector(Measured(0, 0, 0, size, size)))

    def run(
        self, task: Task, broadcast: Broadcast, batches: Batches, state: ClientState
    ) -> ClientResult:
        """Runs one client's round. If it sends anything that is not finite, it is dropped."""
        received, broadcast = _identities(broadcast.shared), self._with_private(broadcast, state)
        with randomness.seeded(batches.seed, hooks.Noise.CLIENT):
            trained = self.train(task, broadcast, batches, state)
            update, statistics = (
                tuple(broadcast.weights[i] - trained.weights[i] for i in positions)
                for positions in (task.trainable, self.sharing.statistics)
            )
            extras, algorithm_memory = self._upload(broadcast, trained.client, update)
            sent = self.sharing.shared_part(extras.pop("update"))
            message, size, aggregator_memory = self._encode(broadcast, trained.client, sent, state)
        if _identities(broadcast.shared) != received:
            raise InputError(
                "A client cannot change an entry of `client.shared`. Upload the change, and apply "
                "it to `server.shared`."
            )

        private = self.sharing.private_part(trained.weights)
        reported = hooks.all_finite([update, statistics, private, sent, extras, message])
        reported &= batches.examples > 0  # Only stock TFF's data sets can be empty.
        items = {UPDATE: message, EXTRAS: extras, STATISTICS: statistics}
        upload = self.uploads.pack(reported, batches.examples, items)
        measured = Measured(reported, batches.examples, trained.loss, bytes_of(upload, size), 0)
        new_state = ClientState(
            trained.optimizer if self.optimizer.keep_state else (),
            ByPart(algorithm_memory, aggregator_memory),
            private,
        )
        return ClientResult(
            upload,
            tf.nest.map_structure(lambda new, old: tf.where(reported, new, old), new_state, state),
            _vector(measured),
            tf.nest.map_structure(
                lambda t: tf.where(reported, t, tf.zeros_like(t)), trained.report
            ),
        )

    def train(
        self, task: Task, broadcast: Broadcast, batches: Batches, state: ClientState
    ) -> Trained:
        """Takes one client's local steps."""
        algorithm, client, descent = self._prepare(task, broadcast, batches, state)
        received = tuple(broadcast.weights[i] for i in task.trainable)
        first = hooks.conform(algorithm, "the result of `begin`", algorithm.begin(client), received)
        client.memory = hooks.conform(
            algorithm, "`client.memory`", client.memory, state.memory.algorithm
        )
        client.scratch = hooks.as_tensors(algorithm, "`client.scratch`", client.scratch)
        task.start(broadcast.weights, batches.seed)
        task.hold(first)
        last = ClientLoop(task, algorithm, client, batches).run(descent)

        client.memory, client.scratch = last.memory, last.scratch
        weights = replaced(broadcast.weights, task.trained())
        loss = last.loss_sum / tf.cast(batches.examples_used, tf.float64)
        return Trained(weights, last.optimizer, loss, client, task.report())

    def _with_private(self, broadcast: Broadcast, state: ClientState) -> Broadcast:
        return broadcast._replace(
            weights=self.sharing.with_private(broadcast.weights, state.private)
        )

    def _prepare(
        self, task: Task, broadcast: Broadcast, batches: Batches, state: ClientState
    ) -> tuple[Algorithm, Client, Descent]:
        """Returns the algorithm with this round's numbers, what it is told, and the optimizer."""
        received, settings = tuple(broadcast.weights[i] for i in task.trainable), broadcast.settings
        dtype, steps = hooks.client_dtype(received), batches.steps
        descent = self.optimizer.begin(broadcast, received, state.optimizer)
        examples = tf.cast(batches.examples, dtype)
        whole = WholeData(task, broadcast.weights, batches)
        client = Client(
            weights=hooks.floats_as(dtype, received),
            shared=broadcast.shared.algorithm,
            memory=state.memory.algorithm,
            scratch={},
            survey=hooks.floats_as(dtype, settings.survey),
            round=tf.cast(settings.rounds_done + 1, dtype),
            examples=examples,
            steps=tf.cast(steps, dtype),
            weight=tf.ones((), dtype) if self.aggregator.weighting == "uniform" else examples,
            _relative_size=lambda: examples / tf.cast(settings.known("mean_examples"), dtype),
            _mean_rate=lambda: tf.cast(descent.mean_rate(steps), dtype),
            _hparams=lambda: hooks.floats_as(dtype, dict(descent.first_hparams())),
            _loss=lambda: tf.cast(whole.loss(), dtype),
            _full_gradient=lambda: hooks.floats_as(dtype, whole.gradient()),
        )
        return hooks.bound(self.algorithm, settings.hparams.algorithm, dtype), client, descent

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
        dtype, memory = hooks.client_dtype(client.weights), state.memory.aggregator
        aggregator = hooks.bound(self.aggregator, broadcast.settings.hparams.aggregator, dtype)
        client = dataclasses.replace(
            client,
            weights=self.sharing.shared_part(client.weights),
            shared=broadcast.shared.aggregator,
            memory=memory,
            scratch={},
        )
        message = aggregator.encode(client, update)
        message = hooks.as_tensors(aggregator, "the result of `encode`", message)
        return (
            message,
            as_float64(aggregator.bytes_sent(message)),
            hooks.conform(aggregator, "`client.memory`", client.memory, memory),
        )


def _identities(structure: Nest) -> list[int]:
    return [id(tensor) for tensor in tf.nest.flatten(structure)]


def _vector(measured: Measured) -> tf.Tensor:
    return tf.stack([tf.cast(value, tf.float64) for value in measured])
