"""The metrics that a model was compiled with: their names, their directions and their figures."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.experiment import metric_names
from federated_opt.tasks import keras_losses
from federated_opt.tasks.model_call import ModelCall

_COUNTS = ("true_positives", "false_positives", "false_negatives", "true_negatives")


class CompiledMetrics:
    """Keras numbers what has no name, so a second copy of a model reports `auc_1`, not `auc`.

    Attributes:
        names: The metrics without such numbers. An output that has no name is `output_N`.
        directions: For each name, whether a higher figure is better, if that is known.
    """

    def __init__(self, model: tf.keras.Model, logs: Mapping[str, Any]) -> None:
        """Takes what the model's `compute_metrics` returns."""
        self._names: dict[str, str] = {}
        for key in [key for key in logs if key != "loss"]:
            plain = name = _without_numbering(key, model)
            for number in range(1, len(logs)):
                name = f"{plain}_{number}" if name in self._names.values() else name
            self._names[key] = name
        self.names = list(self._names.values())
        self._objects = _by_key(model) if self.names else {}
        self.directions = {
            name: _direction(self._objects.get(key), model) for key, name in self._names.items()
        }

    def read(self, logs: Mapping[str, tf.Tensor], is_client: bool) -> dict[str, float]:
        """Returns the figures in the model's latest logs."""
        return {
            name: _figure(self._objects.get(key), np.asarray(logs[key]), is_client)
            for key, name in self._names.items()
        }


def output_names(call: ModelCall) -> list[str]:
    """Returns a name for each output that is the same in every copy of the model."""
    outputs = call.made_up_outputs
    count = len(tf.nest.flatten(outputs))
    names = (
        sorted(outputs) if isinstance(outputs, Mapping) else [*_steady_names(call.model).values()]
    )
    return names if len(names) == count else [f"output_{n}" for n in range(1, count + 1)]


def _steady_names(model: tf.keras.Model) -> dict[str, str]:
    unnamed = {layer.name for layer in model.layers if _has_default_name(layer)}
    numbered = enumerate(getattr(model, "output_names", None) or (), 1)
    return {name: f"output_{number}" if name in unnamed else name for number, name in numbered}


def _without_numbering(key: str, model: tf.keras.Model) -> str:
    for output, steady in _steady_names(model).items():
        key = re.sub(rf"^{re.escape(output)}(?=_\D)", steady, key)
    compiled = keras_losses.compiled_with(model)
    for metric in tf.nest.flatten([compiled.get("metrics"), compiled.get("weighted_metrics")]):
        # Keras turns a name such as "AUC" into an object of that class.
        title = metric if isinstance(metric, str) else type(metric).__name__
        letters = "_?".join(re.sub(r"[^a-z0-9]", "", title.lower()))
        key = re.sub(rf"(^|_)({letters})_\d+$", r"\1\2", key)
    return key


def _has_default_name(layer: tf.keras.layers.Layer) -> bool:
    stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    return stem == type(layer).__name__.lower() or stem.startswith("tf.")


def _by_key(model: tf.keras.Model) -> dict[str, Any]:
    """Returns a model's metric objects, by their keys in what `compute_metrics` returns."""
    found = {}
    # A model's own `compute_metrics` may never have built the compiled ones.
    for metric in (metric for metric in model.metrics if getattr(metric, "built", True)):
        if not isinstance(result := metric.result(), Mapping):
            found[metric.name] = metric
        elif len(result) == len(metric.metrics if hasattr(metric, "metrics") else ()):
            found.update(zip(result, metric.metrics, strict=True))  # Keras 3 bundles them.
    return found


def _direction(metric: Any, model: tf.keras.Model) -> bool | None:
    """Returns whether higher is better, by the class or the wrapped function, never the name."""
    losses = getattr(model, "_compile_loss", None) or model.compiled_loss
    if any(metric is of_an_output for of_an_output in getattr(losses, "metrics", ())):
        return False
    is_wrapper = type(metric) is tf.keras.metrics.MeanMetricWrapper
    source = metric._fn if is_wrapper else metric
    for part in (metric, source):
        if (stated := metric_names.stated_by(part)) is not None:
            return stated
    declared: Any = source if inspect.isfunction(source) else type(source)
    package, *modules = declared.__module__.split(".")
    if package != "keras":
        return None
    return False if "losses" in modules else metric_names.higher_is_better(declared.__name__)


def _figure(metric: Any, result: np.ndarray, is_client: bool) -> float:
    """Returns the mean over any classes, or NaN where Keras gives 0 for what is undefined.

    On a whole set, precision and F1 stay 0, so that predicting no positive cannot escape a ranking.
    """
    is_defined, kinds = _where_defined(metric), tf.keras.metrics
    if not is_client:
        stays = is_defined.any() or isinstance(metric, kinds.Precision | kinds.FBetaScore)
        return float(np.mean(result)) if stays else np.nan
    if is_defined.all() or not is_defined.any():
        return float(np.mean(result)) if is_defined.all() else np.nan
    if result.shape == is_defined.shape:
        return float(np.mean(result[is_defined]))
    if isinstance(metric, kinds.FBetaScore):
        return float(result / is_defined.mean() if metric.average == "macro" else result)
    # A label with one class adds 0 to a plain mean of areas under the ROC curve.
    is_plain = isinstance(metric, kinds.AUC) and metric.label_weights is None
    return float(result / is_defined.mean()) if is_plain and metric.curve.name == "ROC" else np.nan


def _where_defined(metric: Any) -> np.ndarray:
    """Reads the metric's state. The result may have an entry for each class, label or threshold."""
    kinds = tf.keras.metrics
    if isinstance(metric, kinds.Mean):
        return np.asarray(np.asarray(metric.count) > 0)
    if isinstance(metric, kinds.R2Score):
        count, total, squares = map(np.asarray, (metric.count, metric.sum, metric.squared_sum))
        return ~np.isclose(squares * count, total**2, rtol=1e-6, atol=0)
    hits, false_alarms, misses, rejections = (np.asarray(getattr(metric, n, 0)) for n in _COUNTS)
    if isinstance(metric, kinds.Recall):
        return np.asarray(hits + misses > 0)
    if isinstance(metric, kinds.Precision):
        return np.asarray(hits + false_alarms > 0)
    if isinstance(metric, kinds.FBetaScore):
        return np.asarray(hits + false_alarms + misses > 0)
    if isinstance(metric, kinds.AUC | kinds.PrecisionAtRecall.__base__):  # They need both classes.
        return np.asarray(((hits + misses > 0) & (false_alarms + rejections > 0))[0])
    return np.array(True)
