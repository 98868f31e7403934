"""`train_client`: one client's local training, outside any simulation."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.aggregators import Mean
from federated_opt.algorithms import FedAvg
from federated_opt.core import randomness
from federated_opt.core.errors import InputError, check_names
from federated_opt.core.protocol import Optimizer
from federated_opt.simulation.data import arrays
from federated_opt.simulation.experiment import seeds, settings
from federated_opt.simulation.round import cohorts, hooks
from federated_opt.simulation.round.client_optimizer import ClientOptimizer
from federated_opt.simulation.round.client_work import ClientWork
from federated_opt.simulation.round.definition import Round
from federated_opt.simulation.round.server_work import ServerWork
from federated_opt.simulation.round.state import Broadcast, ClientData, ClientState
from federated_opt.simulation.tasks.keras_task import KerasTask
from federated_opt.simulation.tasks.models import DataShape


@dataclasses.dataclass(frozen=True)
class ClientResult:
    """What local training ended with.

    Attributes:
        weights: The trained weights, in the model's order.
        update: `initial - trained` for each of them, which a server treats as a gradient.
        num_examples: The client's weight in an average: 0 if the update is not finite.
        loss: The mean training loss.
        state: The optimizer's state, to continue from in a later round.
    """

    weights: list[np.ndarray] = dataclasses.field(repr=False)
    update: list[np.ndarray] = dataclasses.field(repr=False)
    num_examples: int
    loss: float
    state: Any = dataclasses.field(repr=False)


def train_client(
    model: Any,
    optimizer: Optimizer,
    x: Any,
    y: Any,
    *,
    batch_size: int = 20,
    epochs: int = 1,
    shuffle: bool = True,
    seed: int = 0,
    task: str | None = None,
    state: Any = None,
) -> ClientResult:
    """Trains a Keras model in place on one client's examples, as a round of the simulator does.

    Args:
        model: The model, holding the weights to start from.
        optimizer: Any optimizer with TFF's protocol.
        x: The inputs.
        y: Class numbers from 0, or regression targets.
        batch_size: The examples in a step.
        epochs: The passes over the examples.
        shuffle: Whether each pass has a new order.
        seed: Decides that order, and dropout.
        task: "classification" or "regression". By default, fractions in `y` mean regression.
        state: An earlier result's `state`, to continue from.

    Raises:
        InputError: If the examples do not suit the model, or a setting is out of range.
    """
    client = settings.Client.parse({"batch_size": batch_size, "epochs": epochs, "shuffle": shuffle})
    check_names("`task`", [task or "regression"], ("classification", "regression"))
    if len(x) != len(y) or not len(x):
        raise InputError(f"`x` and `y` need the same number of rows, found {len(x)} and {len(y)}.")
    inputs, (labels, classes) = (
        arrays.as_inputs(np.asarray(x)),
        arrays.as_labels(np.asarray(y), task),
    )
    if classes is not None:
        # One client sees only some classes, so names cannot be numbered here.
        if classes != [str(number) for number in range(len(classes))]:
            raise InputError(
                "`y` must hold class numbers from 0, in the order of the model's outputs."
            )
        classes = classes if len(classes) > 1 else ["0", "1"]
    keras_task = KerasTask(model, DataShape.of(inputs, labels, classes))
    rng = seeds.generator(seed, seeds.Stream.BATCHES)
    order = cohorts.epoch_orders(np.arange(len(inputs), dtype=np.int32), client, rng)
    data = ClientData(inputs, labels, order, np.int64(seed))
    initial = keras_task.read()

    work = ClientWork(ClientOptimizer(optimizer, keep_state=True), FedAvg(), Mean())
    server = ServerWork(optimizer, work.algorithm, work.aggregator)  # It never steps.
    one_round = Round(work, server, seed, client.batch_size, np.array([len(inputs)]))
    start = one_round.start(keras_task, initial)

    @tf.function(autograph=False)
    def train(broadcast: Broadcast, data: ClientData, state: ClientState) -> Any:
        with randomness.seeded(data.seed, hooks.Noise.CLIENT):
            return work.train(keras_task, broadcast, data, state)[:3]

    first_state = start.client if state is None else ClientState(state)
    trained, state, loss = train(start.broadcast, data, first_state)
    keras_task.load(trained)
    weights = [weight.numpy() for weight in trained]
    update = [old.numpy() - new for old, new in zip(initial, weights, strict=True)]
    if not all(np.isfinite(change).all() for change in update):
        return ClientResult(weights, update, 0, np.nan, state)
    return ClientResult(weights, update, len(inputs), float(loss), state)
