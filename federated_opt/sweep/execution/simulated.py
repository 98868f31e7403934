"""A trial's training in the simulator."""

import dataclasses
import math
import threading
import time
from collections.abc import Generator

from federated_opt.core.errors import InputError
from federated_opt.engines.base import PendingRound
from federated_opt.experiment import metric_names, settings
from federated_opt.simulation.progress import Row
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.trainer import Trainer
from federated_opt.sweep.results.outcomes import Outcome

# Keras's seed is global, and so is the data that the threads share.
_SETTING_UP = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Simulation:
    """The simulator's `Training`.

    Attributes:
        among_many: Whether the sweep has enough independent trials to train them as one batch.
    """

    resources: Resources
    metric: str
    among_many: bool = False

    def __call__(
        self, experiment: settings.Experiment, outcome: Outcome
    ) -> Generator[PendingRound | None, None, None]:
        with _SETTING_UP:
            cohorts_a_call = math.inf if self.among_many else 1
            trainer = Trainer(experiment, self.resources, False, cohorts_a_call)
            is_batched = trainer.engine().is_batched
            baseline = trainer.evaluator.trivial_figures
        if len(outcome.curves) == 1:
            outcome.experiment = trainer.experiment.to_dict()
            outcome.directions = trainer.evaluator.directions
            if is_batched and self.among_many:
                outcome.experiment["batched"] = True  # By itself, this run might not be.
        traffic: list[int] = []
        curve, sent = outcome.curves[-1], 0.0
        outcome.traffic.append(traffic)
        while not trainer.finished:
            start, pending = time.perf_counter(), trainer.begin_round()
            if is_batched:
                yield pending
            row = trainer.end_round(pending, start)
            outcome.rounds = outcome.rounds_trained + 1
            outcome.count_dropped(row)
            sent += row.get("bytes_up", math.nan) + row["bytes_down"]
            if _has_diverged(trainer, outcome):
                return
            if "validation_loss" in row:
                curve.append([row["round"], self._value_in(row)])
                traffic += [] if math.isnan(sent) else [int(sent)]
            yield None
        figures = trainer.metrics()
        if fine_tuned := trainer.fine_tuned():
            figures, last = fine_tuned[1], trainer.kept().round
            if _has_diverged(trainer, outcome):
                return
            next(point for point in curve if point[0] == last)[1] = figures[self.metric]
        outcome.scores.append(figures[self.metric])
        outcome.tests.append(metric_names.of_set("test", figures))
        outcome.baselines.append(baseline)
        outcome.rows.append(trainer.data.held_out_hashes["validation"])
        # Another seed may deal out other clients, for which no epsilon holds.
        if "reason" not in (outcome.privacy or {}):
            outcome.privacy = trainer.privacy(experiment.rounds)
        if experiment.keep_weights == "best":
            outcome.kept_rounds.append(trainer.kept().round)

    def _value_in(self, row: Row) -> float:
        if self.metric not in row:
            raise InputError(f"This model has no {self.metric}; change `sweep.metric`.")
        if not math.isfinite(row[self.metric]):
            raise InputError(
                f"{self.metric} is undefined in round {row['round']}. The validation rows may "
                "lack a class; give more of them, as by a higher `data.validation_fraction`."
            )
        return row[self.metric]


def _has_diverged(trainer: Trainer, outcome: Outcome) -> bool:
    """Returns whether the run has blown up, and marks the outcome if so."""
    if reason := trainer.progress.divergence:
        outcome.status = "diverged"
        outcome.reason = (
            f"round {trainer.progress.rounds}, seed {trainer.experiment.seed}: {reason}"
        )
    return reason is not None
