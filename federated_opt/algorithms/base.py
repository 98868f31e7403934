"""What the author of a federated algorithm writes. The base class is FedAvg."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar

import tensorflow as tf

from federated_opt.algorithms.setup import Setup
from federated_opt.core.names import Registry
from federated_opt.core.round_part import Client, Nest, RoundPart, Server, Weights
from federated_opt.core.rule import Rule


@dataclasses.dataclass(frozen=True)
class Step:
    """One local step, on one batch.

    Attributes:
        number: The step's number in this round, from 1.
        weights: The client's weights before the step.
        gradient: The gradient of the batch's loss at `weights`.
        gradient_at: Returns the gradient at other weights, on the same batch and with the same
            dropout mask. Neither the reported loss nor BatchNorm's statistics see that call.
    """

    number: tf.Tensor
    weights: Weights
    gradient: Weights
    gradient_at: Callable[[Weights], Weights]
    _rate: Callable[[], tf.Tensor]

    @property
    def rate(self) -> tf.Tensor:
        """The client optimizer's learning rate in this step."""
        return self._rate()


class Algorithm(RoundPart):
    """Federated averaging. Subclass it, and override the methods in which your algorithm differs.

    In a round, each client runs `begin`, then `gradient` and `after_step` for every batch, and
    then `upload`. The server runs `pseudo_gradient`. `shared` and `memory` declare the state of
    the server and of each client. The methods are traced into graphs, so they branch on tensors
    with `tf.where`.

    Attributes:
        as_server_optimizer: For an algorithm that experiments may also name as the server's
            optimizer: the rule that then takes the step, with the algorithm's keywords among its
            own.
        weighting: The aggregator's `weighting`, if the algorithm is right with only one.
    """

    name = "fedavg"
    registry = Registry["Algorithm"]("algorithm")
    as_server_optimizer: ClassVar[type[Rule] | None] = None
    weighting: ClassVar[str | None] = None

    def check_setup(self, setup: Setup) -> None:
        """Raises `InputError` for optimizers or an aggregator with which it would be wrong."""

    def begin(self, client: Client) -> Weights:
        """Returns the weights from which the client trains."""
        return client.weights

    def gradient(self, client: Client, step: Step) -> Weights:
        """Returns the gradient that the client optimizer steps on."""
        return step.gradient

    def after_step(self, client: Client, step: Step, weights: Weights) -> Weights:
        """Returns the weights that the step ends with, given those of the client optimizer."""
        return weights

    def upload(self, client: Client, update: Weights) -> Mapping[str, Nest]:
        """Returns what the client sends, given its `update`: `client.weights - trained`.

        The entry "update" goes through the aggregator. Any other entry is averaged with the same
        weighting.
        """
        return {"update": update}

    def pseudo_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        """Returns what the server optimizer steps on, given each uploaded entry's aggregate."""
        return mean["update"]

    def evaluation_weights(self, weights: Weights, shared: Nest) -> Weights:
        """Returns the weights to evaluate and save, given the server's. It is not traced."""
        return weights
