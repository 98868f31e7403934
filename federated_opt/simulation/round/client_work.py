"""A round of federated averaging, defined once: client update, aggregation, server update.

These are plain TensorFlow functions. The engines only decide where they run.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from federated_opt.core import rule_optimizer
from federated_opt.core.protocol import Optimizer
from federated_opt.simulation import fedexp
from federated_opt.simulation.round import client_loop
from federated_opt.simulation.round.client_loop import ClientData
from federated_opt.simulation.tasks.keras_task import KerasTask


class Broadcast(NamedTuple):
    """What every client of a round receives. All are tensors, so changing one never retraces."""

    weights: tuple[tf.Tensor, ...]
    hparams: Any
    batch_size: tf.Tensor
    rounds_done: tf.Tensor


class ServerState(NamedTuple):
    """What the server keeps between rounds."""

    broadcast: Broadcast
    optimizer: Any


class Totals(NamedTuple):
    """Sums over clients, each weighted by its examples. Aggregation is adding these up.

    In float64, sums of float32 updates are as good as exact, so the order of adding, and with it
    the number of threads, does not show in the weights.

    Attributes:
        update: `initial - trained`, for each weight in `KerasTask.averaged`.
        counts: Examples, loss, squared norm of the update (for FedExP), and dropped clients.
    """

    update: tuple[tf.Tensor, ...]
    counts: tf.Tensor


class RoundMetrics(NamedTuple):
    """What a round reports."""

    train_loss: tf.Tensor
    dropped_clients: tf.Tensor
    weights_are_finite: tf.Tensor


@dataclasses.dataclass(frozen=True)
class ClientWork:
    """The client's side of a round.

    Attributes:
        optimizer: The client optimizer.
        schedule_by_round: Whether its schedules count rounds instead of local steps.
        reports_norm: Whether the server needs the squared norm of each update.
    """

    optimizer: Optimizer
    schedule_by_round: bool = False
    reports_norm: bool = False

    def initial_state(self, replica: KerasTask, broadcast: Broadcast) -> Any:
        """Returns a new optimizer state with the round's hyperparameters."""
        specs = tuple(tf.TensorSpec(v.shape, v.dtype) for v in replica.trainable_variables())
        state = self.optimizer.set_hparams(self.optimizer.initialize(specs), broadcast.hparams)
        return tf.nest.map_structure(tf.convert_to_tensor, state)

    def update(
        self, replica: KerasTask, broadcast: Broadcast, data: ClientData, kept_state: Any = None
    ) -> tuple[Totals, Any]:
        """Trains one client, and returns its share of the totals and its optimizer state."""
        replica.load(broadcast.weights)
        replica.reseed(data.seed)
        if kept_state is None:
            state = self.initial_state(replica, broadcast)
        elif isinstance(self.optimizer, rule_optimizer.RuleOptimizer):
            state = rule_optimizer.begin_round(
                self.optimizer, kept_state, [broadcast.weights[i] for i in replica.trainable]
            )
        else:
            state = kept_state
        clock = broadcast.rounds_done if self.schedule_by_round else None
        state, loss = client_loop.train(
            replica, self.optimizer, state, data, broadcast.batch_size, clock
        )

        trained = replica.read()
        update = {i: broadcast.weights[i] - trained[i] for i in replica.averaged}
        finite = all_finite(list(update.values()))
        norm = tf.zeros((), tf.float64)
        if self.reports_norm:
            norm = fedexp.squared_norm([update[i] for i in replica.trainable])
        dropped = tf.cast(~finite, tf.float64)
        examples = tf.cast(tf.shape(data.order)[1], tf.float64) * (1 - dropped)

        def weighted(value: tf.Tensor) -> tf.Tensor:
            return tf.math.multiply_no_nan(tf.cast(value, tf.float64), examples)

        counts = tf.stack([examples, weighted(loss), weighted(norm), dropped])
        return Totals(tuple(map(weighted, update.values())), counts), state


def zero_totals(replica: KerasTask, weights: Sequence[tf.Tensor]) -> Totals:
    """Returns the totals of no clients."""
    update = tuple(tf.zeros(weights[index].shape, tf.float64) for index in replica.averaged)
    return Totals(update, tf.zeros([4], tf.float64))


def add(*totals: Totals) -> Totals:
    """Aggregates."""
    return tf.nest.map_structure(lambda *terms: tf.add_n(terms), *totals)


def server_update(
    optimizer: Optimizer, replica: KerasTask, state: ServerState, totals: Totals
) -> tuple[ServerState, RoundMetrics]:
    """Steps the trainable weights by the mean update, and averages the others directly."""
    examples, loss_sum, norm_sum, dropped = tf.unstack(totals.counts)
    old = state.broadcast.weights

    def step() -> tuple[tuple[tf.Tensor, ...], Any]:
        mean = dict(
            zip(replica.averaged, (total / examples for total in totals.update), strict=True)
        )
        update = [mean.pop(index) for index in replica.trainable]
        if fedexp.is_fedexp(optimizer):
            epsilon = rule_optimizer.value_now(optimizer, state.optimizer, "epsilon")  # type: ignore[arg-type]
            factor = fedexp.extrapolation(update, norm_sum / examples, epsilon)
            update = [factor * part for part in update]
        trainable = tuple(old[index] for index in replica.trainable)
        gradients = tuple(tf.cast(u, w.dtype) for u, w in zip(update, trainable, strict=True))
        optimizer_state, stepped = optimizer.next(state.optimizer, trainable, gradients)
        new = {index: old[index] - tf.cast(part, old[index].dtype) for index, part in mean.items()}
        new.update(zip(replica.trainable, stepped, strict=True))
        return tuple(new.get(index, weight) for index, weight in enumerate(old)), optimizer_state

    # A round in which every client was dropped changes nothing.
    weights, optimizer_state = tf.cond(examples > 0, step, lambda: (old, state.optimizer))
    broadcast = state.broadcast._replace(
        weights=weights, rounds_done=state.broadcast.rounds_done + 1
    )
    finite = all_finite([weights[index] for index in replica.averaged])
    return ServerState(broadcast, optimizer_state), RoundMetrics(
        loss_sum / examples, dropped, finite
    )


def all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns whether no element is NaN or infinite, either of which would show in a sum."""
    sums = [tf.reduce_sum(t if t.dtype == tf.float64 else tf.cast(t, tf.float32)) for t in tensors]
    return tf.math.is_finite(tf.add_n([tf.cast(total, tf.float64) for total in sums]))
