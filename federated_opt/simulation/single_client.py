"""`train_client`: one client's local training, outside any simulation."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, check_names
from federated_opt.core.protocol import Optimizer
from federated_opt.simulation import builders
from federated_opt.simulation.data import arrays
from federated_opt.simulation.experiment import seeds, settings
from federated_opt.simulation.round import cohorts
from federated_opt.simulation.round.client_loop import ClientData
from federated_opt.simulation.round.client_work import Broadcast, ClientWork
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
    replica = KerasTask(model, DataShape.of(inputs, labels, classes))
    rng = seeds.generator(seed, seeds.Stream.BATCHES)
    order = cohorts.epoch_orders(np.arange(len(inputs), dtype=np.int32), client, rng)
    initial = replica.read()
    broadcast = Broadcast(initial, builders.levels(optimizer), client.batch_size, 0)
    data = ClientData(inputs, labels, order, np.int64(seed))

    @tf.function(autograph=False)
    def update(*arguments: Any) -> Any:
        return ClientWork(optimizer).update(replica, *arguments)

    totals, state = update(broadcast, data, state)
    examples, loss_sum = totals.counts.numpy()[:2].tolist()
    weights = [weight.numpy() for weight in replica.read()]
    changes = [old.numpy() - new for old, new in zip(initial, weights, strict=True)]
    return ClientResult(
        weights, changes, int(examples), loss_sum / examples if examples else np.nan, state
    )
