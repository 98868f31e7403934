"""Scores weights on held-out rows. It runs in this process, whatever the engine."""

import functools
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import log
from federated_opt.core.round_part import Nest
from federated_opt.simulation.data import limits, nests
from federated_opt.simulation.data.examples import NO_OWNER, FederatedData
from federated_opt.simulation.experiment import metric_names, settings
from federated_opt.simulation.scoring import trivial
from federated_opt.simulation.scoring.batch_scores import BatchScores, ScoringGraphs
from federated_opt.simulation.scoring.metrics import Predictions
from federated_opt.simulation.tasks import feeding, model_call
from federated_opt.simulation.tasks.readout import VALUES, Readout
from federated_opt.simulation.tasks.task import Inputs
from federated_opt.simulation.tasks.task_plan import LossSource

Figures = dict[str, float]
_BATCH_SIZE = 256
_MOST_ROWS_FOR_MASKS = 10_000


class Evaluator:
    """The figures of one model on one split of the data.

    Attributes:
        names: The names of the figures, with "loss" first.
        headline: The one to judge by: the first of `model.metrics`, else accuracy, RMSE or loss.
    """

    def __init__(
        self, graphs: ScoringGraphs, experiment: settings.Experiment, data: FederatedData, x: Nest
    ) -> None:
        """Takes the inputs as tensors in `x`."""
        self._graphs, self._chosen, self._data = graphs, experiment.model, data
        self._task = task = graphs.tasks.first
        self._inputs = Inputs.of(feeding.scoring_rows(data.encoded, task.plan), x)
        self._units = tf.constant([data.encoded.target_mean, data.encoded.target_scale], tf.float32)
        self._batch_size = _BATCH_SIZE
        if not graphs.are_rows_independent:
            # A loss may depend on the batch, so a client that trains in one is scored in one.
            largest = min(experiment.client.batch_size, int(np.diff(data.offsets).max()))
            self._batch_size = max(_BATCH_SIZE, largest)
        metrics = graphs.metrics
        self.names = list(dict.fromkeys(["loss", *metrics.names, *task.compiled_metrics.names]))
        self.headline = [*metrics.asked, metric_names.headline([], self.names)][0]
        classes, needs_positives = (
            data.classes or [],
            {*metrics.asked} & {*metric_names.OF_POSITIVES},
        )
        if needs_positives and len(classes) == 2 and classes != ["0", "1"]:
            log.warning("The positive class is %r, the last of the two.", classes[-1])
        if metrics.needs_probabilities and task.plan.readout is not None:
            labels = max(map(len, data.held_out.values()), default=0) * data.encoded.y[0].size
            size = 8 * labels * task.plan.readout.num_classes
            limits.check_bytes("The probabilities for `model.metrics`", size)

    def evaluate(self, weights: Sequence[tf.Tensor], rows: np.ndarray) -> Figures:
        """Returns the figures of these weights on these rows."""
        self._load(weights)
        return self._figures(rows, *self._scores(self._graphs.lanes, rows))

    def by_client(self, weights: Sequence[tf.Tensor]) -> list[dict[str, Any]]:
        """Returns the rows of `clients.csv`."""
        owned = self._data.held_out_by_client("test")
        owned.pop(NO_OWNER, None)
        self._load(weights)
        figures = dict(zip(owned, self._of_groups(list(owned.values())), strict=True))
        sizes = np.diff(self._data.offsets).tolist()
        return [
            {
                "client": name,
                "train_examples": sizes[client] if client < len(sizes) else 0,
                "test_examples": len(owned.get(client, ())),
                **prefixed("test", figures.get(client, dict.fromkeys(self.names, math.nan))),
            }
            for client, name in enumerate(self._data.client_names)
        ]

    @functools.cached_property
    def baseline(self) -> Figures:
        """The trivial predictor's figures on each held-out set."""
        data, task = self._data, self._task
        rows = data.to_evaluate(data.client_rows)
        if not data.held_out or not len(rows):
            return {}
        constants = self._trivial_outputs(rows)
        result: Figures = {}
        for name, rows in data.held_out.items() if constants else ():
            figures = self._figures(
                rows, *self._scores([self._graphs.with_constants], rows, constants)
            )
            if task.plan.source is LossSource.MODEL:
                del figures["loss"]  # It may read the model itself, and not only its outputs.
            result.update(prefixed(name, figures))
        return result

    def _load(self, weights: Sequence[tf.Tensor]) -> None:
        for task in self._graphs.tasks.all[: len(self._graphs.lanes)]:
            task.load(weights)

    def _of_groups(self, groups: Sequence[np.ndarray]) -> list[Figures]:
        lanes = self._graphs.lanes
        if not groups or not self._graphs.are_rows_independent:
            return [self._figures(rows, *self._scores(lanes, rows)) for rows in groups]
        scores, _ = self._scores(lanes, np.concatenate(groups))
        ends = np.cumsum([len(rows) for rows in groups]).tolist()
        return [
            self._figures(rows, BatchScores(*(part[end - len(rows) : end] for part in scores)), {})
            for rows, end in zip(groups, ends, strict=True)
        ]

    def _scores(
        self, lanes: Sequence[Callable[..., Any]], rows: np.ndarray, constants: Any = ()
    ) -> tuple[BatchScores, Figures]:
        """Shares the batches among the threads, and returns the compiled metrics too."""
        batches = np.split(rows, range(self._batch_size, len(rows), self._batch_size))
        lanes, compiled = lanes[: len(batches)], self._task.compiled_metrics
        results: list[Any] = [None] * len(batches)

        def run_lane(lane: int) -> None:
            for index in range(lane, len(batches), len(lanes)):
                results[index] = lanes[lane](
                    self._inputs.tensors, batches[index], self._units, constants
                )

        if compiled.names:
            self._task.model.reset_metrics()
        with model_call.failing_on_data():
            self._graphs.tasks.run([functools.partial(run_lane, n) for n in range(len(lanes))])
        by_batch = [scores for scores, _ in results]
        joined = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *by_batch)
        return joined, compiled.read(results[-1][1])

    def _figures(self, rows: np.ndarray, scores: BatchScores, compiled: Figures) -> Figures:
        metrics = self._graphs.metrics
        with np.errstate(all="ignore"):
            loss = float(scores.loss_sums.sum() / (scores.loss_counts.sum() or 1))
            own = metrics.of(self._predictions(rows, scores)) if metrics.names else {}
        # Where names meet, what the experiment asks for comes first, and then what was compiled.
        figures = {"loss": loss, **own, **compiled, **{name: own[name] for name in metrics.asked}}
        return {name: figures[name] for name in self.names}

    def _predictions(self, rows: np.ndarray, scores: BatchScores) -> Predictions:
        encoded, predicted = self._data.encoded, scores.predicted
        labels, is_counted = self._labels(rows, scores.mask)
        if self._data.classes is None:
            labels, predicted = (encoded.in_own_units(values) for values in (labels, predicted))
        probabilities = scores.probabilities if len(scores.probabilities) else None
        return Predictions(labels, predicted, is_counted, probabilities)

    def _labels(self, rows: np.ndarray, mask: Nest) -> tuple[np.ndarray, np.ndarray]:
        """Returns labels as the outputs number them, and which are neither padding nor masked."""
        encoded, readout = self._data.encoded, typing.cast(Readout, self._task.plan.readout)
        labels = readout.own_labels(encoded.y[rows])
        if readout.takes_numbers_as_given:
            labels = encoded.targets[rows].reshape(labels.shape).astype(np.int32)
        is_counted = np.isfinite(labels) if readout.kind == VALUES else labels >= 0
        if (ignored := self._task.objective.ignored_class) is not None:
            is_counted &= labels != ignored
        if len(mask):
            is_counted &= mask.reshape(labels.shape)
        weights = encoded.sample_weight
        if isinstance(weights, np.ndarray) and weights[0].size > 1:  # Zeros mark padding then.
            is_counted &= readout.per_label(weights[rows] > 0).numpy().reshape(labels.shape)
        return labels, is_counted

    def _trivial_outputs(self, train_rows: np.ndarray) -> list[tf.Tensor]:
        task, mask = self._task, ()
        if task.plan.readout is None:
            y = nests.take(self._inputs.arrays.y, train_rows)
            return trivial.from_targets(task, self._chosen, y)
        if task.plan.has_mask:  # Only the model can say where, so a sample has to do.
            train_rows = train_rows[:: 1 + len(train_rows) // _MOST_ROWS_FOR_MASKS]
            mask = self._scores(self._graphs.lanes, train_rows)[0].mask
        labels, is_counted = self._labels(train_rows, mask)
        return trivial.from_labels(task, self._chosen, task.plan.readout, labels, is_counted)


def prefixed(name: str, figures: Mapping[str, float]) -> Figures:
    """Returns figures under the names of their columns, such as `test_loss`."""
    return {f"{name}_{metric}": value for metric, value in figures.items()}
