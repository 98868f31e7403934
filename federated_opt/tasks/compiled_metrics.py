"""The metrics that a model was compiled with, under names that do not vary between copies."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.tasks import keras_losses, keras_metrics
from federated_opt.tasks.model_call import ModelCall


class CompiledMetrics:
    """Keras numbers what has no name, so a second copy of a model reports `auc_1`, not `auc`.

    Attributes:
        names: The metrics without such numbers. An output that has no name is `output_N`.
        directions: For each name, whether a higher figure is better, if that is known.
    """

    def __init__(self, model: Any, logs: Mapping[str, Any]) -> None:
        """Takes what the model's `compute_metrics` returns."""
        self._names: dict[str, str] = {}
        for key in [key for key in logs if key != "loss"]:
            plain = name = _without_numbering(key, model)
            for number in range(1, len(logs)):
                name = f"{plain}_{number}" if name in self._names.values() else name
            self._names[key] = name
        self.names = list(self._names.values())
        self._objects = keras_metrics.by_key(model) if self.names else {}
        self.directions = {
            name: keras_metrics.direction(self._objects.get(key), model)
            for key, name in self._names.items()
        }

    def read(self, logs: Mapping[str, tf.Tensor], is_of_a_client: bool) -> dict[str, float]:
        """Returns the figures in the model's latest logs."""
        return {
            name: keras_metrics.figure(
                self._objects.get(key), np.asarray(logs[key]), is_of_a_client
            )
            for key, name in self._names.items()
        }


def output_names(call: ModelCall) -> list[str]:
    """Returns a name for each output that is the same in every copy of the model."""
    outputs = call.made_up_outputs
    count = len(tf.nest.flatten(outputs))
    names = (
        sorted(outputs)
        if isinstance(outputs, Mapping)
        else list(_steady_names(call.model).values())
    )
    return names if len(names) == count else [f"output_{n}" for n in range(1, count + 1)]


def _steady_names(model: Any) -> dict[str, str]:
    unnamed = {layer.name for layer in model.layers if _has_default_name(layer)}
    numbered = enumerate(getattr(model, "output_names", None) or (), 1)
    return {name: f"output_{number}" if name in unnamed else name for number, name in numbered}


def _without_numbering(key: str, model: Any) -> str:
    for output, steady in _steady_names(model).items():
        key = re.sub(rf"^{re.escape(output)}(?=_\D)", steady, key)
    compiled = keras_losses.compiled_with(model)
    for metric in tf.nest.flatten([compiled.get("metrics"), compiled.get("weighted_metrics")]):
        # Keras turns a name such as "AUC" into an object of that class.
        title = metric if isinstance(metric, str) else type(metric).__name__
        letters = "_?".join(re.sub(r"[^a-z0-9]", "", title.lower()))
        key = re.sub(rf"(^|_)({letters})_\d+$", r"\1\2", key)
    return key


def _has_default_name(layer: Any) -> bool:
    stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    return stem == type(layer).__name__.lower() or stem.startswith("tf.")
