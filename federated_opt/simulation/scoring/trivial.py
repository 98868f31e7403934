"""The trivial predictor: the training labels' mean, or the shares of their classes."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.tasks import keras_losses, output_scale, task_plan
from federated_opt.simulation.tasks.keras_task import KerasTask
from federated_opt.simulation.tasks.readout import VALUES

_SMALLEST = 1e-7  # Keeps the logit of a class that never occurs finite.


def constant_outputs(task: KerasTask, chosen: settings.Model, y: Nest) -> list[tf.Tensor] | None:
    """Returns what it gives in place of each output, unless the targets do not show that."""
    plan, constants = task.plan, []
    losses, targets = (
        task_plan.losses_by_output(task.call, chosen),
        task_plan.by_output(task.call, y),
    )
    for spec, scale, loss, target in zip(
        tf.nest.flatten(plan.outputs), plan.scales, losses, targets, strict=True
    ):
        shape = tuple(spec.shape[1:])
        if target is None:  # An output without a target plays no part in any figure.
            constant = np.zeros(shape) if loss is None and any(losses) else None
        else:
            constant = _constant(task, target, shape, scale, loss)
        if constant is None:
            return None
        constants.append(tf.cast(np.broadcast_to(constant, shape), spec.dtype))
    return constants


def _constant(
    task: KerasTask, target: np.ndarray, shape: tuple[int, ...], scale: str | None, loss: Any
) -> np.ndarray | None:
    readout = task.plan.readout
    are_classes = readout.kind != VALUES if readout else keras_losses.is_cross_entropy(loss)
    if math.prod(target.shape[1:]) == math.prod(shape):
        # A class of -1 is padding or, under a hinge loss, the first of two.
        values = np.maximum(target, 0) if are_classes else target
        is_known = target >= 0 if task.shape.has_padding else np.ones(target.shape, bool)
        mean = (values.sum(0, np.float64) / np.maximum(is_known.sum(0), 1)).reshape(shape)
        is_binary = readout.width == 1 if readout else "binary" in str(keras_losses.kind_of(loss))
    elif shape and target.size * shape[-1] == len(target) * math.prod(shape):
        classes = target[(target >= 0) & (target < shape[-1])].astype(int)
        mean = np.bincount(classes, minlength=shape[-1]) / max(len(classes), 1)
        are_classes, is_binary = True, False
    else:
        return None
    if not are_classes or scale != output_scale.LOGITS:
        return mean
    if keras_losses.is_for_values(loss) and not is_binary:
        return mean
    mean = np.clip(mean, _SMALLEST, 1 - _SMALLEST)
    return np.log(mean / (1 - mean) if is_binary else mean)
