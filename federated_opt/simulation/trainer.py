"""One run in progress: it sets the run up, takes its rounds, and hands them to the judge."""

import dataclasses
import functools
import math
import time
import typing
from typing import Any

import numpy as np

from federated_opt import engines
from federated_opt.aggregators import DP
from federated_opt.core.errors import InputError, log
from federated_opt.core.round_part import Weights, count_bytes
from federated_opt.engines import memory_limits
from federated_opt.engines.base import Cohort, Engine, PendingRound, RoundResult
from federated_opt.engines.local import LocalEngine
from federated_opt.engines.ray import RayEngine, Workers
from federated_opt.experiment import builders, descriptions, metric_names, settings
from federated_opt.experiment.builders import Method
from federated_opt.experiment.given import Given
from federated_opt.learning import role_warnings
from federated_opt.rounds import faults, noise_check
from federated_opt.rounds.client_optimizer import ClientOptimizer, zeros_of
from federated_opt.rounds.definition import Round, sides
from federated_opt.rounds.state import ClientState, Measured
from federated_opt.simulation.judging import judge, spent_privacy
from federated_opt.simulation.judging.divergence import Yardsticks
from federated_opt.simulation.personal import personal
from federated_opt.simulation.progress import Best, ClientStore, Progress, Row
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.scoring.evaluator import ScoredWeights
from federated_opt.tasks import model_call, models

_SAMPLE = 256
_NO_CLIENTS = Measured(*np.zeros((len(Measured._fields), 0)))


def prepare(experiment: settings.Experiment, given: Given) -> tuple[settings.Experiment, Method]:
    """Checks all that can be checked without data, and builds what the experiment names."""
    engines.check(experiment)
    models.check(experiment.model)
    if judge.metric_for_best(experiment) and not given.has_validation(experiment.data):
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
        inputs: The examples that clients train on.
        tasks: The model, with the threads that train it.
        evaluator: Scores weights on the data.
        sharing: Which weights each client keeps to itself.
        progress: What the rounds so far have produced.
    """

    def __init__(
        self,
        experiment: settings.Experiment,
        resources: Resources,
        test_while_training: bool = True,
        cohorts_a_call: float = 1,
    ) -> None:
        """For `cohorts_a_call`, see `LocalEngine`."""
        experiment, method = prepare(experiment, resources.given)
        data_settings, self.data = resources.split(experiment)
        is_one_client = method.algorithm.baseline == "all"
        self._training_data = self.data.as_one_client() if is_one_client else self.data
        self.experiment = dataclasses.replace(
            experiment,
            data=data_settings,
            clients_per_round=_cohort_size(experiment, method, self._training_data.num_clients),
        )
        self.tasks = resources.tasks(self.experiment, self.data)
        self.evaluator = resources.evaluator(self.experiment, self.data, self.tasks)
        self._cohorts_a_call = cohorts_a_call
        self._host = resources.host
        self.inputs = resources.inputs(self.experiment, self.data, self.tasks)

        self._ledger: spent_privacy.Ledger | None = None
        if isinstance(method.aggregator, DP):
            self._ledger = spent_privacy.Ledger(method.aggregator, self.experiment, self.data)
            method = method._replace(aggregator=self._ledger.aggregator)
            if reason := self._ledger.reason:
                self._warn_once(f"No epsilon will hold for this run, since {reason}.")
        seed, model = experiment.seed, experiment.model
        untrained = self.tasks.initial_weights(seed)
        if method.aggregator.is_private and model.weights and model.origin != "unchecked":
            seed = spent_privacy.fresh_seed(experiment, self.tasks.fingerprint(seed))
        with faults.explained():
            self._round = self._define_round(method, untrained, seed)
            self._start = self._round.start(self.tasks.task, untrained)
        self._check_roles()
        self.sharing = self._round.client.sharing
        self._bytes_down = self._round.bytes_down(self._start.server)
        self._engine: Engine | None = None
        self._fine_tuning: personal.FineTuning | None = None
        if self.sharing.private:
            personal.check_owners(self.data, method.algorithm.name)
        if experiment.fine_tune.steps is not None:
            self._fine_tuning = self._set_up_fine_tuning(method)
        memory_limits.check_batch_order(self.experiment, np.diff(self._training_data.offsets))
        if method.aggregator.stacks:
            memory_limits.check_stack(self._round, [untrained[i] for i in self.sharing.trainable])
        population = self._training_data.num_clients
        capacity = memory_limits.clients_with_state(self.experiment, population, self._start)
        self._state_bytes = capacity * count_bytes(self._start.client)
        store = ClientStore.empty(self._start.client, capacity)
        self.progress = Progress(self._start.server, store, rows=[])
        seeded = dataclasses.replace(self.experiment, seed=seed)
        self._draws = resources.draws(seeded, self._training_data)
        yardsticks = Yardsticks(self.evaluator, self._untrained_loss, self._rows_in_round)
        self._judge = judge.Judge(
            self.experiment,
            self.data,
            self._round,
            yardsticks,
            test_while_training,
            self._warn_once,
        )

    @property
    def finished(self) -> bool:
        return self._judge.is_over(self.progress)

    def engine(self) -> Engine:
        """Traces the round on the first call, so a fault in its maths shows here."""
        if self._engine is None:
            parts = self._round, self._start, self.tasks, self._host
            with faults.explained():
                self._engine = engines.build(self.experiment, *parts, self._cohorts_a_call)
            memory_limits.check_stack(self._round, self._engine.stacked)
            keys = descriptions.graph_keys(self._round, self._start)
            self._host.graphs.get(("noise", keys), self._check_noise)
        return self._engine

    def resume(self, progress: Progress) -> None:
        """Goes on from stored progress. With more rounds, a run that ended badly may recover."""
        self.progress = progress
        if progress.divergence and progress.rounds < self.experiment.rounds:
            self.progress = self._judge.reconsidered(progress, self._last())

    def spread(self, workers: Workers) -> None:
        """Has these workers train the clients from now on."""
        self._engine = RayEngine(typing.cast(LocalEngine, self.engine()), workers)

    def first_loss(self) -> float:
        """Returns the untrained loss on a few training rows, which tells two set-ups apart."""
        rows = self.data.client_rows
        return self._untrained_loss(rows[:: 1 + len(rows) // _SAMPLE])

    def step(self) -> Row:
        """Runs one round, evaluates if it is due, and returns the round's row."""
        self.engine()
        start = time.perf_counter()
        return self.end_round(self.begin_round(), start)

    def begin_round(self) -> PendingRound:
        """Draws the next round's cohort."""
        before = self.progress
        assignments, absent = self._draws(before.rounds)
        states = before.clients.states_of([assignment.client for assignment in assignments])
        broadcast = self._round.broadcast(before.server, before.rounds)
        cohort = Cohort(self.inputs, assignments, states)
        pending = PendingRound(
            self.engine(), before.server, broadcast, cohort, absent, self._state_bytes
        )
        if not assignments and not self._round.server.uploads.routes.adds_noise:
            pending.result = RoundResult(before.server, True, states, _NO_CLIENTS)
        return pending

    def end_round(self, pending: PendingRound, start: float) -> Row:
        """Runs a round that began at the time `start`, unless it has run, and records it."""
        before, result, absent = self.progress, pending.result, pending.absent
        if result is None:
            with model_call.failing_on_data():
                result = pending.engine.run_round(pending.state, pending.broadcast, pending.cohort)
        server, are_finite, client_states, measured = result
        clients = [assignment.client for assignment in pending.cohort.assignments]
        chosen = len(clients) + absent
        row: Row = {
            "round": before.rounds + 1,
            "train_loss": _mean_loss(measured),
            "round_seconds": time.perf_counter() - start,
            "dropped_clients": chosen - int(measured.reported.sum()),
            **self._traffic(chosen, measured),
        }
        if self.experiment.cohort.varies_in_size:
            row.update(clients=chosen, absent_clients=absent)

        rows = before.rows
        del rows[before.rounds :]  # An interrupted round may have left its row.
        rows.append(row)
        store = before.clients.with_states(clients, client_states)
        after = before._replace(server=server, clients=store, rounds=row["round"])

        def latest() -> Best:
            weights = self._round.server.evaluation_weights(self.tasks.task, server)
            return Best(row["round"], weights, before.clients.private_after(clients, client_states))

        self.progress = self._judge.after_round(after, clients, measured, are_finite, latest)
        return row

    def kept(self) -> Best:
        """Returns the weights to hand back, with their round: the best ones, or the last."""
        return self._judge.to_keep(self.progress, self._last())

    def weights(self) -> list[np.ndarray]:
        """Returns those weights as the model's `set_weights` takes them."""
        return self.tasks.task.for_set_weights(self.kept().weights)

    def metrics(self) -> dict[str, float]:
        """Returns the validation and test figures of those weights."""
        kept = self.kept()
        row = self.progress.rows[kept.round - 1]
        if not all(f"{name}_loss" in row for name in self.data.held_out):
            row = self._judge.figures(personal.weights_of(kept, self.sharing), *self.data.held_out)
        return {**metric_names.of_set("validation", row), **metric_names.of_set("test", row)}

    def fine_tuned(self) -> tuple[ScoredWeights, dict[str, float]] | None:
        """Returns each client's weights after `[fine_tune]`, and their figures, if it is set.

        If they have blown up, the run counts as diverged, though its checkpoint does not.
        """
        if self._fine_tuning is None or self.progress.divergence:
            return None
        final = personal.weights_of(self.kept(), self.sharing)
        tuned = self._fine_tuning.of(final, self.data, self.inputs.tensors)
        with model_call.failing_on_data():
            figures = self._judge.figures(tuned, "validation")
            if reason := self._judge.watch.blow_up(tuned, figures):
                self.progress = self.progress._replace(divergence=f"after [fine_tune], {reason}")
            return tuned, {**figures, **self._judge.figures(tuned, "test")}

    def privacy(self, rounds: int) -> dict[str, Any] | None:
        """Returns what the weights cost after this many rounds, if the aggregator accounts."""
        return None if self._ledger is None else self._ledger.after(rounds)

    def noise_warning(self) -> str | None:
        """Describes any noise in the user's own maths that the seed does not decide."""
        return noise_check.warning(self._round, self.tasks.task, self._start)

    def _last(self) -> Best:
        progress = self.progress
        weights = self._round.server.evaluation_weights(self.tasks.task, progress.server)
        return Best(progress.rounds, weights, progress.clients.private_after([], ClientState()))

    def _rows_in_round(self, number: int) -> np.ndarray:
        cohort = self._draws(number - 1).assignments
        return np.concatenate([job.order[job.span[1] : job.span[2]] for job in cohort])

    def _define_round(self, method: Method, untrained: Weights, seed: int) -> Round:
        client = self.experiment.client
        optimizer = ClientOptimizer(
            method.client, client.schedule_by == "round", client.keep_state, zeros_of(method.client)
        )
        aggregator = method.aggregator
        aggregator.check_cohort(self.experiment.clients_per_round)
        parts = optimizer, method.server, method.algorithm, aggregator, zeros_of(method.server)
        return Round(
            *sides(self.tasks.task, *parts, untrained, self.experiment.clients_per_round),
            seed,
            client.batch_size,
            np.diff(self._training_data.offsets),
            self.experiment.clients_per_round,
        )

    def _set_up_fine_tuning(self, method: Method) -> personal.FineTuning:
        if not self.data.held_out:
            raise InputError("[fine_tune] is scored on held-out rows; set `data.test_fraction`.")
        personal.check_owners(self.data, "[fine_tune]")
        return personal.FineTuning(self.experiment, method.client, self.tasks.task, self._host)

    def _traffic(self, chosen: int, measured: Measured) -> dict[str, int]:
        """Returns the bytes that were sent each way, as far as they are known."""
        if self._round.client.algorithm.baseline is not None:
            return {"bytes_up": 0, "bytes_down": 0}
        up, down = measured.bytes_up.sum(), chosen * self._bytes_down + measured.bytes_down.sum()
        return {**({} if math.isnan(up) else {"bytes_up": int(up)}), "bytes_down": int(down)}

    def _untrained_loss(self, rows: np.ndarray) -> float:
        return self._host.figures.get(
            (self.evaluator, self.experiment.seed, rows.tobytes()),
            lambda: self.evaluator.evaluate(self._start.server.weights, rows)["loss"],
        )

    def _check_roles(self) -> None:
        client, sizes = self.experiment.client, np.diff(self._training_data.offsets)
        steps = np.sign(sizes) * (client.steps or client.epochs * -(-sizes // client.batch_size))
        clients = self._round.client.optimizer
        for warning in (
            *role_warnings.for_clients(clients, steps, self.experiment.rounds),
            *role_warnings.for_fine_tuning(clients.optimizer, self.experiment.fine_tune.steps),
            *role_warnings.for_server(self._round.server.optimizer, self.experiment.rounds),
        ):
            self._warn_once(warning)

    def _warn_once(self, warning: str) -> None:
        """A sweep's trials share the host, and so its record of warnings."""
        self._host.figures.get(warning, functools.partial(log.warning, warning))

    def _check_noise(self) -> None:
        if warning := self.noise_warning():
            log.warning(warning)


def _mean_loss(measured: Measured) -> float:
    """Returns the loss over the examples of the clients that reported."""
    came = measured.reported > 0
    losses, examples = measured.loss[came], measured.examples[came]
    with np.errstate(all="ignore"):
        return float((losses * examples).sum() / examples.sum())


def _cohort_size(experiment: settings.Experiment, method: Method, population: int) -> int:
    size = min(experiment.clients_per_round, population)
    if method.algorithm.baseline is None:
        return size
    if size != population and size != settings.Experiment.clients_per_round:
        log.warning(
            "`clients_per_round` is not used: in the baseline %s, every client trains in every "
            "round.",
            method.algorithm.name,
        )
    return population
