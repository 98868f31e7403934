"""The trivial predictor: the training labels' mean, or the shares of their classes."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.tasks import keras_losses, task_plan
from federated_opt.tasks.keras_task import KerasTask
from federated_opt.tasks.readout import CLASSES, VALUES, Readout
from federated_opt.tasks.task_plan import TaskPlan

_SMALLEST = 1e-7  # Keeps the logit of a class that never occurs finite.


def from_labels(
    plan: TaskPlan, readout: Readout, y: np.ndarray, is_counted: np.ndarray
) -> list[tf.Tensor]:
    """Returns what it gives in place of an output whose meaning is known."""
    if readout.kind == CLASSES:
        shares = _shares(y[is_counted], readout.num_classes)
        constant = shares[1:] if readout.width == 1 else shares
    else:
        constant = _mean(y, is_counted)
    (spec,), (loss,) = tf.nest.flatten(plan.outputs), plan.losses
    # The squared error takes a column for each class as it is, logit or not.
    is_taken_raw = readout.width > 1 and keras_losses.is_for_values(loss)
    if readout.kind != VALUES and not readout.gives_probabilities and not is_taken_raw:
        constant = _as_logits(constant, is_binary=readout.width == 1)
    return [_as_output(constant, spec)]


def from_targets(task: KerasTask, y: Nest) -> list[tf.Tensor]:
    """Returns the same for outputs without a readout, or nothing if `y` does not fit them."""
    losses, targets, constants = task.plan.losses, task_plan.by_output(task.call, y), []
    for spec, loss, target in zip(tf.nest.flatten(task.plan.outputs), losses, targets, strict=True):
        # An output without a loss plays no part in any figure.
        is_unused = loss is None and any(losses)
        constant = np.zeros(1) if is_unused else _from_target(target, tuple(spec.shape[1:]), loss)
        if constant is None:
            return []
        constants.append(_as_output(constant, spec))
    return constants


def _from_target(target: Any, shape: tuple[int, ...], loss: Any) -> np.ndarray | None:
    if target is None:
        return None
    if target[0].size == math.prod(shape):
        rows = target.reshape(len(target), -1)
        constant = _mean(rows, np.isfinite(rows))
    elif keras_losses.is_sparse(loss) and target[0].size * shape[-1] == math.prod(shape):
        constant = _shares(target[(target >= 0) & (target < shape[-1])].astype(int), shape[-1])
    else:
        return None
    if keras_losses.is_cross_entropy(loss) and keras_losses.option(loss, "from_logits"):
        return _as_logits(constant, is_binary="binary" in str(keras_losses.kind_of(loss)))
    return constant


def _mean(values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    return values.sum(0, np.float64, where=is_counted) / np.maximum(is_counted.sum(0), 1)


def _shares(classes: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(classes, minlength=count) / max(len(classes), 1)


def _as_logits(shares: np.ndarray, is_binary: bool) -> np.ndarray:
    shares = np.clip(shares, _SMALLEST, 1 - _SMALLEST)
    return np.log(shares / (1 - shares) if is_binary else shares)


def _as_output(constant: np.ndarray, spec: tf.TensorSpec) -> tf.Tensor:
    shape = tuple(spec.shape[1:])
    is_whole = constant.size == math.prod(shape)
    whole = constant.reshape(shape) if is_whole else np.broadcast_to(constant, shape)
    return tf.cast(whole, spec.dtype)
