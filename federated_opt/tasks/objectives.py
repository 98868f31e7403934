"""The loss of a batch. Keras computes it, except in the plainest case."""

import abc
import inspect
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from federated_opt.data import nests
from federated_opt.data.nests import Nest
from federated_opt.rounds.task import Batch
from federated_opt.tasks import keras_losses
from federated_opt.tasks.model_call import ModelCall, mask_of
from federated_opt.tasks.readout import VALUES, Readout
from federated_opt.tasks.task_plan import TaskPlan


class Objective(abc.ABC):
    """A model's loss, with its regularizers and its `add_loss` terms.

    Attributes:
        ignored_class: A label that the loss passes over.
        keras_loss: The first output's loss, if it was named or compiled.
    """

    ignored_class: int | None = None
    keras_loss: Any = None

    def __init__(self, call: ModelCall) -> None:
        self._call = call

    @abc.abstractmethod
    def loss(self, batch: Batch, outputs: Nest, training: bool) -> tf.Tensor:
        """Returns the loss of the outputs that the model has just given."""

    def for_keras(self, batch: Batch, outputs: Nest) -> tuple[Nest, Nest]:
        """Returns the targets and the weights as the model's compiled parts take them."""
        return batch.y, batch.sample_weight if nests.is_present(batch.sample_weight) else None

    def gradient(
        self, batch: Batch, variables: Sequence[Any], scale: tf.Tensor | None
    ) -> tuple[tf.Tensor, Any]:
        """Returns the loss of a training pass, and its gradient times `scale`."""
        with tf.GradientTape() as tape:
            loss = self.loss(batch, self._call(batch.x, training=True), training=True)
        seed = None if scale is None else tf.cast(scale, loss.dtype) * tf.ones_like(loss)
        return tf.reduce_mean(loss), tape.gradient(loss, variables, seed)

    def losses_by_row(
        self, batch: Batch, outputs: Nest, with_penalty: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns two float64 numbers per row, whose sums over any batches divide to the loss."""
        counts = tf.ones([batch.size], tf.float64)
        if (is_counted := self._is_counted(batch, outputs)) is not None:
            counts = _sum_by_row(is_counted)
        loss = tf.reduce_mean(self.loss(batch, outputs, training=False))
        loss = loss if with_penalty else loss - self._penalty(loss.dtype)
        return tf.math.multiply_no_nan(tf.cast(loss, tf.float64), counts), counts

    def _penalty(self, dtype: tf.DType) -> tf.Tensor:
        return sum(self._penalties(dtype), tf.zeros((), dtype))

    def _penalties(self, dtype: tf.DType) -> list[tf.Tensor]:
        """Returns the regularizers and `add_loss` terms of the model's last call."""
        return [tf.cast(tf.reduce_sum(term), dtype) for term in self._call.model.losses]

    @abc.abstractmethod
    def _is_counted(self, batch: Batch, outputs: Nest) -> tf.Tensor | None:
        """Returns the positions that the loss is the mean over, unless that is all of them."""


class DefaultLoss(Objective):
    """Cross-entropy or the mean squared error, for a model that was given no loss."""

    def __init__(self, call: ModelCall, readout: Readout) -> None:
        super().__init__(call)
        self._readout = readout

    def loss(self, batch: Batch, outputs: Nest, training: bool) -> tf.Tensor:
        readout, (output,) = self._readout, tf.nest.flatten(outputs)
        if readout.kind == VALUES:
            predicted = readout.arranged(output)[..., None]
            y = tf.reshape(tf.cast(batch.y, predicted.dtype), tf.shape(predicted))
            keras_loss = tf.keras.losses.MeanSquaredError()
        else:
            predicted, y = readout.logits(output), tf.maximum(batch.y, 0)
            keras_loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        predicted = tf.identity(predicted)  # This sheds Keras's mask, which the weights now hold.
        weights = _mean_weights(self._is_counted(batch, outputs), predicted.dtype)
        for given in tf.nest.flatten(batch.sample_weight):
            weights *= readout.per_label(tf.cast(given, weights.dtype))
        loss = keras_loss(y, predicted, weights)
        return loss + self._penalty(loss.dtype)

    def _is_counted(self, batch: Batch, outputs: Nest) -> tf.Tensor:
        readout, mask = self._readout, mask_of(tf.nest.flatten(outputs)[0])
        is_counted = readout.per_label(tf.ones([batch.size], tf.bool) if mask is None else mask)
        is_counted = tf.cast(is_counted, tf.bool)
        return is_counted if readout.kind == VALUES else is_counted & (batch.y >= 0)


class PlainLoss(DefaultLoss):
    """The default loss without masks, sample weights or loss scaling, in far fewer operations."""

    def gradient(
        self, batch: Batch, variables: Sequence[Any], scale: tf.Tensor | None
    ) -> tuple[tf.Tensor, Any]:
        with tf.GradientTape() as tape:
            losses = self._by_label(batch.y, self._call(batch.x, training=True))
            penalties = self._penalties(losses.dtype)
            for weights in tf.nest.flatten(batch.sample_weight):  # Only padded batches have any.
                weights = tf.reshape(weights, [-1, *[1] * (losses.shape.rank - 1)])
                losses *= tf.cast(weights, losses.dtype)
        y = batch.y
        terms = tf.reduce_sum(tf.cast(y >= 0, tf.int32)) if self._may_be_padded else tf.size(y)
        share = tf.math.divide_no_nan(tf.ones((), losses.dtype), tf.cast(terms, losses.dtype))
        # Seeding the gradient with each term's share takes far fewer operations than a mean does.
        seeds = [tf.fill(tf.shape(y), share), *map(tf.ones_like, penalties)]
        gradients = tape.gradient([losses, *penalties], variables, seeds)
        return sum(penalties, tf.reduce_sum(losses) * share), gradients

    def losses_by_row(
        self, batch: Batch, outputs: Nest, with_penalty: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Here each row's numbers are its own, so a batch may hold the rows of many clients."""
        counts = _sum_by_row(batch.y >= 0 if self._may_be_padded else tf.ones_like(batch.y))
        sums = _sum_by_row(self._by_label(batch.y, outputs))
        return sums + counts * self._penalty(tf.float64) if with_penalty else sums, counts

    @property
    def _may_be_padded(self) -> bool:
        return self._readout.kind != VALUES and bool(self._readout.shape)

    def _by_label(self, y: tf.Tensor, outputs: Nest) -> tf.Tensor:
        readout, (output,) = self._readout, tf.nest.flatten(outputs)
        if readout.kind == VALUES:
            values = readout.predictions(output)
            return tf.math.squared_difference(values, tf.cast(y, values.dtype))
        logits = readout.logits(output)
        if not self._may_be_padded:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(y, 0), logits)
        return losses * tf.cast(y >= 0, losses.dtype)


class OwnLoss(Objective):
    """Whatever the model's `compute_loss` returns, which by default is its compiled loss."""

    def __init__(self, call: ModelCall, plan: TaskPlan, loss: Any, has_padding: bool) -> None:
        super().__init__(call)
        self.keras_loss, self._plan = loss, plan
        readout = plan.readout
        gets_classes = readout is not None and readout.kind != VALUES and not plan.reads_targets
        self._adapts_classes = gets_classes and bool(keras_losses.kind_of(loss))
        self.ignored_class = keras_losses.option(loss, "ignore_class")
        self._has_padding = self._adapts_classes and has_padding

    def loss(self, batch: Batch, outputs: Nest, training: bool) -> tf.Tensor:
        compute_loss = self._call.model.compute_loss
        y, weights = self.for_keras(batch, outputs)
        takes_training = "training" in inspect.signature(compute_loss).parameters
        options = {"training": training} if takes_training else {}
        return tf.convert_to_tensor(compute_loss(batch.x, y, outputs, weights, **options))

    def for_keras(self, batch: Batch, outputs: Nest) -> tuple[Nest, Nest]:
        y, weights = super().for_keras(batch, outputs)
        readout = self._plan.readout
        if readout is None or self._plan.reads_targets:
            return y, weights
        if self._has_padding:
            # Where there is a mask, Keras divides by its count already.
            is_label = tf.cast(y >= 0, tf.float32)
            is_label = is_label if self._plan.has_mask else _mean_weights(is_label, tf.float32)
            weights = is_label * (1.0 if weights is None else readout.per_label(weights))
            y = tf.maximum(y, 0)
        if self._adapts_classes and not keras_losses.is_sparse(self.keras_loss):
            y = tf.one_hot(y, readout.width) if readout.width > 1 else tf.cast(y, tf.float32)
        if y.dtype.is_floating:
            y = tf.reshape(y, [-1, *self._first_output_shape])
        return tf.nest.pack_sequence_as(outputs, [y]), weights

    @property
    def _first_output_shape(self) -> tf.TensorShape:
        return tf.nest.flatten(self._plan.outputs)[0].shape[1:]

    def _is_counted(self, batch: Batch, outputs: Nest) -> tf.Tensor | None:
        if self._plan.has_mask:
            return mask_of(tf.nest.flatten(outputs)[0])
        if self.ignored_class is not None and not tf.nest.is_nested(batch.y):
            return tf.not_equal(tf.cast(batch.y, tf.int64), self.ignored_class)
        return batch.y >= 0 if self._has_padding else None


def _mean_weights(is_counted: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns the weights that turn a mean over all positions into one over those counted."""
    weights = tf.cast(is_counted, dtype)
    return tf.math.divide_no_nan(weights, tf.reduce_mean(weights))


def _sum_by_row(terms: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(terms, tf.float64), list(range(1, terms.shape.rank)))
