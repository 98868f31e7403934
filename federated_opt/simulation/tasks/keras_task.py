"""A Keras model as a task: weights in, losses out, randomness from a seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core import structures
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Weights
from federated_opt.learning.round.graphs import specs_of
from federated_opt.learning.round.task import Batch, BatchResult, Gradient, Rows
from federated_opt.simulation.data import nests
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.tasks import (
    compiled_metrics,
    feeding,
    keras_losses,
    model_call,
    model_state,
    models,
    objectives,
    task_plan,
)
from federated_opt.simulation.tasks.data_shape import DataShape
from federated_opt.simulation.tasks.loss_scaling import LossScale
from federated_opt.simulation.tasks.task_plan import LossSource


class KerasTask:
    """A `Task` whose variables belong to one thread.

    Attributes:
        call: Calls the model.
        plan: How the model is trained and read.
        objective: Its loss.
        specs: The specs of the examples that it trains on.
        compiled_metrics: The metrics that it was compiled with.
    """

    def __init__(
        self, model: Any, shape: DataShape, chosen: settings.Model, first: "KerasTask | None" = None
    ) -> None:
        """Takes over from `first`, an earlier copy of the model, what was found out about that."""
        self.model, self.shape = model, shape
        self.call = model_call.ModelCall(model, shape.x, models.may_join_inputs(chosen, shape))
        self.plan: task_plan.TaskPlan = (
            first.plan if first else task_plan.make(self.call, shape, chosen)
        )
        self.specs = feeding.training_specs(shape, self.plan, chosen)
        self._loss_scale = LossScale() if LossScale.is_needed(model) else None
        self.objective = self._make_objective(chosen)
        self.compiled_metrics = compiled_metrics.CompiledMetrics(model, self._trial_run())

        # Keras 2 lists a layer's vocabulary among the weights, though it is no variable.
        self._variables = [weight for weight in model.weights if hasattr(weight, "assign")]
        learnable = {id(variable) for variable in model.trainable_weights}
        self.trainable: Sequence[int] = [
            i for i, v in enumerate(self._variables) if id(v) in learnable
        ]
        if not self.trainable:
            raise InputError("The model has no trainable weights.")
        self._trainable_variables = [self._variables[i] for i in self.trainable]
        self._non_trainable = [i for i, v in enumerate(self._variables) if id(v) not in learnable]
        self._random_states = model_state.random_states(model)
        # Every loop and every extra evaluation shares one trace of the model.
        self._traced_pass = tf.function(self._training_pass, autograph=False)
        self.statistics: Sequence[int] = first.statistics if first else self._find_statistics()
        statistics = [self._variables[i] for i in self.statistics]
        self._buffer_variables = [*statistics, *self._random_states]

    def read(self) -> tuple[tf.Tensor, ...]:
        """Returns the current weights, in the model's order."""
        return _read(self._variables)

    def load(self, all_weights: Sequence[tf.Tensor]) -> None:
        """Sets all weights."""
        _assign(self._variables, all_weights)

    def for_set_weights(self, all_weights: Sequence[tf.Tensor]) -> list[np.ndarray]:
        """Returns weights as the model's `set_weights` takes them."""
        if len(all_weights) == len(self.model.weights):
            return [weight.numpy() for weight in all_weights]
        self.load(all_weights)
        return [np.asarray(weight) for weight in self.model.get_weights()]

    def reseed(self, seed: tf.Tensor) -> None:
        """Sets the states of the random layers."""
        for index, state in enumerate(self._random_states):
            key = tf.stack([seed, tf.constant(index, tf.int64)])
            fresh = tf.random.stateless_uniform(state.shape, key, 0, 2**30, tf.int64)
            state.assign(tf.cast(fresh, state.dtype))

    def can_learn_from(self, all_weights: Sequence[tf.Tensor], examples: Rows) -> bool:
        """Returns whether the gradient is finite too, since a ReLU can hide NaN from the loss."""
        self.load(all_weights)
        x, y, weights = tf.nest.map_structure(tf.constant, examples)
        result = self.gradient(Batch(x, y, weights, tf.constant(nests.count_rows(x))))
        parts = [result.loss_sum, *(part for part in result.gradient if part is not None)]
        return all(tf.reduce_all(tf.math.is_finite(part)) for part in parts)

    def start(self, all_weights: Sequence[tf.Tensor], seed: tf.Tensor) -> None:
        for position in self._non_trainable:
            self._variables[position].assign(all_weights[position])
        self.reseed(seed)
        if self._loss_scale is not None:
            self._loss_scale.reset()

    def hold(self, weights: Weights) -> None:
        _assign(self._trainable_variables, weights)

    def gradient(self, batch: Batch) -> BatchResult:
        buffers = _read(self._buffer_variables)

        def from_the_same_buffers() -> tuple[tf.Tensor, Gradient]:
            _assign(self._buffer_variables, buffers)
            return self._traced_pass(batch)

        loss_sum, gradient = self._traced_pass(batch)
        if self._loss_scale is not None:
            gradient = self._loss_scale.without_overflow(loss_sum, gradient, from_the_same_buffers)
        return BatchResult(loss_sum, gradient, _read(self._trainable_variables), buffers)

    def gradient_at(
        self, weights: Weights, buffers: tuple[tf.Tensor, ...], batch: Batch
    ) -> Gradient:
        current = _read(self._buffer_variables)
        self.hold(weights)
        _assign(self._buffer_variables, buffers)
        result = self.gradient(batch)
        _assign(self._buffer_variables, current)
        return result.gradient

    def loss_sum(self, batch: Batch) -> tf.Tensor:
        loss = self.objective.loss(batch, self.call(batch.x, training=False), training=False)
        return tf.cast(tf.reduce_mean(loss), tf.float64) * tf.cast(batch.size, tf.float64)

    def constrain(self, weights: Weights) -> Weights:
        return tuple(
            variable.constraint(weight) if variable.constraint else weight
            for variable, weight in zip(self._trainable_variables, weights, strict=True)
        )

    def trained(self) -> dict[int, tf.Tensor]:
        positions = (*self.trainable, *self.statistics)
        return {i: tf.convert_to_tensor(self._variables[i]) for i in positions}

    def _make_objective(self, chosen: settings.Model) -> objectives.Objective:
        plan = self.plan
        if chosen.loss:
            kept = keras_losses.compiled_with(self.model)
            kept = {key: kept.get(key) for key in ("loss_weights", "metrics", "weighted_metrics")}
            losses = [keras_losses.build(chosen.loss, scale) for scale in plan.scales]
            loss = tf.nest.pack_sequence_as(plan.outputs, losses)
            self.model.compile("sgd", loss=loss, **kept)
        if plan.source is not LossSource.DEFAULT or plan.readout is None:
            loss = task_plan.losses_by_output(self.call, chosen)[0]
            return objectives.OwnLoss(self.call, plan, loss, self.shape.has_padding)
        if plan.has_mask or nests.is_present(self.specs.sample_weight) or self._loss_scale:
            return objectives.DefaultLoss(self.call, plan.readout)
        return objectives.PlainLoss(self.call, plan.readout)

    def _trial_run(self) -> dict[str, Any]:
        """Has Keras build its losses and metrics on made-up rows, and returns the metrics."""
        is_compiled = bool(keras_losses.compiled_with(self.model))
        if self.plan.source is LossSource.DEFAULT and not is_compiled:
            return {}
        x, y, weights = model_call.made_up(tuple(self.specs))
        batch = Batch(x, y, weights, model_call.MADE_UP_ROWS)
        with model_call.explained("The model's loss or metrics fail in a trial on made-up rows"):
            outputs = self.call(batch.x, training=False)
            if self.plan.source is not LossSource.DEFAULT:
                self.objective.loss(batch, outputs, training=False)
            y, weights = self.objective.for_keras(batch, outputs)
            logs = self.model.compute_metrics(batch.x, y, outputs, weights) if is_compiled else {}
        self.model.reset_metrics()
        return logs

    def _find_statistics(self) -> list[int]:
        """Traces the training pass, so that a fault in the model shows before any round."""
        batch = Batch(*self.specs, tf.TensorSpec([], tf.int32))
        with model_call.explained("The model's training cannot be traced into a graph"):
            traced = self._traced_pass.get_concrete_function(batch)
        model_state.warn_of_hidden_state(traced, self.model, self._variables + self._random_states)
        changed = model_state.changed_by(traced, self.model, self._variables)
        dtypes = [spec.dtype for spec in specs_of(self._variables)]
        is_number = [dtype.is_floating or dtype in (tf.int32, tf.int64) for dtype in dtypes]
        return [i for i in self._non_trainable if i in changed and is_number[i]]

    def _training_pass(self, batch: Batch) -> tuple[tf.Tensor, Gradient]:
        scale = None if self._loss_scale is None else self._loss_scale.read()
        loss, gradient = self.objective.gradient(batch, self._trainable_variables, scale)
        if all(part is None for part in gradient):
            raise InputError("The loss has no gradient for any of the model's weights.")
        specs = specs_of(self._trainable_variables)  # Keras 3 gives a variable's dtype as text.
        dense = structures.flatten_gradients(gradient, specs, specs)
        if scale is not None:
            dense = [None if part is None else part / tf.cast(scale, part.dtype) for part in dense]
        return tf.cast(loss, tf.float64) * tf.cast(batch.size, tf.float64), tuple(dense)


def _read(variables: Sequence[Any]) -> tuple[tf.Tensor, ...]:
    return tuple(tf.convert_to_tensor(variable) for variable in variables)


def _assign(variables: Sequence[Any], values: Sequence[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
