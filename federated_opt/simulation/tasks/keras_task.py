"""One Keras model as a round sees it: weights in, losses out, randomness from a seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.simulation.tasks.models import DataShape

_TINY = 1e-30  # Keeps the logarithm of a probability finite.


class KerasTask:
    """A model whose variables belong to one thread, or to one TFF computation.

    Attributes:
        trainable: The positions in `model.weights` that optimizers change.
        averaged: Those, and the positions of other floats, such as BatchNorm's statistics.
    """

    def __init__(self, model: Any, task: DataShape, probabilities: bool | None = None) -> None:
        """`probabilities` says whether the model ends in a softmax or sigmoid; `None` finds out."""
        if not isinstance(model, tf.keras.Model):
            raise InputError(
                f"The model function must return a Keras model, not {type(model).__name__}."
            )
        self.model, self.task = model, task
        outputs = self._trial_run()
        self.probabilities = (
            self._gives_probabilities(outputs) if probabilities is None else probabilities
        )
        self._variables = list(model.weights)
        learnable = {id(variable) for variable in model.trainable_weights}
        self.trainable = [i for i, v in enumerate(self._variables) if id(v) in learnable]
        self.averaged = [
            i for i, v in enumerate(self._variables) if tf.as_dtype(v.dtype).is_floating
        ]
        if not self.trainable:
            raise InputError("The model has no trainable weights.")
        self._random_states = _random_states(model)

    def read(self) -> tuple[tf.Tensor, ...]:
        """Returns the current weights, in the model's order."""
        return tuple(tf.convert_to_tensor(variable) for variable in self._variables)

    def load(self, weights: Sequence[tf.Tensor]) -> None:
        """Sets all weights."""
        for variable, weight in zip(self._variables, weights, strict=True):
            variable.assign(weight)

    def reseed(self, seed: tf.Tensor) -> None:
        """Makes every random layer a function of this int64 seed."""
        for index, state in enumerate(self._random_states):
            key = tf.stack([seed, tf.constant(index, tf.int64)])
            fresh = tf.random.stateless_uniform(state.shape, key, 0, 2**30, tf.int64)
            state.assign(tf.cast(fresh, state.dtype))

    def trainable_variables(self) -> tuple[Any, ...]:
        """Returns the variables at the positions `trainable`."""
        return tuple(self._variables[index] for index in self.trainable)

    def loss_and_gradients(
        self, x: tf.Tensor, y: tf.Tensor, count: tf.Tensor
    ) -> tuple[tf.Tensor, Any]:
        """Returns `count` times the mean loss of that many examples, and the mean's gradients.

        The loss includes the model's own regularization.
        """
        with tf.GradientTape() as tape:
            losses = self._losses(self._predict(x, training=True), y)
            penalties = [tf.cast(tf.reduce_sum(p), losses.dtype) for p in self.model.losses]
        terms = tf.reduce_sum(tf.cast(y >= 0, tf.int32)) if self.task.is_sequence else tf.size(y)
        share = tf.math.divide_no_nan(tf.ones((), losses.dtype), tf.cast(terms, losses.dtype))
        # Seeding the gradient with each term's share takes far fewer operations than a mean does.
        seeds = [tf.fill(tf.shape(y), share), *map(tf.ones_like, penalties)]
        gradients = tape.gradient([losses, *penalties], self.trainable_variables(), seeds)
        loss = sum(penalties, tf.reduce_sum(losses) * share)
        return tf.cast(loss, tf.float64) * tf.cast(count, tf.float64), gradients

    def evaluation_sums(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Returns the number of labels, their loss, and their hits or absolute errors."""
        outputs = self._predict(x, training=False)
        if self.task.is_regression:
            counted, scores = tf.ones_like(y), tf.abs(outputs - tf.cast(y, outputs.dtype))
        else:
            counted, scores = y >= 0, tf.equal(tf.argmax(outputs, -1, tf.int32), y)
        terms = counted, self._losses(outputs, y), scores
        return tf.stack([tf.reduce_sum(tf.cast(term, tf.float64)) for term in terms])

    def _call(self, x: tf.Tensor, training: bool) -> tf.Tensor:
        return self.model(tf.cast(x, tf.float32) if x.dtype == tf.uint8 else x, training=training)

    def _predict(self, x: tf.Tensor, training: bool) -> tf.Tensor:
        """Returns predictions for regression, and otherwise one logit per class."""
        outputs = self._call(x, training)
        if outputs.dtype != tf.float64:
            outputs = tf.cast(outputs, tf.float32)
        if outputs.shape.rank == 1:
            outputs = outputs[:, None]
        if self.task.is_regression:
            return outputs
        if outputs.shape[-1] == 1:
            outputs = tf.concat([1 - outputs if self.probabilities else 0 * outputs, outputs], -1)
        return tf.math.log(outputs + _TINY) if self.probabilities else outputs

    def _losses(self, outputs: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if self.task.is_regression:
            return tf.math.squared_difference(outputs, tf.cast(y, outputs.dtype))
        if not self.task.is_sequence:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(y, 0), outputs)
        return losses * tf.cast(y >= 0, losses.dtype)

    def _trial_run(self) -> tf.Tensor:
        """Builds the model on a made-up batch, and checks that its output suits the task."""
        task = self.task
        x = np.random.default_rng(0).random((3, *task.input_shape)).astype(task.input_dtype)
        try:
            outputs = self._call(tf.constant(x), training=False)
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"The model does not take inputs of shape {task.input_shape}: {reason}"
            ) from error
        if not tf.is_tensor(outputs):
            raise InputError("The model must have a single output.")
        *positions, width = outputs.shape[1:].as_list() or [1]
        fits = width == task.num_outputs
        if not task.is_regression:
            fits = width >= task.num_outputs or (width, task.num_outputs) == (1, 2)
        if not fits or len(positions) != task.is_sequence:
            raise InputError(
                f"The model's output has shape {outputs.shape[1:]} per example, and the data needs "
                f"{task.num_outputs} outputs per label. Change its last layer."
            )
        return outputs

    def _gives_probabilities(self, outputs: tf.Tensor) -> bool:
        if outputs.shape.rank == 1 or outputs.shape[-1] == 1:
            last = self.model
            while getattr(last, "layers", None):
                last = last.layers[-1]
            return getattr(last, "activation", None) is tf.keras.activations.sigmoid
        values = outputs.numpy().astype(np.float64)
        return bool((values >= 0).all() and np.allclose(values.sum(-1), 1, atol=1e-2))


def _random_states(model: Any) -> list[Any]:
    """Returns the variables from which the model's random layers draw."""
    if not hasattr(model, "submodules"):  # Keras 3 lists them among the variables.
        weights = {id(weight) for weight in model.weights}
        return [v for v in model.variables if id(v) not in weights and "seed_generator" in v.path]
    # Keras 2 draws from kernels whose state cannot be set. Its switch for using a generator does
    # nothing in the graphs that TFF builds, so each layer is handed one.
    states = []
    for layer in model.submodules:
        if (source := getattr(layer, "_random_generator", None)) is not None:
            states.append(tf.Variable(tf.zeros([3], tf.int64), trainable=False))
            generator = tf.random.Generator(state=states[-1], alg="philox")
            vars(source).update(_rng_type="stateful", _built=True, _generator=generator)
    return states
