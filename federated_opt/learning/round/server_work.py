"""The server's side of a round: decode, form the pseudo-gradient, step."""

import dataclasses

import tensorflow as tf

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm, Server
from federated_opt.core import randomness
from federated_opt.core.protocol import Optimizer
from federated_opt.core.round_part import Nest, Weights, each
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.learning.round import hooks
from federated_opt.learning.round.client_optimizer import ClientOptimizer
from federated_opt.learning.round.sharing import Sharing
from federated_opt.learning.round.state import (
    Aggregated,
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
        client_optimizer: The clients' optimizer, whose state the server may hold.
        zeros: As for `ClientOptimizer`.
    """

    optimizer: Optimizer
    algorithm: Algorithm
    aggregator: Aggregator
    client_optimizer: ClientOptimizer
    sharing: Sharing
    zeros: tuple[str, ...] = ()

    def run(
        self,
        task: Task,
        state: ServerState,
        settings: RoundSettings,
        totals: Totals,
        gathered: Stack | Aggregated | tuple[()],
    ) -> tuple[ServerState, RoundMetrics]:
        """Ends a round. Without any client it changes nothing, unless the aggregator is private."""
        with randomness.seeded(settings.seed, hooks.Noise.SERVER, settings.rounds_done):
            new_state = tf.cond(
                (totals.clients > 0) | self.aggregator.is_private,
                lambda: self._step(task, state, settings, totals, gathered),
                lambda: state,
            )
        floats = [new_state.weights[i] for i in (*task.trainable, *task.statistics)]
        loss = totals.loss / totals.examples
        survey_bytes = settings.survey.size if settings.survey else tf.zeros((), tf.float64)
        return new_state, RoundMetrics(
            loss, totals.clients, hooks.all_finite(floats), totals.bytes_up, survey_bytes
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
        gathered: Stack | Aggregated | tuple[()],
    ) -> ServerState:
        trainable = tuple(state.weights[i] for i in task.trainable)
        server, sharing = self._server(trainable, settings, totals), self.sharing
        messages, extras, statistics = tf.nest.map_structure(
            lambda total: total / server.total_weight,
            (totals.message, totals.extras, totals.statistics),
        )
        if isinstance(gathered, Stack):
            messages = tf.nest.map_structure(
                lambda rows: tf.boolean_mask(rows, gathered.reported),
                hooks.floats_as(tf.float64, gathered.message),
            )
        if not isinstance(gathered, Aggregated):
            gathered = self._decode(server, state, settings, messages)
        update = hooks.floats_as(tf.float64, gathered.update)
        update = sharing.spread(update, each(tf.zeros_like, server.weights))
        mean = {"update": update, **extras}
        gradient, algorithm_shared = self._pseudo_gradient(server, state, settings, mean, trainable)
        held = self._advance_client_optimizer(server, state, settings, mean, trainable)

        optimizer_state = state.optimizer
        if self.zeros:
            optimizer_state = self.optimizer.set_hparams(
                optimizer_state, dict.fromkeys(self.zeros, 0)
            )
        gradient = sharing.spread(sharing.shared_part(gradient), [None] * len(gradient))
        optimizer_state, stepped = self.optimizer.next(optimizer_state, trainable, gradient)
        stepped = _constrained(task, stepped, trainable, update, server.clients)
        stepped = sharing.spread(sharing.shared_part(stepped), trainable)
        new = dict(zip(task.trainable, stepped, strict=True))
        for position, change in zip(sharing.statistics, statistics, strict=True):
            old = state.weights[position]
            change = change if old.dtype.is_floating else tf.round(change)
            new[position] = old - tf.cast(change, old.dtype)
        shared = ByPart(algorithm_shared, gathered.shared)
        return ServerState(replaced(state.weights, new), optimizer_state, shared, held)

    def _server(self, trainable: Weights, settings: RoundSettings, totals: Totals) -> Server:
        # How many clients came is no part of what a private aggregator's noise hides.
        is_private, is_uniform = self.aggregator.is_private, self.aggregator.weighting == "uniform"
        clients = settings.known("clients_per_round") if is_private else totals.clients
        return Server(
            weights=hooks.floats_as(tf.float64, trainable),
            shared=(),
            survey=settings.mean_of_survey(),
            round=tf.cast(settings.rounds_done + 1, tf.float64),
            clients=clients,
            total_weight=clients if is_uniform else totals.examples,
            _population=lambda: settings.known("weight"),
        )

    def _decode(
        self, server: Server, state: ServerState, settings: RoundSettings, messages: Nest
    ) -> Aggregated:
        aggregator = hooks.bound(self.aggregator, settings.hparams.aggregator, tf.float64)
        server = dataclasses.replace(
            server,
            weights=self.sharing.shared_part(server.weights),
            shared=hooks.floats_as(tf.float64, state.shared.aggregator),
        )
        update = aggregator.decode(server, messages)
        return Aggregated(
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

    def _advance_client_optimizer(
        self,
        server: Server,
        state: ServerState,
        settings: RoundSettings,
        mean: dict[str, Nest],
        trainable: Weights,
    ) -> Nest:
        if not self.client_optimizer.is_held_by_server:
            return ()
        algorithm = hooks.bound(self.algorithm, settings.hparams.algorithm, tf.float64)
        gradient = algorithm.client_optimizer_gradient(server, mean)
        what = "the result of `client_optimizer_gradient`"
        gradient = hooks.conform(algorithm, what, gradient, trainable)
        return self.client_optimizer.advance(
            state.client_optimizer, trainable, gradient, settings.rounds_done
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
