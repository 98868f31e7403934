"""Works out the model of a run folder that has no `model.json`, as 0.1.0 wrote them."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.experiment import settings
from federated_opt.simulation.trained.model_record import ModelRecord
from federated_opt.tasks import models
from federated_opt.tasks.model_call import ModelCall
from federated_opt.tasks.readout import CLASSES, VALUES, Readout


def record(
    chosen: settings.Model, summary: Mapping[str, Any], weights: Sequence[np.ndarray]
) -> ModelRecord:
    """Returns a record from `data.json` and the weights. Its readout needs the built model."""
    description, classes = summary["description"], summary["classes"]
    input_shape = ast.literal_eval(description.rpartition("inputs of shape ")[2])
    is_lstm = chosen.name == "lstm"
    # With a label at every position, the clients have more labels than examples.
    largest = int(re.findall(r"to ([\d,]+) examples", description)[0].replace(",", ""))
    is_sequence = is_lstm and max(map(sum, summary["label_distribution"]["counts"])) > largest
    is_a_table = "features" in summary["preprocessing"]
    outputs = len(classes) if classes else 1 if is_a_table else weights[-1].shape[-1]
    dtype, tokens = ("int32", len(weights[0])) if is_lstm else ("float32", 0)
    shape = models.ModelShape(input_shape, dtype, outputs, is_sequence, tokens)
    inputs, is_built_in = tf.TensorSpec([None, *input_shape], dtype), models.is_built_in(chosen)
    return ModelRecord(shape, inputs, readout=None, may_lack_rescaling=is_built_in)


def readout(call: ModelCall, has_classes: bool) -> Readout:
    """Reads the outputs by the rule under which the weights were trained."""
    outputs = np.asarray(call.made_up_outputs, np.float64)
    *positions, width = outputs.shape[1:] or (1,)
    if not has_classes:
        return Readout(VALUES, (width,))
    if width == 1:
        last = call.model
        while getattr(last, "layers", None):
            last = last.layers[-1]
        is_squashed = getattr(last, "activation", None) is tf.keras.activations.sigmoid
    else:
        is_squashed = bool((outputs >= 0).all() and np.allclose(outputs.sum(-1), 1, atol=1e-2))
    return Readout(CLASSES, tuple(positions), width, is_squashed)
