"""A trial's training in the simulator."""

import dataclasses
import math
import threading
from collections.abc import Generator

from federated_opt.core.errors import InputError
from federated_opt.engines import choose
from federated_opt.experiment import metric_names, settings
from federated_opt.rounds import steering
from federated_opt.rounds.run_state import RunState
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.trained import run_result
from federated_opt.simulation.trainer import Trainer
from federated_opt.sweep.results.outcomes import Outcome

# Keras's seed is global, and so is the data that the threads share.
_SETTING_UP = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Simulation:
    """The simulator's `Training`.

    Attributes:
        metric: The column that ranks trials.
        among_many: Whether the sweep has enough independent trials to train them together.
    """

    resources: Resources
    metric: str
    among_many: bool = False

    def __call__(
        self, experiment: settings.Experiment, outcome: Outcome
    ) -> Generator[None, None, None]:
        run = SeedRun(self, experiment, outcome)
        while not run.is_over:
            run.step()
            yield


class SeedRun:
    """One seed of a trial, which adds to the trial's outcome as it goes.

    Attributes:
        is_over: Whether it has no further round.
    """

    def __init__(
        self, simulation: Simulation, experiment: settings.Experiment, outcome: Outcome
    ) -> None:
        build = choose.for_many_runs if simulation.among_many else choose.for_one_run
        with _SETTING_UP:
            self.trainer = trainer = Trainer(experiment, simulation.resources, False)
            self.state, self.is_over = trainer.first, False
            zeros = steering.always_zero(trainer.spec.method, self.state)
            self.engine = trainer.engine(build, zeros)
            self._trivial = trainer.evaluator.trivial_figures
        self._metric, self._outcome, self._sent = simulation.metric, outcome, 0.0
        if len(outcome.curves) == 1:
            outcome.experiment = trainer.experiment.to_dict()
            outcome.directions = trainer.evaluator.directions
            if self.engine.is_batched and simulation.among_many:
                outcome.experiment["batched"] = True  # By itself, this run might not be.
        outcome.traffic.append([])

    def step(self) -> None:
        """Runs one round by itself."""
        self.record(self.trainer.step(self.engine, self.state))

    def record(self, state: RunState) -> None:
        """Takes the state after one more round."""
        outcome, row = self._outcome, state.row
        self.state, self.is_over = state, self.trainer.judge.is_over(state)
        outcome.rounds = outcome.rounds_trained + 1
        outcome.count_dropped(row)
        self._sent += row.get("bytes_up", math.nan) + row["bytes_down"]
        if state.divergence:
            return self._diverge(state.divergence)
        if "validation_loss" in row:
            outcome.curves[-1].append([state.rounds, self._latest_value()])
            outcome.traffic[-1] += [] if math.isnan(self._sent) else [int(self._sent)]
        if self.is_over:
            self._conclude()

    def _conclude(self) -> None:
        trainer, outcome = self.trainer, self._outcome
        kept, figures, _, reason = run_result.ending_of(trainer, self.state)
        if reason:
            return self._diverge(reason)
        figures = metric_names.after_fine_tuning(figures)
        score = figures[self._metric]
        next(point for point in outcome.curves[-1] if point[0] == kept.round)[1] = score
        outcome.scores.append(score)
        outcome.tests.append(metric_names.of_set("test", figures))
        outcome.baselines.append(self._trivial)
        outcome.rows.append(trainer.data.held_out_hashes["validation"])
        # Another seed may deal out other clients, for which no epsilon holds.
        if "reason" not in (outcome.privacy or {}):
            outcome.privacy = trainer.ledger.after(trainer.experiment.rounds)
        if trainer.experiment.keep_weights == "best":
            outcome.kept_rounds.append(kept.round)

    def _latest_value(self) -> float:
        row = self.state.row
        if self._metric not in row:
            raise InputError(f"This model has no {self._metric}; change `sweep.metric`.")
        if not math.isfinite(row[self._metric]):
            raise InputError(
                f"{self._metric} is undefined in round {row['round']}. The validation rows may "
                "lack a class; give more of them, as by a higher `data.validation_fraction`."
            )
        return row[self._metric]

    def _diverge(self, reason: str) -> None:
        where = f"round {self.state.rounds}, seed {self.trainer.experiment.seed}"
        self._outcome.status, self._outcome.reason = "diverged", f"{where}: {reason}"
