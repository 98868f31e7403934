"""The baseline without any sharing."""

from collections.abc import Sequence

from federated_opt.algorithms.base import Algorithm, ModelWeight
from federated_opt.core.registry import register


@register
class Alone(Algorithm):
    """A baseline: each client trains a model of its own, and sends nothing.

    All start from the same weights. See [Baselines](personal-models.md#baselines).
    """

    name = "alone"
    baseline = "client"

    def private(self, weights: Sequence[ModelWeight]) -> Sequence[bool]:
        return [True] * len(weights)
