"""Works out the `model.json` that runs of format 1, and the first of format 2, did not write."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def lacks_record(result: Mapping[str, Any]) -> bool:
    """Returns whether the run with this `result.json` wrote no `model.json`."""
    return "baseline" not in result  # The two were introduced together.


def data_keys(result: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of `[data]` that the run followed, and that its experiment file lacks."""
    return {"reader": 1} if lacks_record(result) else {}


def without_readout(
    name: str, summary: Mapping[str, Any], weights: Sequence[np.ndarray]
) -> dict[str, Any]:
    """Returns the record that `model.name`, `data.json` and the weights imply."""
    description, classes, is_lstm = summary["description"], summary["classes"], name == "lstm"
    input_shape = ast.literal_eval(description.rpartition("inputs of shape ")[2])
    largest = int(re.findall(r"to ([\d,]+) examples", description)[0].replace(",", ""))
    most_labels = max(map(sum, summary["label_distribution"]["counts"]))
    is_a_table = "features" in summary["preprocessing"]
    shape = {
        "input_shape": input_shape,
        "input_dtype": "int32" if is_lstm else "float32",
        "num_outputs": len(classes) if classes else 1 if is_a_table else weights[-1].shape[-1],
        # With a label at every position, a client has more labels than examples.
        "is_sequence": is_lstm and most_labels > largest,
        "num_tokens": len(weights[0]) if is_lstm else 0,
    }
    return {
        "shape": shape,
        "inputs": {"shape": input_shape, "dtype": shape["input_dtype"]},
        "readout": None,
        "joins": False,
        "columns": {},
        "architecture": None,
        # The built-in models of that time scaled uint8 images, but the dtype was not recorded.
        "may_lack_rescaling": name in ("linear", "mlp", "lenet", "cnn", "lstm"),
    }


def readout(model: Any, outputs: np.ndarray, has_classes: bool) -> dict[str, Any]:
    """Reads a Keras model's outputs for made-up rows by the rule under which it was trained."""
    *positions, width = outputs.shape[1:] or (1,)
    if not has_classes:
        return {"kind": "values", "shape": [width]}
    while getattr(model, "layers", None):
        model = model.layers[-1]
    is_sigmoid = getattr(getattr(model, "activation", None), "__name__", None) == "sigmoid"
    # Keras's own function counted, and TensorFlow's of the same name did not.
    is_sigmoid = is_sigmoid and model.activation.__module__.startswith("keras")
    add_up = bool((outputs >= 0).all() and np.allclose(outputs.sum(-1), 1, atol=1e-2))
    return {
        "kind": "classes",
        "shape": positions,
        "width": width,
        "gives_probabilities": add_up if width > 1 else is_sigmoid,
    }
