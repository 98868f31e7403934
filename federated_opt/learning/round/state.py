"""The values that enter and leave a round."""

from typing import NamedTuple, TypeVar

import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Nest, Weights

_Sums = TypeVar("_Sums", "Totals", "Survey")


class ByPart(NamedTuple):
    """A value for the algorithm, and one for the aggregator."""

    algorithm: Nest = ()
    aggregator: Nest = ()


class ServerState(NamedTuple):
    """What the server keeps between rounds.

    Attributes:
        weights: All of the model's weights, trainable or not.
        optimizer: The server optimizer's state.
        shared: The states that clients receive along with the weights.
        client_optimizer: The client optimizer's state, if the algorithm has the server hold it.
    """

    weights: tuple[tf.Tensor, ...]
    optimizer: Nest
    shared: ByPart
    client_optimizer: Nest = ()


class ClientState(NamedTuple):
    """What a client keeps between its rounds. In FedAvg it holds no tensor.

    Attributes:
        private: Its own values of the weights that `Sharing.private` names.
    """

    optimizer: Nest = ()
    memory: ByPart = ByPart()
    private: tuple[tf.Tensor, ...] = ()


class Survey(NamedTuple):
    """The float64 sums of what clients send before they train.

    Attributes:
        weight: The weights of the clients whose answers are finite.
        answers: Their answers, weighted.
        size: The bytes that were sent.
    """

    weight: tf.Tensor
    answers: Nest
    size: tf.Tensor


class RoundSettings(NamedTuple):
    """The numbers that both sides of a round read. All are tensors, so no change retraces.

    Attributes:
        seed: The run's seed.
        rounds_done: The number of earlier rounds.
        hparams: This round's float64 hyperparameters, by name.
        population: Those of these float64 numbers that are known: "weight", the sum of all
            clients' weights in a mean; "mean_examples"; and "clients_per_round".
        survey: For an algorithm that has one, its result, which the engine fills in.
    """

    seed: tf.Tensor
    rounds_done: tf.Tensor
    hparams: ByPart
    population: dict[str, tf.Tensor]
    survey: Survey | tuple[()] = ()

    def known(self, name: str) -> tf.Tensor:
        """Returns a number of `population`. Only a process for stock TFF can lack one."""
        if name not in self.population:
            argument = name if name == "clients_per_round" else "client_sizes"
            raise InputError(
                f"This algorithm or aggregator depends on more than one round's clients can show. "
                f"Pass `{argument}=`."
            )
        return self.population[name]

    def mean_of_survey(self) -> Nest:
        """Returns the cohort's mean answer, which is empty without a survey."""
        if not (survey := self.survey):
            return ()
        return tf.nest.map_structure(lambda total: total / survey.weight, survey.answers)


class ClientSettings(NamedTuple):
    """The numbers that only clients read, so that one server graph serves any client optimizer."""

    optimizer_hparams: Nest
    batch_size: tf.Tensor


class Broadcast(NamedTuple):
    """What every client of a round receives."""

    weights: tuple[tf.Tensor, ...]
    shared: ByPart
    settings: RoundSettings
    client_settings: ClientSettings
    client_optimizer: Nest = ()

    def with_survey(self, survey: Survey) -> "Broadcast":
        """Returns what clients receive after the survey."""
        return self._replace(settings=self.settings._replace(survey=survey))


class Totals(NamedTuple):
    """Sums over the clients that reported. A dropped client adds zeros.

    In float64, sums of float32 values are as good as exact, so the order of adding, and with it
    the number of threads, does not show in the weights.

    Attributes:
        clients: Their number.
        examples: The number of their examples.
        loss: Their mean losses, each times its examples.
        bytes_up: What was sent, by dropped clients too.
        message: The aggregator's weighted messages, unless it stacks them.
        extras: What else the algorithm uploads, weighted.
        statistics: The weighted change in each of `Task.statistics`.
    """

    clients: tf.Tensor
    examples: tf.Tensor
    loss: tf.Tensor
    bytes_up: tf.Tensor
    message: Nest
    extras: dict[str, Nest]
    statistics: Weights


class Stack(NamedTuple):
    """What an aggregator that stacks gets from a client, or from a cohort along a first axis."""

    reported: tf.Tensor
    message: Nest


class Aggregated(NamedTuple):
    """What one of TFF's aggregation processes has made of the updates, with its new state."""

    update: Weights
    shared: Nest


class ClientOutput(NamedTuple):
    """One client's results.

    Attributes:
        stack: It is empty unless the aggregator stacks.
        report: `Task.report`, or zeros from a client that is dropped.
    """

    totals: Totals
    stack: Stack | tuple[()]
    state: ClientState
    report: Nest = ()


class RoundMetrics(NamedTuple):
    """What the server reports of a round. A survey's bytes travel both ways, and stand apart."""

    train_loss: tf.Tensor
    clients: tf.Tensor
    weights_are_finite: tf.Tensor
    bytes_up: tf.Tensor
    survey_bytes: tf.Tensor


def add_totals(*totals: _Sums) -> _Sums:
    """Returns the totals of several groups of clients together."""
    return tf.nest.map_structure(lambda *terms: tf.add_n(terms), *totals)


def zeros(specs: Nest) -> Nest:
    """Returns zeros for a structure of specs or tensors. An open first axis has length 0."""
    return tf.nest.map_structure(
        lambda spec: tf.zeros([size or 0 for size in spec.shape], spec.dtype), specs
    )
