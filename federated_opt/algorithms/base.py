"""What the author of a federated algorithm writes. The base class is FedAvg."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import tensorflow as tf

from federated_opt.algorithms.setup import Setup
from federated_opt.core.names import Registry
from federated_opt.core.round_part import Client, Nest, RoundPart, Server, Weights
from federated_opt.core.rule import overrides_method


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


@dataclasses.dataclass(frozen=True)
class ModelWeight:
    """One of a model's weights, trainable or not.

    Attributes:
        name: The variable's name.
        is_trainable: Whether optimizers change it.
        layer: Its innermost Keras layer, counted from 0 among those with weights, in the order in
            which the model calls them. `None` if the model does not show that.
        is_batch_norm: Whether that layer is a `BatchNormalization`.
    """

    name: str
    is_trainable: bool
    layer: int | None
    is_batch_norm: bool


class Algorithm(RoundPart):
    """Federated averaging. Subclass it, and override the methods in which your algorithm differs.

    In a round, each client runs `begin`, then `gradient` and `after_step` for every batch, and
    then `upload`. The server runs `pseudo_gradient`. `shared` and `memory` declare the state of
    the server and of each client. The methods are traced into graphs, so they branch on tensors
    with `tf.where`.

    Attributes:
        title: Its name in reports, where that is not the name of its class.
        weighting: The aggregator's `weighting`, if the algorithm is right with only one.
        fixes_server_step: Whether the server's step is part of its equations, so that a sweep
            searches no setting of the server's optimizer by itself.
        baseline: For training without a server, what each model trains on: a "client"'s examples,
            or "all". Every model then trains in every round, and keeps its optimizer's state.
    """

    name = "fedavg"
    registry = Registry["Algorithm"]("algorithm")
    title: ClassVar[str] = ""
    weighting: ClassVar[str | None] = None
    fixes_server_step: ClassVar[bool] = False
    baseline: ClassVar[str | None] = None

    def check_setup(self, setup: Setup) -> None:
        """Raises `InputError` for optimizers or an aggregator with which it would be wrong."""

    def private(self, weights: Sequence[ModelWeight]) -> Sequence[bool]:
        """Returns, for each weight, whether every client keeps its own. It is not traced.

        Such a weight starts as the model's, never travels, and is used to score its client.
        """
        return [False] * len(weights)

    def survey(self, client: Client) -> Nest:
        """Returns what the client sends before any trains, in an exchange of its own.

        The cohort's mean comes back as `client.survey`, and stays as `server.survey`.
        """
        return ()

    def begin(self, client: Client) -> Weights:
        """Returns the weights from which the client trains."""
        return client.weights

    def gradient(self, client: Client, step: Step) -> Weights:
        """Returns the gradient that the client optimizer steps on."""
        return step.gradient

    def after_step(self, client: Client, step: Step, weights: Weights) -> Weights:
        """Returns the weights that the step ends with, given those of the client optimizer."""
        return weights

    def personal_gradient(self, client: Client, step: Step) -> Weights:
        """Returns the gradient on which the client's second model steps.

        Override it to give each client a whole model of its own, beside the shared one. That starts
        as the initial model, trains on the same batches as the shared one, and scores its client.
        """
        return step.gradient

    def upload(self, client: Client, update: Weights) -> Mapping[str, Nest]:
        """Returns what the client sends, given its `update`: `client.weights - trained`.

        The entry "update" goes through the aggregator. Any other entry is averaged with the same
        weighting or, if the aggregator protects the update, is protected too or refused.
        """
        return {"update": update}

    def pseudo_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        """Returns what the server optimizer steps on, given each uploaded entry's aggregate."""
        return mean["update"]

    def client_optimizer_gradient(self, server: Server, mean: Mapping[str, Nest]) -> Weights:
        """Returns the gradient on which the server advances the client optimizer's state.

        Override it to have the server hold that state. Clients then step with it, and leave it as
        it is. `server.shared` is as `pseudo_gradient` left it.
        """
        return ()

    def evaluation_weights(self, weights: Weights, shared: Nest) -> Weights:
        """Returns the weights to evaluate and save, given the server's. It is not traced."""
        return weights


def defines(algorithm: Algorithm, method: str) -> bool:
    """Returns whether an algorithm overrides a method, which then brings in a part of the round."""
    return overrides_method(algorithm, Algorithm, method)
