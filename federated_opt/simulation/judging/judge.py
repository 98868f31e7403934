"""Decides when a run is scored, which of its weights are kept, and whether it has failed."""

import math
import typing
from collections.abc import Callable, Sequence

import numpy as np

from federated_opt.aggregators import routes
from federated_opt.core.errors import check_names
from federated_opt.data.examples import FederatedData
from federated_opt.experiment import metric_names, settings
from federated_opt.rounds.definition import Round
from federated_opt.rounds.state import Measured
from federated_opt.simulation.judging import drops
from federated_opt.simulation.judging.divergence import Watch, Yardsticks
from federated_opt.simulation.personal import personal
from federated_opt.simulation.progress import Best, Peak, Progress, Row
from federated_opt.simulation.scoring.evaluator import Figures, ScoredWeights, prefixed


class Judge:
    """It scores the test rows for the record, and decides nothing by them.

    Attributes:
        watch: What judges the model's loss.
    """

    def __init__(
        self,
        experiment: settings.Experiment,
        data: FederatedData,
        definition: Round,
        yardsticks: Yardsticks,
        test_while_training: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._experiment, self._data, self._definition = experiment, data, definition
        self._evaluator, self._test_while_training = yardsticks.evaluator, test_while_training
        self._warn, self._is_robust = warn, routes.protects(definition.server.aggregator)
        self.watch = Watch(experiment, data, yardsticks, self._is_robust)
        self._best_by = metric_for_best(experiment)
        if self._best_by is not None:
            name = self._best_by.name.removeprefix("validation_")
            check_names("metric in `best_by`", [name], self._evaluator.names)

    def is_over(self, progress: Progress) -> bool:
        """Returns whether no further round is to run."""
        return progress.rounds >= self._experiment.rounds or progress.divergence is not None

    def after_round(
        self,
        progress: Progress,
        clients: Sequence[int],
        measured: Measured,
        are_finite: bool,
        latest: Callable[[], Best],
    ) -> Progress:
        """Returns the progress with all that its latest round has shown, and fills in its row.

        Args:
            progress: With the round's states and its row.
            clients: Those that trained.
            measured: What was noted of them.
            are_finite: Whether the server's weights are.
            latest: Returns the round's weights, which takes a copy of all private ones.
        """
        loss = _median_loss(measured) if self._is_robust else progress.rows[-1]["train_loss"]
        if math.isfinite(loss) and (progress.peak is None or loss > progress.peak.loss):
            progress = progress._replace(peak=Peak(loss, progress.rounds))
        progress = progress._replace(
            divergence=self._breakdown(progress.rows, are_finite),
            drops=drops.after_round(progress.drops, clients, measured.reported),
        )
        is_alarming = measured.reported.any() and self.watch.is_suspicious(loss)
        if is_alarming or self._is_scheduled(progress) or self.is_over(progress):
            return self._scored(progress, latest())
        return progress

    def reconsidered(self, progress: Progress, last: Best) -> Progress:
        """Returns the progress of a run that goes on, with only a verdict that would stop it."""
        are_finite = all(np.isfinite(weight).all() for weight in progress.server.weights)
        weights = self._weights_of(last)
        return progress._replace(
            divergence=self._breakdown(progress.history, are_finite)
            or self.watch.blow_up(weights, self.figures(weights, "validation"))
        )

    def to_keep(self, progress: Progress, last: Best) -> Best:
        """Returns the weights to hand back."""
        return last if progress.best is None or self._improves(progress) else progress.best

    def figures(self, weights: ScoredWeights, *sets: str) -> Figures:
        """Returns the figures on those of these held-out sets that the run has."""
        found: Figures = {}
        for name, rows in self._data.held_out.items():
            if name in sets:
                found.update(prefixed(name, self._evaluator.evaluate(weights, rows)))
        return found

    def _scored(self, progress: Progress, latest: Best) -> Progress:
        weights, row = self._weights_of(latest), progress.rows[-1]
        figures = self.figures(weights, "validation")
        reason = progress.divergence
        if reason is None and (reason := self.watch.blow_up(weights, figures)):
            reason = "; ".join(filter(None, [reason, drops.describe(self._lost(progress))]))
        progress = progress._replace(divergence=reason)
        is_over, is_scheduled = self.is_over(progress), self._is_scheduled(progress)
        if not is_over and not is_scheduled:
            return progress
        row.update(figures)
        # A round that is scored only because it is the last must not become a longer run's best.
        if is_scheduled and self._improves(progress):
            progress = progress._replace(best=latest)
        if is_over and reason is None:
            progress = progress._replace(divergence=self._ending(progress, latest))
        if is_over or self._test_while_training:
            row.update(self.figures(weights, "test"))
        return progress

    def _breakdown(self, rows: Sequence[Row], are_finite: bool) -> str | None:
        """Returns why training cannot go on, if it cannot."""
        if not are_finite:
            return "the weights are not finite"
        population = len(typing.cast(np.ndarray, self._definition.client_sizes))
        size, rounds = self._experiment.clients_per_round, self._experiment.rounds
        if drops.has_lost_everyone(rows, size, population, rounds):
            return "every client's update is NaN or infinite"
        return None

    def _ending(self, progress: Progress, last: Best) -> str | None:
        """Returns why a run that has reached its last round is no success, if it is none."""
        if reason := drops.describe(lost := self._lost(progress)):
            # Holding out against a few wild clients is what an aggregator that stacks is for.
            is_minority = 2 * len(lost) < self._data.num_clients
            if not (is_minority and self._definition.server.aggregator.stacks):
                return reason
            self._warn(f"The aggregator has done without some clients: {reason}.")
        if self._best_by and progress.best is None and not self._improves(progress):
            self._warn(
                f"{self._best_by.name} was never defined, so the last weights are kept, and not "
                "the best. The validation rows may lack a class; give more of them."
            )
        kept = self.to_keep(progress, last)
        row = progress.rows[kept.round - 1]
        return self.watch.ending(self._weights_of(kept), row, progress.rows, progress.peak)

    def _lost(self, progress: Progress) -> list[str]:
        lost = drops.lost_clients(progress.drops, progress.rows)
        return [self._data.client_names[client] for client in lost]

    def _improves(self, progress: Progress) -> bool:
        """Returns whether the best weights are to be kept, and are those of the latest round."""
        if (metric := self._best_by) is None:
            return False
        if not math.isfinite(
            value := progress.rows[progress.rounds - 1].get(metric.name, math.nan)
        ):
            return False
        if progress.best is None:
            return True
        earlier = progress.rows[progress.best.round - 1][metric.name]
        return metric.sign * value < metric.sign * earlier

    def _is_scheduled(self, progress: Progress) -> bool:
        return progress.rounds % self._experiment.eval_every == 0

    def _weights_of(self, one_round: Best) -> ScoredWeights:
        return personal.weights_of(one_round, self._definition.client.sharing)


def metric_for_best(experiment: settings.Experiment) -> metric_names.Metric | None:
    """Returns what chooses the best weights, if they are kept."""
    if experiment.keep_weights != "best":
        return None
    return metric_names.for_best_weights(experiment.model.metrics or [], experiment.best_by)


def _median_loss(measured: Measured) -> float:
    """Returns the loss of a typical client of those that reported."""
    losses = np.sort(measured.loss[measured.reported > 0])
    return float(losses[(len(losses) - 1) // 2]) if len(losses) else math.nan
