"""The weighted mean."""

from federated_opt.aggregators.base import Aggregator
from federated_opt.core.registry import register


@register
class Mean(Aggregator):
    """The mean of the clients' updates, weighted by their examples or uniformly."""

    name = "mean"
