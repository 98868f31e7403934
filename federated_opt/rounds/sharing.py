"""Which of a model's weights travel, and which each client has of its own."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from federated_opt.aggregators import Aggregator, routes
from federated_opt.algorithms.base import Algorithm, defines
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Weights
from federated_opt.rounds.task import Task, replaced


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Positions among all of a model's weights.

    Attributes:
        trainable: Those that optimizers change.
        travelling: Those of them that clients share.
        statistics: Those of `Task.statistics` that clients share.
        personal: Those of either kind of which each client keeps its own values.
        has_second_model: Whether the personal weights are a whole model beside the shared one.
            Otherwise they are the part of the one model that does not travel.
    """

    trainable: Sequence[int]
    travelling: Sequence[int]
    statistics: Sequence[int]
    personal: Sequence[int]
    has_second_model: bool

    @classmethod
    def of(cls, task: Task, algorithm: Algorithm, aggregator: Aggregator) -> "Sharing":
        """Asks the algorithm, and refuses an aggregator that nothing would reach."""
        stays = list(algorithm.private(task.described))
        if len(stays) != len(task.described):
            raise InputError(
                f"In {algorithm.name}, `private` must return a boolean for each of the "
                f"{len(task.described)} weights, found {len(stays)}."
            )
        is_second = defines(algorithm, "personal_gradient")
        if is_second and any(stays):
            raise InputError(f"In {algorithm.name}, define `private` or `personal_gradient` alone.")
        personal = [i for i in sorted([*task.trainable, *task.statistics]) if stays[i] or is_second]
        travelling = [i for i in task.trainable if not stays[i]]
        if not travelling and not routes.only_averages(aggregator):
            raise InputError(
                f"{algorithm.name} keeps every trainable weight of this model on the clients, so "
                f"nothing would reach the aggregator {aggregator.name}; remove it."
            )
        statistics = [i for i in task.statistics if not stays[i]]
        return cls(task.trainable, travelling, statistics, personal, is_second)

    def with_personal(self, all_weights: Weights, personal: Sequence[tf.Tensor]) -> Weights:
        """Returns all the weights of one client's own model."""
        return replaced(all_weights, dict(zip(self.personal, personal, strict=True)))

    def shared_part(self, trainable: Weights) -> Weights:
        """Takes a tensor for each trainable weight, and returns those that travel."""
        pairs = zip(self.trainable, trainable, strict=True)
        return tuple(tensor for position, tensor in pairs if position in self.travelling)

    def spread(self, shared: Weights, others: Sequence[tf.Tensor | None]) -> Weights:
        """Undoes `shared_part`, with entries of `others` for the weights that do not travel."""
        remaining, pairs = iter(shared), zip(self.trainable, others, strict=True)
        return tuple(next(remaining) if i in self.travelling else other for i, other in pairs)
