"""What Keras's metric objects tell: which way is better, and whether their figure is defined."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.experiment import metric_names

_COUNTS = ("true_positives", "false_positives", "false_negatives", "true_negatives")


def by_key(model: Any) -> dict[str, Any]:
    """Returns a model's metric objects, by their keys in what `compute_metrics` returns."""
    found = {}
    # A model's own `compute_metrics` may never have built the compiled ones.
    for metric in (metric for metric in model.metrics if getattr(metric, "built", True)):
        if not isinstance(result := metric.result(), Mapping):
            found[metric.name] = metric
        elif len(result) == len(metric.metrics if hasattr(metric, "metrics") else ()):
            found.update(zip(result, metric.metrics, strict=True))  # Keras 3 bundles them.
    return found


def direction(metric: Any, model: Any) -> bool | None:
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


def figure(metric: Any, result: np.ndarray, is_of_a_client: bool) -> float:
    """Returns the mean over any classes, or NaN where Keras gives 0 for what is undefined.

    On a whole set, precision and F1 stay 0, so that predicting no positive cannot escape a ranking.
    """
    is_defined, kinds = _where_defined(metric), tf.keras.metrics
    if not is_of_a_client:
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
