"""One run in progress: it takes rounds, evaluates, and notices when training has blown up."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core import protocol, rule_optimizer
from federated_opt.core.errors import InputError
from federated_opt.core.protocol import Optimizer
from federated_opt.simulation import builders, fedexp
from federated_opt.simulation.data import examples, splitting
from federated_opt.simulation.divergence import Watch
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.resources import Resources, RunRound
from federated_opt.simulation.round import cohorts
from federated_opt.simulation.round.client_work import Broadcast, ClientWork, ServerState
from federated_opt.simulation.tasks import models

Row = dict[str, Any]


class Progress(NamedTuple):
    """Everything that the rounds so far have produced. It is replaced whole, never edited."""

    server: ServerState
    client_states: Mapping[int, Any]
    rounds: int = 0
    divergence: str | None = None


def prepare(
    experiment: settings.Experiment, given: Mapping[str, Optimizer] | None = None
) -> tuple[settings.Experiment, dict[str, Optimizer]]:
    """Checks all that can be checked without data, and builds the optimizers that are not given."""
    if experiment.engine == "tff":
        protocol.require_tff("The tff engine")
        if experiment.client.keep_state:
            raise InputError(
                "TFF's clients are stateless, so the tff engine cannot offer "
                "`client.keep_state`; use the local engine."
            )
    models.check(experiment.model)
    optimizers = dict(given or {})
    for role in builders.ROLES:
        if role in optimizers:
            config = builders.describe(optimizers[role])
        else:
            optimizers[role], config = builders.build(experiment, role)
        table = dataclasses.replace(getattr(experiment, role), config=config)
        experiment = dataclasses.replace(experiment, **{role: table})
    if experiment.client.schedule_by == "round" and not isinstance(
        optimizers["client"], rule_optimizer.RuleOptimizer
    ):
        raise InputError('client.schedule_by = "round" needs an optimizer of federated_opt.')
    return experiment, optimizers


class Trainer:
    """Runs an experiment round by round.

    Attributes:
        experiment: The settings, with every default filled in.
        history: A row of metrics per round. After an interruption it may hold one row more than
            `progress.rounds`.
    """

    def __init__(
        self,
        experiment: settings.Experiment,
        resources: Resources,
        optimizers: Mapping[str, Optimizer] | None = None,
        test_while_training: bool = True,
    ) -> None:
        experiment, optimizers = prepare(experiment, optimizers)
        self._inputs = resources.inputs(experiment.data, experiment.seed)
        self.data = self._inputs.data
        self.experiment = dataclasses.replace(
            experiment,
            data=splitting.resolve(experiment.data, resources.examples(experiment.data)),
            clients_per_round=min(experiment.clients_per_round, self.data.num_clients),
        )
        self.replicas = resources.replicas(self.experiment, self.data)
        self._resources, self._server = resources, optimizers["server"]
        self._test_while_training = test_while_training
        self._work = ClientWork(
            optimizers["client"],
            schedule_by_round=experiment.client.schedule_by == "round",
            reports_norm=fedexp.is_fedexp(self._server),
        )
        self.progress = Progress(self._initial_state(), {})
        self.history: list[Row] = []
        self._run_round: RunRound | None = None
        self._check_memory()
        untrained = self.progress.server.broadcast.weights
        self._watch = Watch(
            self.experiment, self.data, lambda rows: self._evaluate(untrained, rows)["loss"]
        )

    @property
    def finished(self) -> bool:
        return (
            self.progress.rounds >= self.experiment.rounds or self.progress.divergence is not None
        )

    def new_client_state(self) -> Any:
        """Returns the optimizer state of a client that has not trained yet."""
        return self._work.initial_state(self.replicas.first, self.progress.server.broadcast)

    def trace(self) -> RunRound:
        """Builds the round's graphs, once. A model that does not suit its optimizer fails here."""
        if self._run_round is None:
            self._run_round = self._resources.engine(
                self.experiment, self.replicas, self._work, self._server, self.progress.server
            )
        return self._run_round

    def step(self) -> Row:
        """Runs one round, evaluates if it is due, and returns the round's row."""
        before, experiment = self.progress, self.experiment
        run_round = self.trace()
        start = time.perf_counter()
        cohort = cohorts.draw(self.data, experiment, before.rounds)
        server, metrics, changed = run_round(
            before.server, self._inputs, cohort, before.client_states
        )
        client_states = {**before.client_states, **changed}
        row: Row = {
            "round": before.rounds + 1,
            "train_loss": float(metrics.train_loss),
            "round_seconds": time.perf_counter() - start,
            "dropped_clients": int(metrics.dropped_clients),
        }
        divergence = self._watch.in_training(self.history, row, bool(metrics.weights_are_finite))
        is_last = row["round"] == experiment.rounds or divergence is not None
        if is_last or row["round"] % experiment.eval_every == 0:
            weights = self._evaluation_weights(server)
            for name, rows in self.data.held_out.items():
                if name != "test" or is_last or self._test_while_training:
                    scores = self._evaluate(weights, rows)
                    row.update({f"{name}_{key}": value for key, value in scores.items()})
            divergence = divergence or self._watch.in_evaluation(self.history, row)
        self.history.append(row)
        self.progress = Progress(server, client_states, row["round"], divergence)
        return row

    def weights(self) -> list[np.ndarray]:
        """Returns the weights that are evaluated, in the model's order."""
        return [weight.numpy() for weight in self._evaluation_weights(self.progress.server)]

    def _initial_state(self) -> ServerState:
        weights = self.replicas.initial_weights(self.experiment.seed)
        specs = tuple(tf.TensorSpec.from_tensor(weights[i]) for i in self.replicas.first.trainable)
        broadcast = Broadcast(
            weights, builders.levels(self._work.optimizer), self.experiment.client.batch_size, 0
        )
        state = ServerState(broadcast, self._server.initialize(specs))
        return tf.nest.map_structure(tf.convert_to_tensor, state)

    def _check_memory(self) -> None:
        client, cohort = self.experiment.client, self.experiment.clients_per_round
        largest = np.sort(np.diff(self.data.offsets))[-cohort:]
        examples.check_bytes(
            "The batch order for `client.epochs`", 8 * client.epochs * int(largest.sum())
        )
        if client.keep_state:
            size = sum(
                t.dtype.size * t.shape.num_elements()
                for t in tf.nest.flatten(self.new_client_state())
            )
            clients = min(self.data.num_clients, cohort * self.experiment.rounds)
            if size * clients > examples.MAX_BYTES:
                raise InputError(
                    f"`client.keep_state` would hold {size * clients / 2**30:,.0f} GiB for "
                    f"{clients:,} clients, and the limit is {examples.MAX_BYTES / 2**30:g} GiB. "
                    "Use fewer clients or a smaller model."
                )

    def _evaluation_weights(self, server: ServerState) -> tuple[tf.Tensor, ...]:
        weights, trainable = server.broadcast.weights, self.replicas.first.trainable
        if not isinstance(self._server, rule_optimizer.RuleOptimizer):
            return weights
        chosen = self._server.evaluation_weights(server.optimizer, [weights[i] for i in trainable])
        replaced = dict(zip(trainable, chosen, strict=True))
        return tuple(replaced.get(index, weight) for index, weight in enumerate(weights))

    def _evaluate(self, weights: tuple[tf.Tensor, ...], rows: np.ndarray) -> dict[str, float]:
        _, x, y = self._inputs
        return self.replicas.evaluate(weights, x, y, rows, self.data.encoded.target_scale)
