"""A client's `tf.data.Dataset` as its batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Nest
from federated_opt.rounds.batches import Place, State
from federated_opt.rounds.task import Batch


@dataclasses.dataclass(frozen=True)
class DatasetBatches:
    """`Batches` in which every element is one step. As in TFF, a repeated example counts again.

    Attributes:
        size_of: Returns the number of examples in an element.
    """

    dataset: Any
    seed: tf.Tensor
    size_of: Callable[[Nest], tf.Tensor]
    steps: tf.Tensor
    examples: tf.Tensor

    @classmethod
    def of(
        cls, dataset: Any, seed: tf.Tensor, size_of: Callable[[Nest], tf.Tensor]
    ) -> "DatasetBatches":
        """Counts the data in a pass of its own, since algorithms may ask before they train."""
        steps, examples = dataset.reduce(
            (0, 0), lambda counts, element: (counts[0] + 1, counts[1] + size_of(element))
        )
        return cls(dataset, seed, size_of, steps, examples)

    @property
    def client(self) -> tf.Tensor:
        raise InputError("TFF does not say which client a data set is, so there is no `client.id`.")

    @property
    def examples_used(self) -> tf.Tensor:
        return self.examples

    def train(self, step: Callable[[State, Batch, Place], State], state: State) -> State:
        # `Dataset.reduce` would take a list in the state for a tensor, so the state goes flat.
        def flat_step(carried: tuple[tf.Tensor, ...], element: Nest) -> tuple[tf.Tensor, ...]:
            taken, *leaves = carried
            batch, place = Batch(element, (), (), self.size_of(element)), Place(taken, taken)
            new = step(tf.nest.pack_sequence_as(state, leaves), batch, place)
            return taken + 1, *tf.nest.flatten(new)

        without_autograph = tf.autograph.experimental.do_not_convert(flat_step)
        _, *last = self.dataset.reduce((0, *tf.nest.flatten(state)), without_autograph)
        return tf.nest.pack_sequence_as(state, last)

    def sum_over_examples(self, sum_of: Callable[[Batch], State], zero: State) -> State:
        return self.train(
            lambda total, batch, _: tf.nest.map_structure(tf.add, total, sum_of(batch)), zero
        )
