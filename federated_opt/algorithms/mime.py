"""Mime."""

from collections.abc import Mapping

from federated_opt.algorithms.base import Algorithm, Step
from federated_opt.algorithms.setup import Setup
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Server, Weights, each


@register
class Mime(Algorithm):
    """Clients mimic central training: one optimizer state, and gradients corrected for drift.

        G = the cohort's mean of the gradients at x over all of a client's data
        the client optimizer steps on g(y) - g(x) + G, from the state s, which it leaves as it is
        s advances once, on G

    The base optimizer is the client's. `G` takes an exchange of its own before clients train. Both
    of a step's gradients are of the same batch and dropout mask. With a momentum of 0.9, start
    from a tenth of plain SGD's client rate, since every local step adds the whole momentum.
    """

    name = "mime"
    source = "FedJAX's `mime`"

    def check_setup(self, setup: Setup) -> None:
        setup.require_shareable_state("In Mime the server holds the client optimizer's state")

    def survey(self, client: Client) -> Weights:
        return client.full_gradient

    def gradient(self, client: Client, step: Step) -> Weights:
        at_start = step.gradient_at(client.weights)
        return each(lambda g, g_x, mean: g - g_x + mean, step.gradient, at_start, client.survey)

    def client_optimizer_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        return server.survey
