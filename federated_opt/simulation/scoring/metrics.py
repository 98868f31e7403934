"""Metrics over all of a set's predictions. Those that are not a plain mean are scikit-learn's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from federated_opt.core.errors import InputError
from federated_opt.simulation.experiment import metric_names, settings, user_code
from federated_opt.simulation.tasks import model_call
from federated_opt.simulation.tasks.data_shape import DataShape
from federated_opt.simulation.tasks.readout import MULTILABEL, VALUES
from federated_opt.simulation.tasks.task_plan import TaskPlan

_RANKING = ("auc", "pr_auc")


class Predictions(NamedTuple):
    """A row per example. Values are in the label's own units.

    Attributes:
        is_counted: Which labels are neither padding nor masked.
        probabilities: With a last axis for the classes, if a metric needs them.
    """

    labels: np.ndarray
    predicted: np.ndarray
    is_counted: np.ndarray
    probabilities: np.ndarray | None

    def take(self, index: Any) -> "Predictions":
        """Returns some of the rows or labels."""
        return Predictions(*(None if array is None else array[index] for array in self))  # type: ignore[arg-type]


class Metrics:
    """The default metrics of a task, and those of `model.metrics`.

    Attributes:
        names: Their names.
        asked: The names of those in `model.metrics`.
        needs_probabilities: Whether predicted classes are not enough for them.
    """

    def __init__(self, chosen: settings.Model, plan: TaskPlan, shape: DataShape) -> None:
        entries, readout = chosen.metrics or [], plan.readout
        if entries and readout is None:
            raise InputError(f"`model.metrics` cannot be computed. {plan.unread_because}")
        self._kind = readout and readout.kind
        self._own = {
            metric_names.column_of(entry): user_code.load(entry)
            for entry in entries
            if user_code.is_reference(entry)
        }
        self.asked = [metric_names.column_of(entry) for entry in entries]
        is_regression = self._kind == VALUES
        valid = metric_names.FOR_VALUES if is_regression else metric_names.FOR_CLASSES
        for name in self.asked:
            if name not in (*valid, *self._own):
                task = "regression" if is_regression else "classification"
                raise InputError(
                    f"The metric {name} does not suit {task}; choose from {', '.join(valid)}, or "
                    "set `data.task`."
                )
        defaults = [name for name in metric_names.ALWAYS_COMPUTED if readout and name in valid]
        self.names = list(dict.fromkeys([*defaults, *self.asked]))
        self.needs_probabilities = not is_regression and bool(
            {*self.asked} & {*_RANKING, *self._own}
        )
        self._positive = None
        if readout and readout.takes_numbers_as_given:
            self._positive = 1 if readout.width == 2 else None
        elif readout and shape.pair:
            self._positive = int(readout.own_labels(np.array(shape.pair))[1])

    def of(self, found: Predictions) -> dict[str, float]:
        """Returns every metric. One that these rows leave undefined is NaN."""
        floats = [array for array in (found.predicted, found.probabilities) if array is not None]
        if not found.is_counted.any() or not all(np.isfinite(array).all() for array in floats):
            return dict.fromkeys(self.names, math.nan)
        return {name: float(self._compute(name, found)) for name in self.names}

    def _compute(self, name: str, found: Predictions) -> Any:
        if name in self._own:
            with model_call.explained(f"The metric {name} fails on `(y_true, y_pred)`"):
                return float(np.mean(self._own[name](*self._arguments(found))))
        if self._kind == VALUES:
            return _for_values(name, *self._arguments(found))
        if self._kind == MULTILABEL and name != "accuracy":
            columns = (found.take(np.s_[:, i]) for i in range(found.labels.shape[1]))
            return _mean([_for_classes(name, c.take(c.is_counted), positive=1) for c in columns])
        return _for_classes(name, found.take(found.is_counted), self._positive)

    def _arguments(self, found: Predictions) -> tuple[np.ndarray, Any]:
        if self._kind == MULTILABEL:
            return found.labels, np.asarray(found.probabilities)[..., 1]
        if self._kind == VALUES and found.is_counted.all():
            return found.labels, found.predicted
        counted = found.take(found.is_counted)
        return counted.labels, counted.predicted if self._kind == VALUES else counted.probabilities


def _for_values(name: str, labels: np.ndarray, predicted: np.ndarray) -> Any:
    if name == "r2":
        return _scikit_learn("r2_score")(labels, predicted) if len(labels) > 1 else math.nan
    errors = np.abs(predicted - labels)
    return errors.mean() if name == "mae" else math.sqrt(np.square(errors).mean())


def _for_classes(name: str, found: Predictions, positive: int | None) -> Any:
    """With two classes, scores the positive one; with more, the mean over the classes."""
    labels, predicted = found.labels, found.predicted
    if not len(labels):
        return math.nan
    if name == "accuracy":
        return np.mean(labels == predicted)
    occurring = np.unique(labels)
    if name == "balanced_accuracy":
        return _scikit_learn("recall_score")(labels, predicted, labels=occurring, average="macro")
    scored = None if positive is None else [positive]
    if name not in _RANKING:
        score = _scikit_learn(f"{name}_score")
        return score(labels, predicted, labels=scored, average="macro", zero_division=0)
    if len(occurring) < 2:
        return math.nan
    score = _scikit_learn("roc_auc_score" if name == "auc" else "average_precision_score")
    probabilities = np.asarray(found.probabilities)
    return _mean([score(labels == c, probabilities[:, c]) for c in scored or occurring])


def _mean(scores: list[float]) -> float:
    defined = [score for score in scores if not math.isnan(score)]
    return sum(defined) / len(defined) if defined else math.nan


def _scikit_learn(name: str) -> Callable[..., float]:
    from sklearn import metrics  # Slow to import, and the default metrics do without it.

    return getattr(metrics, name)
