"""Decides when a run has blown up, so that it never passes for one that is merely flat."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from federated_opt.simulation.data.examples import FederatedData
from federated_opt.simulation.experiment import settings

_LOST_ROUNDS = 3  # In a row with every client dropped. One unlucky cohort is no divergence.
_SAMPLE = 512  # Examples on which the untrained loss is measured.
# A collapse: a spike to this many times the untrained loss, and no recovery in a run this long.
_SPIKE, _ROUNDS_TO_RECOVER, _CHANCE_MARGIN = 2, 10, 0.02

Row = Mapping[str, Any]
Rows = Sequence[Row]


class Watch:
    """Judges a run by its metrics, against those of the untrained model."""

    def __init__(
        self,
        experiment: settings.Experiment,
        data: FederatedData,
        untrained_loss: Callable[[np.ndarray], float],
    ) -> None:
        self._experiment, self._data = experiment, data
        self._baselines = {}
        for name, rows in {"train": data.client_rows, **data.held_out}.items():
            sample = rows[:: max(1, len(rows) // _SAMPLE)]
            sample = data.to_evaluate(sample)
            self._baselines[f"{name}_loss"] = max(1.0, untrained_loss(sample) if len(sample) else 0)

    def in_training(self, earlier: Rows, row: Row, weights_are_finite: bool) -> str | None:
        """Returns why the training in the round of `row` counts as diverged, if it does."""
        if not weights_are_finite:
            return "the weights are not finite"
        if row["dropped_clients"] < self._chosen(row):
            return self.over_limit("train_loss", row)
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
            if f"{name}_loss" in row and (reason := self.over_limit(f"{name}_loss", row)):
                return reason
        experiment = self._experiment
        is_due = row["round"] == experiment.rounds >= _ROUNDS_TO_RECOVER
        is_watched = math.isfinite(experiment.divergence_factor)
        return self._collapse(earlier, row) if is_due and is_watched else None

    def _chosen(self, row: Row) -> int:
        return row.get("clients", self._experiment.clients_per_round)

    def _trained(self, row: Row) -> int:
        return self._chosen(row) - row.get("absent_clients", 0)

    def over_limit(self, name: str, row: Row) -> str | None:
        """Returns a reason if this loss is not finite, or far above the untrained model's."""
        limit = self._experiment.divergence_factor * self._baselines[name]
        if math.isfinite(row[name]) and row[name] <= limit:
            return None
        return f"{name} is {row[name]:.3g}, over {limit:.3g} (see `divergence_factor`)"

    def _collapse(self, earlier: Rows, row: Row) -> str | None:
        """A step that kills a network's units leaves a finite loss, and accuracy at chance."""
        name = next(iter(self._data.held_out), None)  # Validation data where there is any.
        peak = np.nanmax([0, *(r["train_loss"] for r in earlier)])
        if f"{name}_accuracy" not in row or peak < _SPIKE * self._baselines["train_loss"]:
            return None
        if self._data.classes is None:  # The accuracy is a compiled one, of unknown labels.
            return None
        labels = self._data.encoded.y[self._data.held_out[str(name)]]
        counts = np.bincount(labels[labels >= 0])
        if (
            row[f"{name}_accuracy"]
            > counts.max() / counts.sum() * (1 - _CHANCE_MARGIN) + _CHANCE_MARGIN
        ):
            return None
        return f"train_loss rose to {peak:.3g}, and accuracy has ended at chance level"
