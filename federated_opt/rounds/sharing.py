"""Which of a model's weights travel, and which stay with each client."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from federated_opt.aggregators import Aggregator, Mean
from federated_opt.algorithms import Algorithm
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Weights
from federated_opt.rounds.task import Task, replaced


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Positions among all of a model's weights.

    Attributes:
        trainable: Those that optimizers change, whether they travel or not.
        statistics: Those of `Task.statistics` that travel.
        private: Those of either kind that each client keeps.
    """

    trainable: Sequence[int]
    statistics: Sequence[int]
    private: Sequence[int]

    @classmethod
    def of(cls, task: Task, algorithm: Algorithm, aggregator: Aggregator) -> "Sharing":
        """Asks the algorithm, and refuses an aggregator that nothing would reach."""
        is_private = list(algorithm.private(task.described))
        if len(is_private) != len(task.described):
            raise InputError(
                f"In {algorithm.name}, `private` must return a boolean for each of the "
                f"{len(task.described)} weights, found {len(is_private)}."
            )
        private = [i for i in sorted([*task.trainable, *task.statistics]) if is_private[i]]
        statistics = [i for i in task.statistics if i not in private]
        if set(task.trainable) <= set(private) and type(aggregator) is not Mean:
            raise InputError(
                f"{algorithm.name} keeps every trainable weight of this model on the clients, so "
                f"nothing would reach the aggregator {aggregator.name}; remove it."
            )
        return cls(task.trainable, statistics, private)

    def with_private(self, all_weights: Weights, private: Sequence[tf.Tensor]) -> Weights:
        """Returns all of one client's weights."""
        return replaced(all_weights, dict(zip(self.private, private, strict=True)))

    def private_part(self, all_weights: Weights) -> Weights:
        """Returns those of all weights that a client keeps."""
        return tuple(all_weights[i] for i in self.private)

    def shared_part(self, trainable: Weights) -> Weights:
        """Takes a tensor for each trainable weight, and returns those that travel."""
        pairs = zip(self.trainable, trainable, strict=True)
        return tuple(tensor for position, tensor in pairs if position not in self.private)

    def spread(self, shared: Weights, others: Sequence[tf.Tensor | None]) -> Weights:
        """Undoes `shared_part`, with entries of `others` in the places of the private weights."""
        remaining, pairs = iter(shared), zip(self.trainable, others, strict=True)
        return tuple(other if i in self.private else next(remaining) for i, other in pairs)
