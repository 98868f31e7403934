"""The coordinate-wise median."""

from federated_opt.aggregators.robust import Voting, median
from federated_opt.core.registry import register
from federated_opt.core.round_part import Nest, Server, Weights, each


@register
class Median(Voting):
    """The median of the clients' updates in each coordinate, whatever their sizes.

    Of an even number, it is the mean of the middle two. It holds every update at once.
    """

    name = "median"
    source = "Flower's `aggregate_median`"

    def decode(self, server: Server, messages: Nest) -> Weights:
        return each(median, messages)
