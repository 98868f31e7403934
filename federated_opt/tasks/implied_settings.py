"""What a model and its loss show about labels that the data alone leaves open."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, log
from federated_opt.data import labels
from federated_opt.data.sources.store import DataStore
from federated_opt.experiment import settings
from federated_opt.tasks import keras_losses, models, task_plan
from federated_opt.tasks.data_shape import DataShape
from federated_opt.tasks.model_call import ModelCall


def find(
    store: DataStore, experiment: settings.Experiment, given_model: Callable[..., Any] | None
) -> dict[str, Any]:
    """Returns the keys of `[data]` that the model implies, or asks what nothing shows."""
    source, chosen = store.examples(experiment.data), experiment.model
    is_a_table = source.table_rows is not None
    may_be_standardized = is_a_table and experiment.data.standardize_label is None
    if not source.are_whole_numbers and not (may_be_standardized and source.classes is None):
        return {}
    loss, task = chosen.loss, _task_for(chosen.loss)
    if not models.is_built_in(chosen):
        model, data = given_model or chosen, store.split(experiment.data, experiment.seed, chosen)
        shape = DataShape.of(data.encoded, data.classes, data.train_size)
        make_model = models.factory(model, models.shape_for(chosen, shape))
        call = ModelCall(make_model(), shape.x, shape.is_feature_table)
        loss = task_plan.losses_by_output(call, chosen)[0]
        task = _task_for(loss)
        if not models.takes_num_outputs(model):
            task = task_of(call, chosen, source.labels[: source.train_size])

    implied: dict[str, Any] = {}
    if source.are_whole_numbers:
        if task is None and source.question:
            raise InputError(source.question)
        if task is None and len(source.classes or ()) > labels.FEW and source.labels.ndim == 1:
            log.warning(
                'Read `y` as %d classes. If it is a quantity, set data.task = "regression".',
                len(source.classes or ()),
            )
        if task == "regression" or source.question:
            implied["task"] = task
    is_regression = task == "regression" or not source.are_whole_numbers
    if may_be_standardized and is_regression and keras_losses.needs_unscaled_targets(loss):
        implied["standardize_label"] = False
    return implied


def task_of(call: ModelCall, chosen: settings.Model, y: np.ndarray) -> str | None:
    """Returns whether a model with a fixed last layer takes whole numbers as classes or values."""
    loss = task_plan.losses_by_output(call, chosen)[0]
    outputs = math.prod(tf.nest.flatten(call.made_up_outputs)[0].shape[1:])
    has_one_for_each = outputs // y[0].size > max(1, y.max())
    if keras_losses.is_cross_entropy(loss) or has_one_for_each:
        return "classification"
    return "regression" if loss or keras_losses.overrides(call.model, "compute_loss") else None


def _task_for(loss: Any) -> str | None:
    if keras_losses.is_cross_entropy(loss):
        return "classification"
    return "regression" if keras_losses.is_for_values(loss) else None
