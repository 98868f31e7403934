"""TFF's two kinds of model as tasks. A batch's `x` is a whole element of the data set."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from federated_opt.core.errors import InputError, log
from federated_opt.core.round_part import Nest
from federated_opt.rounds.task import Batch, Gradient
from federated_opt.rounds.variable_task import VariableTask, assign, read


class TffTask(VariableTask):
    """Its weights are the model's trainable ones, and then the others. Build it inside a graph.

    Attributes:
        model: TFF's model.
        structure: TFF's `ModelWeights`, with variables for leaves.
    """

    def __init__(self, model: Any, structure: Any, keras_models: Sequence[Any]) -> None:
        self.model, self.structure = model, structure
        trainable = tf.nest.flatten(structure.trainable)
        super().__init__(tf.nest.flatten(structure), trainable, keras_models)
        self._forward = tf.function(self._forward_pass)  # Users' models count on AutoGraph.

    def initial_weights(self) -> tuple[tf.Tensor, ...]:
        """Returns the weights of the untrained model."""
        return self.read()

    @abc.abstractmethod
    def finalizers(self) -> Any:
        """Returns what TFF's aggregators of metrics take."""

    @abc.abstractmethod
    def _forward_pass(self, element: Nest, training: bool) -> tf.Tensor:
        """Returns the mean loss, and updates the metrics."""

    def size_of(self, element: Nest) -> tf.Tensor:
        """Returns the number of examples in an element."""
        first = tf.nest.flatten(element["x"] if isinstance(element, Mapping) else element[0])[0]
        return tf.shape(first)[0]

    def inspect(self) -> "TffTask":
        """Traces the training pass, and returns the task."""
        batch = Batch(self.model.input_spec, (), (), tf.TensorSpec([], tf.int32))
        self._inspect(self._traced_pass.get_concrete_function(batch))
        return self

    def gradient_at(self, weights: Nest, buffers: Nest, batch: Batch) -> Gradient:
        if self.has_unseeded_noise:
            log.warning(
                "This model's noise cannot be drawn twice, so the gradients of one step see "
                "different dropout masks. With TFF's `from_keras_model` they share one."
            )
        return super().gradient_at(weights, buffers, batch)

    def loss_sum(self, batch: Batch) -> tf.Tensor:
        return _times_size(self._forward(batch.x, training=False), batch)

    def training_pass(self, batch: Batch) -> tuple[tf.Tensor, Gradient]:
        with tf.GradientTape() as tape:
            loss = self._forward(batch.x, training=True)
        return _times_size(loss, batch), self._dense(tape.gradient(loss, self._trainable_variables))


class _OfVariableModel(TffTask):
    def __init__(self, model: Any) -> None:
        layers = [part for part in vars(model).values() if isinstance(part, tf.keras.layers.Layer)]
        super().__init__(model, tff.learning.models.ModelWeights.from_model(model), layers)
        self._other_buffers += tf.nest.flatten(model.local_variables)

    def finalizers(self) -> Any:
        return self.model.metric_finalizers()

    def size_of(self, element: Nest) -> tf.Tensor:
        if type(self.model).__module__.startswith("tensorflow_federated."):
            return super().size_of(element)
        # A user's own class may count otherwise, as by tokens, and TFF weights by its count.
        before = read(self._buffers)
        output = tf.function(self.model.forward_pass)(element, training=False)
        assign(self._buffers, before)
        count = output.num_examples
        return tf.shape(output.predictions)[0] if count is None else tf.cast(count, tf.int32)

    def start(self, all_weights: Sequence[tf.Tensor], seed: tf.Tensor) -> None:
        super().start(all_weights, seed)
        self.model.reset_metrics()

    def report(self) -> Nest:
        return self.model.report_local_unfinalized_metrics()

    def _forward_pass(self, element: Nest, training: bool) -> tf.Tensor:
        return self.model.forward_pass(element, training=training).loss


class _OfFunctionalModel(TffTask):
    def __init__(self, model: Any) -> None:
        variables = tf.nest.map_structure(_variable_like, tuple(model.initial_weights))
        super().__init__(model, tff.learning.models.ModelWeights(*variables), [])
        self._metrics = tf.nest.map_structure(_variable_like, model.initialize_metrics_state())
        self._other_buffers += tf.nest.flatten(self._metrics)

    def initial_weights(self) -> tuple[tf.Tensor, ...]:
        return read(tf.nest.flatten(self.model.initial_weights))

    def finalizers(self) -> Any:
        return self.model.finalize_metrics

    def start(self, all_weights: Sequence[tf.Tensor], seed: tf.Tensor) -> None:
        super().start(all_weights, seed)
        assign(
            tf.nest.flatten(self._metrics), tf.nest.flatten(self.model.initialize_metrics_state())
        )

    def report(self) -> Nest:
        return tf.nest.map_structure(tf.convert_to_tensor, self._metrics)

    def _forward_pass(self, element: Nest, training: bool) -> tf.Tensor:
        x, y = (element["x"], element["y"]) if isinstance(element, Mapping) else element
        weights = tf.nest.map_structure(tf.convert_to_tensor, tuple(self.structure))
        predictions = self.model.predict_on_batch(weights, x, training=training)
        loss = self.model.loss(output=predictions, label=y)
        output = tff.learning.models.BatchOutput(loss, predictions, self.size_of(element))
        metrics = self.model.update_metrics_state(self.report(), labels=y, batch_output=output)
        assign(tf.nest.flatten(self._metrics), tf.nest.flatten(metrics))
        return loss


def make(model_fn: Any) -> TffTask:
    """Returns a new task in the current graph. Before it trains, call its `inspect`."""
    if isinstance(model_fn, tff.learning.models.FunctionalModel):
        return _OfFunctionalModel(model_fn)
    is_a_function = callable(model_fn) and not isinstance(model_fn, tf.keras.Model)
    model = model_fn() if is_a_function else None
    if not isinstance(model, tff.learning.models.VariableModel):
        raise InputError(
            "`model_fn` must be a `tff.learning.models.FunctionalModel`, or a function that "
            "returns a `VariableModel`, such as one from `tff.learning.models.from_keras_model`."
        )
    return _OfVariableModel(model)


def _variable_like(value: Any) -> tf.Variable:
    like = tf.convert_to_tensor(value)
    return tf.Variable(tf.zeros(like.shape, like.dtype))


def _times_size(loss: tf.Tensor, batch: Batch) -> tf.Tensor:
    return tf.cast(tf.reduce_mean(loss), tf.float64) * tf.cast(batch.size, tf.float64)
