"""One run in progress: it takes rounds, evaluates, and notices when training has blown up."""

import dataclasses
import math
import time
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, log
from federated_opt.core.round_part import count_bytes
from federated_opt.learning.round.client_optimizer import ClientOptimizer, zeros_of
from federated_opt.learning.round.client_work import ClientWork
from federated_opt.learning.round.definition import Round
from federated_opt.learning.round.server_work import ServerWork
from federated_opt.learning.round.state import RoundMetrics
from federated_opt.learning.round.task import Inputs
from federated_opt.simulation import builders, engines
from federated_opt.simulation.builders import Method
from federated_opt.simulation.data import limits
from federated_opt.simulation.divergence import Watch
from federated_opt.simulation.engines.engine import Cohort, Engine, RoundResult
from federated_opt.simulation.experiment import metric_names, settings
from federated_opt.simulation.given import Given
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.round import cohorts, descriptions, faults, noise_check
from federated_opt.simulation.round.progress import Best, ClientStore, Progress, Row
from federated_opt.simulation.tasks import feeding, model_call, models

_NO_TRAINING = RoundMetrics(train_loss=math.nan, clients=0, weights_are_finite=True, bytes_up=0)


def prepare(experiment: settings.Experiment, given: Given) -> tuple[settings.Experiment, Method]:
    """Checks all that can be checked without data, and builds what the experiment names."""
    engines.find(experiment.engine)
    models.check(experiment.model)
    if experiment.keep_weights == "best" and not experiment.data.validation_fraction:
        raise InputError(
            'keep_weights = "best" chooses by validation data; set `data.validation_fraction`, '
            "for example to 0.1."
        )
    return builders.build(experiment, given)


class Trainer:
    """Runs an experiment round by round.

    Attributes:
        experiment: The settings, with every default filled in.
        data: The data, split for the experiment's seed.
        tasks: The model's copies.
        evaluator: Scores weights on the data.
        progress: What the rounds so far have produced. Replace it to resume a run.
    """

    def __init__(
        self,
        experiment: settings.Experiment,
        resources: Resources,
        test_while_training: bool = True,
    ) -> None:
        experiment, method = prepare(experiment, resources.given)
        data_settings, self.data = resources.split(experiment)
        self.experiment = dataclasses.replace(
            experiment,
            data=data_settings,
            clients_per_round=min(experiment.clients_per_round, self.data.num_clients),
        )
        self.tasks = resources.tasks(self.experiment, self.data)
        self.evaluator = resources.evaluator(self.experiment, self.data, self.tasks)
        self._host, self._test_while_training = resources.host, test_while_training
        rows = feeding.training_rows(
            self.data, self.tasks.first.plan, experiment.model.class_weight
        )
        self._inputs = Inputs.of(rows, resources.data.input_tensors(self.data.encoded))

        self._round = self._define_round(method)
        untrained = self.tasks.initial_weights(experiment.seed)
        with faults.explained():
            self._start = self._round.start(self.tasks.first, untrained)
        self._bytes_down = self._round.bytes_down(self.tasks.first, self._start.server)
        self._engine: Engine | None = None
        self._check_batch_order_fits()
        self._check_stack_fits()
        self.progress = Progress(self._start.server, self._empty_client_store(), rows=[])
        self._watch = Watch(
            self.experiment,
            self.data,
            lambda rows: self.evaluator.evaluate(untrained, rows)["loss"],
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
            keys = descriptions.graph_keys(self._round, self._start)
            self._host.graphs.get(("noise", keys), self._check_noise)
        return self._engine

    def step(self) -> Row:
        """Runs one round, evaluates if it is due, and returns the round's row."""
        before, engine = self.progress, self.engine()
        start = time.perf_counter()
        assignments, absent = cohorts.draw(self.data, self.experiment, before.rounds)
        clients = [assignment.client for assignment in assignments]
        cohort = Cohort(self._inputs, assignments, before.clients.states_of(clients))
        result = RoundResult(before.server, cohort.states, _NO_TRAINING)
        if clients:
            broadcast = self._round.broadcast(before.server, before.rounds)
            with model_call.failing_on_data():
                result = engine.run_round(before.server, broadcast, cohort)
        server, client_states, metrics = result
        chosen = len(clients) + absent
        row: Row = {
            "round": before.rounds + 1,
            "train_loss": float(metrics.train_loss),
            "round_seconds": time.perf_counter() - start,
            "dropped_clients": chosen - int(metrics.clients),
            "bytes_up": int(metrics.bytes_up),
            "bytes_down": chosen * self._bytes_down,
        }
        if self.experiment.cohort.varies_in_size:
            row.update(clients=chosen, absent_clients=absent)

        rows = before.rows
        del rows[before.rounds :]  # An interrupted round may have left its row.
        divergence = self._watch.in_training(rows, row, bool(metrics.weights_are_finite))
        is_last = row["round"] == self.experiment.rounds or divergence is not None
        best = before.best
        if is_last or row["round"] % self.experiment.eval_every == 0:
            weights = self._round.server.evaluation_weights(self.tasks.first, server)
            row.update(self._evaluate(weights, with_test=is_last or self._test_while_training))
            divergence = divergence or self._watch.in_evaluation(rows, row)
            if self.experiment.keep_weights == "best" and self._improves(row):
                best = Best(row["round"], weights)
        rows.append(row)
        store = before.clients.with_states(clients, client_states)
        self.progress = Progress(server, store, rows, row["round"], divergence, best)
        return row

    def kept(self) -> Best:
        """Returns the weights to hand back, with their round: the best ones, or the last."""
        if self.progress.best is not None:
            return self.progress.best
        weights = self._round.server.evaluation_weights(self.tasks.first, self.progress.server)
        return Best(self.progress.rounds, weights)

    def weights(self) -> list[np.ndarray]:
        """Returns those weights as the model's `set_weights` takes them."""
        return self.tasks.first.for_set_weights(self.kept().weights)

    def metrics(self) -> dict[str, float]:
        """Returns the validation and test figures of those weights."""
        kept = self.kept()
        row = self.progress.rows[kept.round - 1]
        if not all(f"{name}_loss" in row for name in self.data.held_out):
            row = self._evaluate(kept.weights, with_test=True)
        return {**metric_names.of_set("validation", row), **metric_names.of_set("test", row)}

    def noise_warning(self) -> str | None:
        """Describes any noise in the user's own maths that the seed does not decide."""
        return noise_check.warning(self._round, self.tasks.first, self._start)

    def _define_round(self, method: Method) -> Round:
        client = self.experiment.client
        optimizer = ClientOptimizer(
            method.client, client.schedule_by == "round", client.keep_state, zeros_of(method.client)
        )
        return Round(
            ClientWork(optimizer, method.algorithm, method.aggregator),
            ServerWork(method.server, method.algorithm, method.aggregator, zeros_of(method.server)),
            self.experiment.seed,
            client.batch_size,
            client_sizes=np.diff(self.data.offsets),
        )

    def _check_noise(self) -> None:
        if warning := self.noise_warning():
            log.warning(warning)

    def _check_batch_order_fits(self) -> None:
        largest = np.sort(self._round.client_sizes)[-self.experiment.clients_per_round :]
        client = self.experiment.client
        rows = client.epochs * largest + (client.steps or 0) * np.minimum(
            client.batch_size, largest
        )
        key = "client.steps" if client.steps else "client.epochs"
        limits.check_bytes(f"The batch order for `{key}`", 8 * int(rows.sum()))

    def _check_stack_fits(self) -> None:
        aggregator, cohort = self._round.server.aggregator, self.experiment.clients_per_round
        weights = [self._start.server.weights[i] for i in self.tasks.first.trainable]
        size = 8 * cohort * sum(weight.shape.num_elements() for weight in weights)
        if aggregator.stacks and size > limits.MAX_BYTES:
            raise InputError(
                f"The aggregator {aggregator.name} holds all {cohort:,} updates at once, which "
                f"would take {size / 2**30:,.0f} GiB, and the limit is "
                f"{limits.MAX_BYTES / 2**30:g} GiB. Lower `clients_per_round`."
            )

    def _empty_client_store(self) -> ClientStore:
        experiment, state = self.experiment, self._start.client
        clients = min(self.data.num_clients, experiment.clients_per_round * experiment.rounds)
        if experiment.cohort.sampling == "poisson":
            clients = self.data.num_clients
        size = clients * count_bytes(state)
        if size > limits.MAX_BYTES:
            keeper = "`client.keep_state`" if experiment.client.keep_state else "Clients' memory"
            raise InputError(
                f"{keeper} would hold {size / 2**30:,.0f} GiB for {clients:,} clients, and the "
                f"limit is {limits.MAX_BYTES / 2**30:g} GiB. Use fewer clients or a smaller "
                "model."
            )
        return ClientStore.empty(state, clients)

    def _evaluate(self, weights: Sequence[tf.Tensor], with_test: bool) -> dict[str, float]:
        return {
            f"{name}_{metric}": value
            for name, rows in self.data.held_out.items()
            if name != "test" or with_test
            for metric, value in self.evaluator.evaluate(weights, rows).items()
        }

    def _improves(self, row: Row) -> bool:
        """Compares with the best round so far, by the first of `model.metrics` or else the loss."""
        asked = self.experiment.model.metrics or []
        column = "validation_" + metric_names.headline(asked, others=())
        if not math.isfinite(value := row.get(column, math.nan)):
            return False
        if (best := self.progress.best) is None:
            return True
        earlier = self.progress.rows[best.round - 1][column]
        return value > earlier if metric_names.higher_is_better(column) else value < earlier
