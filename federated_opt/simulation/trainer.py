"""One run in progress: it takes rounds, evaluates, and notices when training has blown up."""

import dataclasses
import time

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, log
from federated_opt.simulation import builders, engines
from federated_opt.simulation.builders import Method
from federated_opt.simulation.data import examples
from federated_opt.simulation.divergence import Watch
from federated_opt.simulation.engines.engine import Cohort, Engine
from federated_opt.simulation.evaluation import Evaluator
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.given import Given
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.round import cohorts, faults, noise_check
from federated_opt.simulation.round.client_optimizer import ClientOptimizer
from federated_opt.simulation.round.client_work import ClientWork
from federated_opt.simulation.round.definition import Round
from federated_opt.simulation.round.progress import ClientStore, Progress, Row
from federated_opt.simulation.round.server_work import ServerWork
from federated_opt.simulation.round.state import ServerState
from federated_opt.simulation.tasks import models


def prepare(experiment: settings.Experiment, given: Given) -> tuple[settings.Experiment, Method]:
    """Checks all that can be checked without data, and builds what the experiment names."""
    engines.find(experiment.engine)
    models.check(experiment.model)
    return builders.build(experiment, given)


class Trainer:
    """Runs an experiment round by round.

    Attributes:
        experiment: The settings, with every default filled in.
        data: The data, split for the experiment's seed.
        tasks: The model's copies.
        progress: What the rounds so far have produced. Replace it to resume a run.
    """

    def __init__(
        self,
        experiment: settings.Experiment,
        resources: Resources,
        test_while_training: bool = True,
    ) -> None:
        experiment, method = prepare(experiment, resources.given)
        self._inputs = resources.data.inputs(experiment.data, experiment.seed)
        self.data = self._inputs.data
        self.experiment = dataclasses.replace(
            experiment,
            data=resources.data.resolve(experiment.data),
            clients_per_round=min(experiment.clients_per_round, self.data.num_clients),
        )
        self.tasks = resources.tasks(self.experiment, self.data)
        self._host, self._test_while_training = resources.host, test_while_training
        self._evaluator = self._host.graphs.get(
            ("evaluation", self.tasks), lambda: Evaluator(self.tasks)
        )

        self._round = self._define_round(method)
        untrained = self.tasks.initial_weights(experiment.seed)
        with faults.explained():
            self._start = self._round.start(self.tasks.first, untrained)
        self._engine: Engine | None = None
        self._check_batch_order_fits()
        self.progress = Progress(self._start.server, self._empty_client_store(), rows=[])
        self._watch = Watch(
            self.experiment,
            self.data,
            lambda rows: self._evaluator.evaluate(untrained, self._inputs, rows)["loss"],
        )

    @property
    def finished(self) -> bool:
        return (
            self.progress.rounds >= self.experiment.rounds or self.progress.divergence is not None
        )

    def engine(self) -> Engine:
        """Traces the round on the first call, so a fault in its maths shows here."""
        if self._engine is None:
            engine_class = engines.find(self.experiment.engine)
            with faults.explained():
                self._engine = engine_class(self._round, self._start, self.tasks, self._host)
            self._host.graphs.get(("noise", self._round.graph_keys(self._start)), self._check_noise)
        return self._engine

    def step(self) -> Row:
        """Runs one round, evaluates if it is due, and returns the round's row."""
        before, engine = self.progress, self.engine()
        start = time.perf_counter()
        assignments = cohorts.draw(self.data, self.experiment, before.rounds)
        clients = [assignment.client for assignment in assignments]
        cohort = Cohort(self._inputs, assignments, before.clients.states_of(clients))
        broadcast = self._round.broadcast(before.server, before.rounds)
        server, client_states, metrics = engine.run_round(before.server, broadcast, cohort)
        row: Row = {
            "round": before.rounds + 1,
            "train_loss": float(metrics.train_loss),
            "round_seconds": time.perf_counter() - start,
            "dropped_clients": len(clients) - int(metrics.clients),
        }

        rows = before.rows
        del rows[before.rounds :]  # An interrupted round may have left its row.
        divergence = self._watch.in_training(rows, row, bool(metrics.weights_are_finite))
        is_last = row["round"] == self.experiment.rounds or divergence is not None
        if is_last or row["round"] % self.experiment.eval_every == 0:
            row.update(self._evaluate(server, with_test=is_last or self._test_while_training))
            divergence = divergence or self._watch.in_evaluation(rows, row)
        rows.append(row)
        store = before.clients.with_states(clients, client_states)
        self.progress = Progress(server, store, rows, row["round"], divergence)
        return row

    def weights(self) -> list[np.ndarray]:
        """Returns the weights that are evaluated, in the model's order."""
        weights = self._round.server.evaluation_weights(self.tasks.first, self.progress.server)
        return [weight.numpy() for weight in weights]

    def noise_warning(self) -> str | None:
        """Describes any noise in the user's own maths that the seed does not decide."""
        return noise_check.warning(self._round, self.tasks.first, self._start)

    def _define_round(self, method: Method) -> Round:
        client = self.experiment.client
        optimizer = ClientOptimizer(method.client, client.schedule_by == "round", client.keep_state)
        return Round(
            ClientWork(optimizer, method.algorithm, method.aggregator),
            ServerWork(method.server, method.algorithm, method.aggregator),
            self.experiment.seed,
            client.batch_size,
            client_sizes=np.diff(self.data.offsets),
        )

    def _check_noise(self) -> None:
        if warning := self.noise_warning():
            log.warning(warning)

    def _check_batch_order_fits(self) -> None:
        largest = np.sort(self._round.client_sizes)[-self.experiment.clients_per_round :]
        size = 8 * self.experiment.client.epochs * int(largest.sum())
        examples.check_bytes("The batch order for `client.epochs`", size)

    def _empty_client_store(self) -> ClientStore:
        experiment, state = self.experiment, self._start.client
        clients = min(self.data.num_clients, experiment.clients_per_round * experiment.rounds)
        size = clients * sum(t.dtype.size * t.shape.num_elements() for t in tf.nest.flatten(state))
        if size > examples.MAX_BYTES:
            keeper = "`client.keep_state`" if experiment.client.keep_state else "Clients' memory"
            raise InputError(
                f"{keeper} would hold {size / 2**30:,.0f} GiB for {clients:,} clients, and the "
                f"limit is {examples.MAX_BYTES / 2**30:g} GiB. Use fewer clients or a smaller "
                "model."
            )
        return ClientStore.empty(state, clients)

    def _evaluate(self, server: ServerState, with_test: bool) -> dict[str, float]:
        weights = self._round.server.evaluation_weights(self.tasks.first, server)
        return {
            f"{name}_{metric}": value
            for name, rows in self.data.held_out.items()
            if name != "test" or with_test
            for metric, value in self._evaluator.evaluate(weights, self._inputs, rows).items()
        }
