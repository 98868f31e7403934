"""FedDyn."""

from collections.abc import Mapping

import tensorflow as tf

from federated_opt.aggregators import routes
from federated_opt.algorithms.base import Algorithm, Step
from federated_opt.algorithms.setup import Setup
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import POSITIVE, Value, hparam
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Server, Weights, each


@register
class FedDyn(Algorithm):
    """Regularizes each client by its past updates, so that all come to rest at the joint optimum.

        clients step on g(y) + alpha_i * (y - x - u_i);  then u_i = u_i + d_i
        u = u + sum(d_i) / N;  x = x - mean(d_i) - u

    `N` is the number of all clients. Means are uniform, and sizes act through `alpha_i`, which is
    `alpha` over the client's size relative to the mean. The weights that are evaluated are the
    cohort's mean, `x + u`, as in the authors' code. It needs plain averaging on the server.
    """

    name = "feddyn"
    source = "alpemreacar/FedDyn"
    weighting = "uniform"
    fixes_server_step = True
    sends_shared = False

    alpha: Value = hparam(0.01, POSITIVE, search=(1e-3, 1.0))

    def check_setup(self, setup: Setup) -> None:
        reason = "FedDyn's server step is part of its equations"
        setup.require_sgd("server", reason)
        if setup.server_optimizer.initialize(())["learning_rate"] != 1:
            raise InputError(f"{reason}, so `server.learning_rate` must be 1.")
        if routes.protects(setup.aggregator) or not routes.only_averages(setup.aggregator):
            raise InputError(
                "FedDyn's server keeps the exact mean of what its clients keep, so it cannot use "
                f"the aggregator {setup.aggregator.name}."
            )

    def shared(self, weights: Weights) -> Weights:
        return each(tf.zeros_like, weights)

    def memory(self, weights: Weights) -> Weights:
        return each(tf.zeros_like, weights)

    def gradient(self, client: Client, step: Step) -> Weights:
        alpha = self.alpha / client.relative_size
        tensors = step.gradient, step.weights, client.weights, client.memory
        return each(lambda g, y, x, u: g + alpha * (y - x - u), *tensors)

    def upload(self, client: Client, update: Weights) -> Mapping[str, Nest]:
        client.memory = each(tf.add, client.memory, update)
        return {"update": update}

    def pseudo_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        share = server.participation
        server.shared = each(lambda u, d: u + share * d, server.shared, mean["update"])
        return each(tf.add, mean["update"], server.shared)

    def evaluation_weights(self, weights: Weights, shared: Nest) -> Weights:
        return each(lambda x, u: x + tf.cast(u, x.dtype), weights, shared)
