"""Federated averaging."""

from federated_opt.algorithms.base import Algorithm
from federated_opt.core.registry import register


@register
class FedAvg(Algorithm):
    """Clients train from the server's weights, and the server steps on their mean update."""

    name = "fedavg"
