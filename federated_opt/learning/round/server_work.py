"""The server's side of a round: decode, form the pseudo-gradient, step."""

import dataclasses

import tensorflow as tf

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm, Server
from federated_opt.core import randomness
from federated_opt.core.protocol import Optimizer
from federated_opt.core.round_part import Nest, Weights
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.learning.round import hooks
from federated_opt.learning.round.state import (
    ByPart,
    RoundMetrics,
    RoundSettings,
    ServerState,
    Stack,
    Totals,
)
from federated_opt.learning.round.task import Task, replaced


@dataclasses.dataclass(frozen=True)
class ServerWork:
    """What the server does.

    Attributes:
        zeros: As for `ClientOptimizer`.
    """

    optimizer: Optimizer
    algorithm: Algorithm
    aggregator: Aggregator
    zeros: tuple[str, ...] = ()

    def run(
        self,
        task: Task,
        state: ServerState,
        settings: RoundSettings,
        totals: Totals,
        stack: Stack | tuple[()],
    ) -> tuple[ServerState, RoundMetrics]:
        """Ends a round. One in which every client was dropped changes nothing."""
        with randomness.seeded(settings.seed, hooks.Noise.SERVER, settings.rounds_done):
            new_state = tf.cond(
                totals.clients > 0,
                lambda: self._step(task, state, settings, totals, stack),
                lambda: state,
            )
        floats = [new_state.weights[i] for i in (*task.trainable, *task.statistics)]
        loss = totals.loss / totals.examples
        return new_state, RoundMetrics(
            loss, totals.clients, hooks.all_finite(floats), totals.bytes_up
        )

    def evaluation_weights(self, task: Task, state: ServerState) -> tuple[tf.Tensor, ...]:
        """Returns the weights to evaluate, which the optimizer or the algorithm may choose."""
        chosen = trainable = tuple(state.weights[i] for i in task.trainable)
        if isinstance(self.optimizer, RuleOptimizer):
            chosen = self.optimizer.evaluation_weights(state.optimizer, trainable)
        chosen = hooks.conform(
            self.algorithm,
            "the result of `evaluation_weights`",
            self.algorithm.evaluation_weights(chosen, state.shared.algorithm),
            chosen,
        )
        if any(new is not old for new, old in zip(chosen, trainable, strict=True)):
            chosen = task.constrain(chosen)
        return replaced(state.weights, dict(zip(task.trainable, chosen, strict=True)))

    def _step(
        self,
        task: Task,
        state: ServerState,
        settings: RoundSettings,
        totals: Totals,
        stack: Stack | tuple[()],
    ) -> ServerState:
        trainable = tuple(state.weights[i] for i in task.trainable)
        total_weight = totals.clients if self.aggregator.weighting == "uniform" else totals.examples
        messages, extras, statistics = tf.nest.map_structure(
            lambda total: total / total_weight, (totals.message, totals.extras, totals.statistics)
        )
        if isinstance(stack, Stack):
            messages = tf.nest.map_structure(
                lambda rows: tf.boolean_mask(rows, stack.reported),
                hooks.floats_as(tf.float64, stack.message),
            )
        server = Server(
            weights=hooks.floats_as(tf.float64, trainable),
            shared=(),
            round=tf.cast(settings.rounds_done + 1, tf.float64),
            clients=totals.clients,
            participation=total_weight / settings.population,
            total_weight=total_weight,
        )
        update, aggregator_shared = self._decode(server, state, settings, messages)
        gradient, algorithm_shared = self._pseudo_gradient(
            server, state, settings, {"update": update, **extras}, trainable
        )

        optimizer_state = state.optimizer
        if self.zeros:
            optimizer_state = self.optimizer.set_hparams(
                optimizer_state, dict.fromkeys(self.zeros, 0)
            )
        optimizer_state, stepped = self.optimizer.next(optimizer_state, trainable, gradient)
        stepped = _constrained(task, stepped, trainable, update, totals.clients)
        new = dict(zip(task.trainable, stepped, strict=True))
        for position, change in zip(task.statistics, statistics, strict=True):
            old = state.weights[position]
            change = change if old.dtype.is_floating else tf.round(change)
            new[position] = old - tf.cast(change, old.dtype)
        shared = ByPart(algorithm_shared, aggregator_shared)
        return ServerState(replaced(state.weights, new), optimizer_state, shared)

    def _decode(
        self, server: Server, state: ServerState, settings: RoundSettings, messages: Nest
    ) -> tuple[Weights, Nest]:
        """Returns the aggregate update, and the aggregator's new state."""
        aggregator = hooks.bound(self.aggregator, settings.hparams.aggregator, tf.float64)
        server.shared = hooks.floats_as(tf.float64, state.shared.aggregator)
        update = aggregator.decode(server, messages)
        return (
            hooks.conform(aggregator, "the result of `decode`", update, server.weights),
            hooks.conform(aggregator, "`server.shared`", server.shared, state.shared.aggregator),
        )

    def _pseudo_gradient(
        self,
        server: Server,
        state: ServerState,
        settings: RoundSettings,
        mean: dict[str, Nest],
        trainable: Weights,
    ) -> tuple[Weights, Nest]:
        """Returns the gradient in the dtypes of `trainable`, and the algorithm's new state."""
        algorithm = hooks.bound(self.algorithm, settings.hparams.algorithm, tf.float64)
        server.shared = hooks.floats_as(tf.float64, state.shared.algorithm)
        gradient = algorithm.pseudo_gradient(server, mean)
        return (
            hooks.conform(algorithm, "the result of `pseudo_gradient`", gradient, trainable),
            hooks.conform(algorithm, "`server.shared`", server.shared, state.shared.algorithm),
        )


def _constrained(
    task: Task, stepped: Weights, before: Weights, update: Weights, clients: tf.Tensor
) -> Weights:
    """Applies the model's constraints, unless the step has only taken over one client's weights.

    That client has applied them, and some, such as `MinMaxNorm(rate=0.5)`, would act again.
    """
    result = []
    for limited, new, old, change in zip(
        task.constrain(stepped), stepped, before, update, strict=True
    ):
        if limited is not new:
            is_the_clients = (clients == 1) & tf.reduce_all(new == old - tf.cast(change, old.dtype))
            new = tf.where(is_the_clients, new, limited)
        result.append(new)
    return tuple(result)
