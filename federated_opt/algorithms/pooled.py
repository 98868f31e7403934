"""The baseline without any separation."""

from federated_opt.algorithms.base import Algorithm
from federated_opt.core.registry import register


@register
class Pooled(Algorithm):
    """A baseline: one model trains on all clients' training examples in one place.

    See [Baselines](personal-models.md#baselines).
    """

    name = "pooled"
    baseline = "all"
