"""One client's examples in one round, as the batches that a graph loop goes through."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.rounds.cohorts import Assignment
from federated_opt.rounds.state import Broadcast
from federated_opt.rounds.task import Batch, Rows

State = TypeVar("State")


class Place(NamedTuple):
    """Where a batch stands in a client's round.

    Attributes:
        steps_taken: The number of batches before it.
        position: Another number for every batch, which seeds its noise.
    """

    steps_taken: tf.Tensor
    position: tf.Tensor


class Batches(Protocol):
    """What a round needs of a client's data. The counts are int32."""

    @property
    def client(self) -> tf.Tensor:
        """The client's place among all clients."""

    @property
    def seed(self) -> tf.Tensor:
        """Seeds the client's noise in this round."""

    @property
    def examples(self) -> tf.Tensor:
        """The number of the client's examples."""

    @property
    def steps(self) -> tf.Tensor:
        """The number of batches that it trains on."""

    @property
    def examples_used(self) -> tf.Tensor:
        """The sum of those batches' sizes."""

    def train(self, step: Callable[[State, Batch, Place], State], state: State) -> State:
        """Passes a state through a step for every batch, and returns the last state."""

    def sum_over_examples(self, sum_of: Callable[[Batch], State], zero: State) -> State:
        """Adds a function's results over batches that hold each example once."""


class ClientData(NamedTuple):
    """What one client trains on in one round.

    Attributes:
        order: Its rows among `examples` in the order of training, for whole epochs end to end.
        span: The length of an epoch, and the positions in `order` at which it begins and ends.
    """

    examples: Rows
    order: tf.Tensor
    span: tf.Tensor
    seed: tf.Tensor
    client: tf.Tensor

    @classmethod
    def of(cls, examples: Rows, job: Assignment) -> "ClientData":
        """Returns the data for an assignment among these examples."""
        span = np.array(job.span, np.int32)
        return cls(examples, job.order, span, np.int64(job.seed), np.int64(job.client))

    @classmethod
    def specs(cls, examples: Rows) -> "ClientData":
        """Returns the specs for examples with these specs."""
        order, span = tf.TensorSpec([None], tf.int32), tf.TensorSpec([3], tf.int32)
        return cls(examples, order, span, *[tf.TensorSpec([], tf.int64)] * 2)

    def batches(self, broadcast: Broadcast) -> Batches:
        """Returns the examples in batches of this round's size."""
        epoch_size, begin, end = tf.unstack(self.span)
        return RowBatches(self, epoch_size, begin, end, broadcast.client_settings.batch_size)


@dataclasses.dataclass(frozen=True)
class RowBatches:
    """Cuts a client's epochs into batches. An epoch's last batch is short, never padded."""

    data: ClientData
    examples: tf.Tensor
    begin: tf.Tensor
    end: tf.Tensor
    batch_size: tf.Tensor

    @property
    def client(self) -> tf.Tensor:
        return self.data.client

    @property
    def seed(self) -> tf.Tensor:
        return self.data.seed

    @property
    def steps(self) -> tf.Tensor:
        return self._count_before(self.end)

    @property
    def examples_used(self) -> tf.Tensor:
        return self.end - self.begin

    def train(self, step: Callable[[State, Batch, Place], State], state: State) -> State:
        return self._loop(step, state, self.begin, self.end)

    def sum_over_examples(self, sum_of: Callable[[Batch], State], zero: State) -> State:
        def add(total: State, batch: Batch, _: Place) -> State:
            return tf.nest.map_structure(tf.add, total, sum_of(batch))

        return self._loop(add, zero, tf.constant(0), self.examples)

    def _loop(
        self,
        step: Callable[[State, Batch, Place], State],
        first: State,
        begin: tf.Tensor,
        end: tf.Tensor,
    ) -> State:
        def next_batch(position: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
            size = tf.minimum(self.batch_size, self.examples - position % self.examples)
            batch = self.data.examples.batch(self._rows(position, size), size)
            place = Place(self._count_before(position), position)
            return position + size, step(state, batch, place)

        return self._while(lambda position, _: position < end, next_batch, (begin, first))[1]

    def _rows(self, position: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return tf.slice(self.data.order, [position], [size])

    def _while(self, condition: Nest, body: Nest, first: Nest) -> Nest:
        return tf.while_loop(condition, body, first, parallel_iterations=1)

    def _count_before(self, position: tf.Tensor) -> tf.Tensor:
        """Returns the number of this round's batches before a position."""
        per_epoch = (self.examples - 1) // self.batch_size + 1
        epochs, rest = position // self.examples, position % self.examples
        return epochs * per_epoch + (rest - self.begin) // self.batch_size
