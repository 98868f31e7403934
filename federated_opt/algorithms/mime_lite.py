"""Mime Lite."""

from collections.abc import Mapping

from federated_opt.algorithms.base import Algorithm
from federated_opt.algorithms.setup import Setup
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Server, Weights


@register
class MimeLite(Algorithm):
    """All clients step with one optimizer state, which only the server advances.

        the client optimizer steps on g(y), from the state s, which it leaves as it is
        s advances once, on the cohort's mean of the gradients at x over all of a client's data

    The base optimizer is the client's, so give that momentum or use an adaptive rule: with plain
    SGD this is FedAvg. Its state travels down, and each gradient up.
    """

    name = "mime_lite"
    title = "Mime Lite"
    source = "FedJAX's `mime_lite`"

    def check_setup(self, setup: Setup) -> None:
        setup.require_shareable_state("In Mime Lite the server holds the client optimizer's state")

    def upload(self, client: Client, update: Weights) -> Mapping[str, Nest]:
        return {"update": update, "gradient": client.full_gradient}

    def client_optimizer_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        return mean["gradient"]
