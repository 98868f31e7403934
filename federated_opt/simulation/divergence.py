"""Decides when a run has blown up, so that it never passes for one that is merely flat.

A run has diverged when a loss is over `divergence_factor` times the untrained model's on the same
rows, or has been over `_SPIKE` times that and the run ends no better than the trivial predictor.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from federated_opt.simulation.data.examples import FederatedData
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.round.cohorts import Draw

_LOST_ROUNDS = 3  # In a row with every client dropped. One unlucky cohort is no divergence.
_SPIKE = 2
_MARGIN = 0.02  # By which a model has to beat the trivial predictor.
_SAMPLE = 512  # Training rows whose untrained loss spares most rounds a measure of their own.

Row = Mapping[str, Any]
Rows = Sequence[Row]


class Yardsticks(NamedTuple):
    """What a run is measured against. Each costs an evaluation, so it is asked for when needed.

    Attributes:
        untrained_loss: The loss of the initial weights on some rows.
        trivial: The trivial predictor's figures on the held-out sets.
        draw: The cohort of a round, counted from 0.
    """

    untrained_loss: Callable[[np.ndarray], float]
    trivial: Callable[[], Mapping[str, float]]
    draw: Callable[[int], Draw]


class Watch:
    """Judges a run by its rows of metrics."""

    def __init__(
        self, experiment: settings.Experiment, data: FederatedData, yardsticks: Yardsticks
    ) -> None:
        self._experiment, self._data, self._yardsticks = experiment, data, yardsticks

    def in_training(self, earlier: Rows, row: Row, weights_are_finite: bool) -> str | None:
        """Returns why the training in the round of `row` counts as diverged, if it does."""
        if not weights_are_finite:
            return "the weights are not finite"
        if row["dropped_clients"] < self._chosen(row):
            return self.over_limit("train", row)
        everyone = self._trained(row) == self._data.num_clients
        patience = 1 if everyone else min(_LOST_ROUNDS, self._experiment.rounds)
        # A round in which no client trained says nothing either way.
        tried = (r for r in itertools.chain([row], reversed(earlier)) if self._trained(r))
        recent = list(itertools.islice(tried, patience))
        if len(recent) == patience and all(r["dropped_clients"] == self._chosen(r) for r in recent):
            return "every client's update is NaN or infinite"
        return None

    def in_evaluation(self, earlier: Rows, row: Row) -> str | None:
        """Returns why the evaluation in `row` counts as diverged, if it does."""
        for name in self._data.held_out:
            if f"{name}_loss" in row and (reason := self.over_limit(name, row)):
                return reason
        experiment = self._experiment
        if row["round"] < experiment.rounds or math.isinf(experiment.divergence_factor):
            return None
        return self._unrecovered([*earlier, row])

    def over_limit(self, name: str, row: Row) -> str | None:
        """Returns a reason if the loss on "train" or a held-out set is far too high."""
        if not math.isfinite(loss := row[f"{name}_loss"]):
            return f"{name}_loss is {loss}"
        rise = self._rise(name, row, self._experiment.divergence_factor)
        return rise and f"{rise} (see `divergence_factor`)"

    def _chosen(self, row: Row) -> int:
        return row.get("clients", self._experiment.clients_per_round)

    def _trained(self, row: Row) -> int:
        return self._chosen(row) - row.get("absent_clients", 0)

    def _rise(self, name: str, row: Row, factor: float) -> str | None:
        """Describes a loss that is over `factor` times the untrained model's."""
        loss, untrained = row[f"{name}_loss"], 1.0  # A model that starts near 0 may still wobble.
        row_sets = self._row_sets(name, row)
        while loss > factor * untrained:
            if (rows := next(row_sets, None)) is None:
                return f"{name}_loss rose to {loss:.3g} from the untrained model's {untrained:.3g}"
            if len(rows := self._data.to_evaluate(rows)):
                untrained = max(untrained, self._yardsticks.untrained_loss(rows))
        return None

    def _row_sets(self, name: str, row: Row) -> Iterator[np.ndarray]:
        """Yields the rows on which a loss was taken, after any that are cheaper to try."""
        if name != "train":
            yield self._data.held_out[name]
            return
        everyones = self._data.client_rows
        yield everyones[:: max(1, len(everyones) // _SAMPLE)]
        cohort = self._yardsticks.draw(row["round"] - 1).assignments
        yield np.concatenate([job.order[job.span[1] : job.span[2]] for job in cohort])

    def _unrecovered(self, rows: Rows) -> str | None:
        """A step that kills a network's units leaves a finite loss, and accuracy at chance."""
        name = next(iter(self._data.held_out), None)  # Validation data where there is any.
        if name is None or f"{name}_loss" not in rows[-1]:
            return None
        for spiked in (name, "train"):
            column = f"{spiked}_loss"
            known = [row for row in rows if math.isfinite(row.get(column, math.nan))]
            peak = max(known, key=lambda row: row[column], default=None)
            if (
                peak
                and self._is_useless(name, rows[-1])
                and (rise := self._rise(spiked, peak, _SPIKE))
            ):
                return f"{rise}, and the run ended no better than the trivial predictor"
        return None

    def _is_useless(self, name: str, last: Row) -> bool:
        loss, accuracy, rows = f"{name}_loss", f"{name}_accuracy", self._data.held_out[name]
        if (trivial := self._yardsticks.trivial().get(loss)) is None:
            trivial = self._yardsticks.untrained_loss(rows)
        if last[loss] < trivial - _MARGIN * abs(trivial):
            return False
        if accuracy not in last or self._data.classes is None:
            return True
        # A model that is overconfident can have a high loss and still classify well.
        labels = self._data.encoded.y[rows]
        counts = np.bincount(labels[labels >= 0])
        chance = counts.max() / counts.sum()  # What the luckiest constant answer scores here.
        return bool(last[accuracy] <= chance + _MARGIN * (1 - chance))
