"""A Keras model as a task: weights in, losses out, randomness from a seed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core import structures
from federated_opt.core.errors import InputError, log
from federated_opt.core.round_part import Weights
from federated_opt.simulation.tasks.graphs import specs_of, trace
from federated_opt.simulation.tasks.models import DataShape
from federated_opt.simulation.tasks.task import Batch, BatchResult

_TINY = 1e-30  # Keeps the logarithm of a probability finite.
_UNSEEDED_OPERATIONS = {
    "RandomUniform",
    "RandomUniformInt",
    "RandomStandardNormal",
    "TruncatedNormal",
    "RandomShuffle",
}
_READING_OPERATIONS = {"ReadVariableOp", "ResourceGather"}


class ModelFacts(NamedTuple):
    """What is found out from a model's first copy, and holds for the others.

    Attributes:
        probabilities: Whether the model ends in a softmax or sigmoid.
        changed_by_training: The positions of the non-trainable weights that a pass changes.
    """

    probabilities: bool
    changed_by_training: tuple[int, ...]


class KerasTask:
    """A `Task` whose variables belong to one thread, or to one TFF computation."""

    def __init__(self, model: Any, shape: DataShape, facts: ModelFacts | None = None) -> None:
        if not isinstance(model, tf.keras.Model):
            raise InputError(
                f"The model function must return a Keras model, not {type(model).__name__}."
            )
        self.model, self.shape = model, shape
        outputs = self._trial_run()
        self._variables = list(model.weights)
        learnable = {id(variable) for variable in model.trainable_weights}
        self.trainable: Sequence[int] = [
            i for i, v in enumerate(self._variables) if id(v) in learnable
        ]
        if not self.trainable:
            raise InputError("The model has no trainable weights.")
        others = [i for i, v in enumerate(self._variables) if id(v) not in learnable]
        random_states = _random_states(model)
        self.facts = facts or ModelFacts(
            self._gives_probabilities(outputs), self._changed_by_training(others)
        )
        changed = self.facts.changed_by_training
        self.statistics: Sequence[int] = [
            i for i in changed if tf.as_dtype(self._variables[i].dtype).is_floating
        ]
        self._non_trainable = others
        self._trainable_variables = [self._variables[i] for i in self.trainable]
        self._buffer_variables = [*(self._variables[i] for i in changed), *random_states]
        self._random_states = random_states
        # Every loop and every extra evaluation shares one trace of the model.
        self._traced_pass = tf.function(self._training_pass, autograph=False)

    def read(self) -> tuple[tf.Tensor, ...]:
        """Returns the current weights, in the model's order."""
        return _read(self._variables)

    def load(self, all_weights: Sequence[tf.Tensor]) -> None:
        """Sets all weights."""
        _assign(self._variables, all_weights)

    def start(self, all_weights: Sequence[tf.Tensor], seed: tf.Tensor) -> None:
        for position in self._non_trainable:
            self._variables[position].assign(all_weights[position])
        for index, state in enumerate(self._random_states):
            key = tf.stack([seed, tf.constant(index, tf.int64)])
            fresh = tf.random.stateless_uniform(state.shape, key, 0, 2**30, tf.int64)
            state.assign(tf.cast(fresh, state.dtype))

    def hold(self, weights: Weights) -> None:
        _assign(self._trainable_variables, weights)

    def gradient(self, batch: Batch) -> BatchResult:
        buffers = _read(self._buffer_variables)
        loss_sum, gradient = self._traced_pass(batch)
        return BatchResult(loss_sum, gradient, _read(self._trainable_variables), buffers)

    def gradient_at(
        self, weights: Weights, buffers: tuple[tf.Tensor, ...], batch: Batch
    ) -> BatchResult:
        current = _read(self._buffer_variables)
        self.hold(weights)
        _assign(self._buffer_variables, buffers)
        result = self.gradient(batch)
        _assign(self._buffer_variables, current)
        return result

    def constrain(self, weights: Weights) -> Weights:
        return tuple(
            variable.constraint(weight) if variable.constraint else weight
            for variable, weight in zip(self._trainable_variables, weights, strict=True)
        )

    def trained(self) -> dict[int, tf.Tensor]:
        positions = (*self.trainable, *self.facts.changed_by_training)
        return {i: tf.convert_to_tensor(self._variables[i]) for i in positions}

    def _training_pass(self, batch: Batch) -> tuple[tf.Tensor, tuple[tf.Tensor | None, ...]]:
        loss, gradient = self._loss_and_gradient(batch.x, batch.y)
        _warn_of_unseeded_operations()
        specs = specs_of(self._trainable_variables)  # Keras 3 gives a variable's dtype as text.
        dense = structures.flatten_gradients(gradient, specs, specs)
        return tf.cast(loss, tf.float64) * tf.cast(batch.size, tf.float64), tuple(dense)

    def _loss_and_gradient(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """Returns the mean loss, with the model's own regularization, and its gradient."""
        with tf.GradientTape() as tape:
            losses = self._losses(self._predict(x, training=True), y)
            penalties = [tf.cast(tf.reduce_sum(p), losses.dtype) for p in self.model.losses]
        terms = tf.reduce_sum(tf.cast(y >= 0, tf.int32)) if self.shape.is_sequence else tf.size(y)
        share = tf.math.divide_no_nan(tf.ones((), losses.dtype), tf.cast(terms, losses.dtype))
        # Seeding the gradient with each term's share takes far fewer operations than a mean does.
        seeds = [tf.fill(tf.shape(y), share), *map(tf.ones_like, penalties)]
        gradients = tape.gradient([losses, *penalties], self._trainable_variables, seeds)
        return sum(penalties, tf.reduce_sum(losses) * share), gradients

    def evaluation_sums(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Returns the number of labels, their loss, and their hits or absolute errors."""
        outputs = self._predict(x, training=False)
        if self.shape.is_regression:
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
        if self.shape.is_regression:
            return outputs
        if outputs.shape[-1] == 1:
            outputs = tf.concat(
                [1 - outputs if self.facts.probabilities else 0 * outputs, outputs], -1
            )
        return tf.math.log(outputs + _TINY) if self.facts.probabilities else outputs

    def _losses(self, outputs: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if self.shape.is_regression:
            return tf.math.squared_difference(outputs, tf.cast(y, outputs.dtype))
        if not self.shape.is_sequence:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(y, 0), outputs)
        return losses * tf.cast(y >= 0, losses.dtype)

    def _trial_run(self) -> tf.Tensor:
        """Builds the model on a made-up batch, and checks that its output suits the task."""
        shape = self.shape
        x = np.random.default_rng(0).random((3, *shape.input_shape)).astype(shape.input_dtype)
        try:
            outputs = self._call(tf.constant(x), training=False)
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"The model does not take inputs of shape {shape.input_shape}: {reason}"
            ) from error
        if not tf.is_tensor(outputs):
            raise InputError("The model must have a single output.")
        *positions, width = outputs.shape[1:].as_list() or [1]
        fits = width == shape.num_outputs
        if not shape.is_regression:
            fits = width >= shape.num_outputs or (width, shape.num_outputs) == (1, 2)
        if not fits or len(positions) != shape.is_sequence:
            raise InputError(
                f"The model's output has shape {outputs.shape[1:]} per example, and the data needs "
                f"{shape.num_outputs} outputs per label. Change its last layer."
            )
        return outputs

    def _changed_by_training(self, positions: Sequence[int]) -> tuple[int, ...]:
        """Returns those of these weights that a traced training pass does more than read."""
        if not positions:
            return ()
        graph = trace(lambda x: self._call(x, training=True), self.shape.specs()[0]).graph
        changed = {
            id(handle)
            for handle, inside in graph.captures
            if any(operation.type not in _READING_OPERATIONS for operation in inside.consumers())
        }
        return tuple(i for i in positions if id(self._variables[i].handle) in changed)

    def _gives_probabilities(self, outputs: tf.Tensor) -> bool:
        if outputs.shape.rank == 1 or outputs.shape[-1] == 1:
            last = self.model
            while getattr(last, "layers", None):
                last = last.layers[-1]
            return getattr(last, "activation", None) is tf.keras.activations.sigmoid
        values = outputs.numpy().astype(np.float64)
        return bool((values >= 0).all() and np.allclose(values.sum(-1), 1, atol=1e-2))


def _read(variables: Sequence[Any]) -> tuple[tf.Tensor, ...]:
    return tuple(tf.convert_to_tensor(variable) for variable in variables)


def _assign(variables: Sequence[Any], values: Sequence[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _warn_of_unseeded_operations() -> None:
    operations = tf.compat.v1.get_default_graph().get_operations()
    if any(operation.type in _UNSEEDED_OPERATIONS for operation in operations):
        log.warning(
            "The model calls `tf.random` itself, so this run will not repeat exactly. Keras's "
            "random layers, such as Dropout, do."
        )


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
