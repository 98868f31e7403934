"""Chooses, from the data, the arrays that a task trains on and is scored on."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, unknown_name
from federated_opt.data import nests
from federated_opt.data.examples import Encoded, FederatedData
from federated_opt.experiment import settings
from federated_opt.rounds.task import Rows
from federated_opt.tasks.data_shape import DataShape
from federated_opt.tasks.readout import CLASSES
from federated_opt.tasks.task_plan import TaskPlan

_TRUTH_VALUES = {"false": "0", "true": "1"}


def scoring_specs(shape: DataShape, plan: TaskPlan) -> Rows:
    """Returns the specs of `scoring_rows`."""
    return Rows(shape.x, shape.targets if plan.reads_targets else shape.y, shape.sample_weight)


def training_specs(shape: DataShape, plan: TaskPlan, chosen: settings.Model) -> Rows:
    """Returns the specs of `training_rows`, or refuses weights that do not suit the task."""
    specs, readout = scoring_specs(shape, plan), plan.readout
    if readout is not None:
        for weights in tf.nest.flatten(shape.sample_weight):
            given, wanted = (*weights.shape[1:], *[1] * len(readout.shape)), (*readout.shape, 1)
            if any(size not in (1, other) for size, other in zip(given, wanted, strict=False)):
                raise InputError(
                    "`sample_weight` needs a number for each example or for each position; it has "
                    f"shape {weights.shape[1:]} per example, and the labels have {readout.shape}."
                )
    if chosen.class_weight is None:
        return specs
    if readout is None or readout.kind != CLASSES:
        task = "regression" if shape.num_classes is None else "multi-label"
        raise InputError(
            "`model.class_weight` needs one class per label. "
            + (plan.unread_because or f"This task is {task}; use sample weights or `model.loss`.")
        )
    return specs._replace(sample_weight=tf.TensorSpec(shape.y.shape, tf.float32))


def scoring_rows(encoded: Encoded, plan: TaskPlan) -> Rows:
    """Returns every example as the loss takes it. As in Keras, class weights play no part here."""
    labels = encoded.y if plan.readout is None else plan.readout.own_labels(encoded.y)
    return Rows(encoded.x, encoded.targets if plan.reads_targets else labels, encoded.sample_weight)


def training_rows(data: FederatedData, plan: TaskPlan, class_weight: object) -> Rows:
    """Like `scoring_rows`, with the class weights among the sample weights."""
    encoded, classes = data.encoded, data.classes
    rows = scoring_rows(encoded, plan)
    if class_weight is None or classes is None:
        return rows
    if isinstance(class_weight, Mapping):
        by_class = _from_table(class_weight, classes)
    else:
        labels = encoded.y[data.client_rows]
        counts = np.bincount(labels[labels >= 0], minlength=len(classes))
        by_class = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
    weights = by_class.take(encoded.y, mode="wrap")  # Held-out rows may have further classes.
    for given in nests.arrays_in(encoded.sample_weight):
        weights = weights * given.reshape((*given.shape, *[1] * weights.ndim)[: weights.ndim])
    return rows._replace(sample_weight=weights.astype(np.float32))


def _from_table(table: Mapping[str, float], classes: Sequence[str]) -> np.ndarray:
    """A class that the table leaves out has the weight 1."""
    index = {name.casefold(): number for number, name in enumerate(classes)}
    by_class = np.ones(len(classes))
    for name, weight in table.items():
        folded = name.strip().casefold()
        folded = folded if folded in index else _TRUTH_VALUES.get(folded, folded).removesuffix(".0")
        if folded not in index:
            raise InputError(unknown_name("class in `model.class_weight`", name, classes))
        by_class[classes.index(name) if name in classes else index[folded]] = weight
    return by_class
