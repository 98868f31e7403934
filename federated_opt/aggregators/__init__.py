"""Aggregators of the clients' updates. Importing this package registers them."""

from federated_opt.aggregators.base import Aggregator
from federated_opt.aggregators.mean import Mean

__all__ = ["Aggregator", "Mean"]
