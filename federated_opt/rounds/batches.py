"""One client's examples in one round, as the batches that a graph loop goes through."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.rounds.state import Broadcast
from federated_opt.rounds.task import Batch, Rows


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

    def train(self, step: Callable[[Nest, Batch, Place], Nest], state: Nest) -> Nest:
        """Passes a state through a step for every batch, and returns the last state."""

    def sum_over_examples(self, sum_of: Callable[[Batch], Nest], zero: Nest) -> Nest:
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

    @classmethod
    def specs(cls, examples: Rows) -> "ClientData":
        """Returns the specs for examples with these specs."""
        return cls(
            examples,
            tf.TensorSpec([None], tf.int32),
            tf.TensorSpec([3], tf.int32),
            tf.TensorSpec([], tf.int64),
        )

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
    def seed(self) -> tf.Tensor:
        return self.data.seed

    @property
    def steps(self) -> tf.Tensor:
        return self._count_before(self.end)

    @property
    def examples_used(self) -> tf.Tensor:
        return self.end - self.begin

    def train(self, step: Callable[[Nest, Batch, Place], Nest], state: Nest) -> Nest:
        return self._loop(step, state, self.begin, self.end)

    def sum_over_examples(self, sum_of: Callable[[Batch], Nest], zero: Nest) -> Nest:
        def add(total: Nest, batch: Batch, _: Place) -> Nest:
            return tf.nest.map_structure(tf.add, total, sum_of(batch))

        return self._loop(add, zero, tf.constant(0), self.examples)

    def _loop(
        self,
        step: Callable[[Nest, Batch, Place], Nest],
        first: Nest,
        begin: tf.Tensor,
        end: tf.Tensor,
    ) -> Nest:
        def next_batch(position: tf.Tensor, state: Nest) -> tuple[tf.Tensor, Nest]:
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
