"""The values that enter and leave a round."""

from typing import NamedTuple

import tensorflow as tf

from federated_opt.core.round_part import Nest, Weights
from federated_opt.learning.round.task import Rows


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
    """

    weights: tuple[tf.Tensor, ...]
    optimizer: Nest
    shared: ByPart


class ClientState(NamedTuple):
    """What a client keeps between its rounds. In FedAvg it holds no tensor."""

    optimizer: Nest = ()
    memory: ByPart = ByPart()


class RoundSettings(NamedTuple):
    """The numbers that both sides of a round read. All are tensors, so no change retraces.

    Attributes:
        seed: The run's seed.
        rounds_done: The number of earlier rounds.
        hparams: This round's float64 hyperparameters, by name.
        population: The sum of all clients' weights in a mean.
        mean_examples: The mean of all clients' training examples.
    """

    seed: tf.Tensor
    rounds_done: tf.Tensor
    hparams: ByPart
    population: tf.Tensor
    mean_examples: tf.Tensor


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


class ClientData(NamedTuple):
    """What one client trains on in one round.

    Attributes:
        order: Its rows among `examples` in the order of training, for whole epochs end to end.
        span: The length of an epoch, and the positions in `order` at which it begins and ends.
    """

    examples: Rows
    order: tf.Tensor
    span: tf.Tensor
    seed: tf.Tensor

    @classmethod
    def specs(cls, examples: Rows) -> "ClientData":
        """Returns the specs for examples with these specs."""
        return cls(
            examples,
            tf.TensorSpec([None], tf.int32),
            tf.TensorSpec([3], tf.int32),
            tf.TensorSpec([], tf.int64),
        )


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


class ClientOutput(NamedTuple):
    """One client's results. `stack` is empty unless the aggregator stacks."""

    totals: Totals
    stack: Stack | tuple[()]
    state: ClientState


class RoundMetrics(NamedTuple):
    """What the server reports of a round."""

    train_loss: tf.Tensor
    clients: tf.Tensor
    weights_are_finite: tf.Tensor
    bytes_up: tf.Tensor


def add_totals(*totals: Totals) -> Totals:
    """Returns the totals of several groups of clients together."""
    return tf.nest.map_structure(lambda *terms: tf.add_n(terms), *totals)


def zeros(specs: Nest) -> Nest:
    """Returns zeros for a structure of specs or tensors. An open first axis has length 0."""
    return tf.nest.map_structure(
        lambda spec: tf.zeros([size or 0 for size in spec.shape], spec.dtype), specs
    )
