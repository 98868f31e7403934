"""A client's `tf.data.Dataset` as its batches."""

from collections.abc import Callable

import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.rounds.batches import Batches, State, StepFunction
from federated_opt.rounds.task import Batch


class DatasetBatches(Batches):
    """Every element is one step. As in TFF, an example that is repeated counts again."""

    def __init__(
        self, dataset: tf.data.Dataset, seed: tf.Tensor, size_of: Callable[[Nest], tf.Tensor]
    ) -> None:
        """Counts the data in a pass of its own, since algorithms may ask before they train."""
        self.client, self.seed, self._dataset, self._size_of = None, seed, dataset, size_of
        self.steps, self.examples = dataset.reduce(
            (0, 0), lambda counts, element: (counts[0] + 1, counts[1] + size_of(element))
        )
        self.examples_used = self.examples

    def fold(self, step: StepFunction[State], state: State, each_once: bool = False) -> State:
        return self._fold(self._dataset, step, state)

    def fold_some(self, step: StepFunction[State], state: State, count: tf.Tensor) -> State:
        return self._fold(self._dataset.repeat().take(tf.cast(count, tf.int64)), step, state)

    def _fold(self, dataset: tf.data.Dataset, step: StepFunction[State], state: State) -> State:
        # `Dataset.reduce` would take a list in the state for a tensor, so the state goes flat.
        @tf.autograph.experimental.do_not_convert
        def flat_step(carried: tuple[tf.Tensor, ...], element: Nest) -> tuple[tf.Tensor, ...]:
            taken, *leaves = carried
            batch = Batch(element, (), (), self._size_of(element))
            new = step(tf.nest.pack_sequence_as(state, leaves), batch, taken, taken)
            return taken + 1, *tf.nest.flatten(new)

        _, *last = dataset.reduce((0, *tf.nest.flatten(state)), flat_step)
        return tf.nest.pack_sequence_as(state, last)
