"""The built-in models, and the loading of a user's own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, unknown_name
from federated_opt.simulation.data import examples
from federated_opt.simulation.experiment import settings, user_code
from federated_opt.simulation.tasks.fused_lstm import FusedLSTM

layers = tf.keras.layers


class DataShape(NamedTuple):
    """What a model has to fit: the shapes of one example, and the outputs wanted."""

    input_shape: tuple[int, ...]
    input_dtype: str
    label_shape: tuple[int, ...]
    num_outputs: int
    is_regression: bool
    num_tokens: int  # For inputs that can be token numbers; otherwise 0.

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, classes: list[str] | None) -> "DataShape":
        """Describes encoded examples."""
        tokens = int(x.max()) + 1 if x.ndim == 2 and x.dtype.kind in "iu" and x.min() >= 0 else 0
        outputs = y.shape[1] if classes is None else len(classes)
        return cls(x.shape[1:], x.dtype.name, y.shape[1:], outputs, classes is None, tokens)

    @property
    def is_sequence(self) -> bool:
        """Whether every position of an example has a label."""
        return bool(self.label_shape) and not self.is_regression

    def specs(self) -> tuple[tf.TensorSpec, tf.TensorSpec]:
        """Returns the specs of any number of inputs and labels."""
        return (
            tf.TensorSpec((None, *self.input_shape), self.input_dtype),
            tf.TensorSpec(
                (None, *self.label_shape), tf.float32 if self.is_regression else tf.int32
            ),
        )


def _dense(shape: DataShape, *widths: int) -> list[Any]:
    examples.check_bytes(
        "The model", 16 * int(np.prod(shape.input_shape)) * (*widths, shape.num_outputs)[0]
    )
    hidden = [layers.Dense(width, activation="relu") for width in widths]
    return [layers.Flatten(), *hidden, layers.Dense(shape.num_outputs)]


def _as_image(shape: DataShape) -> list[Any]:
    if len(shape.input_shape) not in (2, 3) or min(shape.input_shape[:2]) < 6:
        raise InputError(
            f"lenet and cnn need images of at least 6 by 6 pixels, and the inputs have shape "
            f'{shape.input_shape}. Use model.name = "mlp" or "linear".'
        )
    return [layers.Reshape((*shape.input_shape, 1))] if len(shape.input_shape) == 2 else []


def _lenet(shape: DataShape) -> list[Any]:
    stack = _as_image(shape)
    padding = "valid" if min(shape.input_shape[:2]) >= 16 else "same"
    for filters in (6, 16):
        # ReLU commutes with max-pooling, and after it has a quarter of the work.
        stack += [layers.Conv2D(filters, 5, padding=padding), layers.MaxPooling2D(), layers.ReLU()]
    return stack + _dense(shape, 120, 84)


def _cnn(shape: DataShape) -> list[Any]:
    return [
        *_as_image(shape),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Dropout(0.25),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
        layers.Dropout(0.5),
        layers.Dense(shape.num_outputs),
    ]


def _mlp(shape: DataShape, units: int = 200) -> list[Any]:
    return _dense(shape, units, units)


def _lstm(shape: DataShape, units: int = 128) -> list[Any]:
    if not 0 < shape.num_tokens <= 1_000_000:
        raise InputError(
            "lstm needs rows of token numbers below a million, such as the shakespeare source "
            "gives. Choose another `model.name`."
        )
    return [
        layers.Embedding(max(shape.num_tokens, shape.num_outputs), 16),
        FusedLSTM(units, shape.is_sequence),
        layers.Dense(shape.num_outputs),
    ]


_BUILT_IN: dict[str, Callable[..., list[Any]]] = {
    "linear": _dense,
    "mlp": _mlp,
    "lenet": _lenet,
    "cnn": _cnn,
    "lstm": _lstm,
}


def check(model: settings.Model) -> None:
    """Refuses a misspelt model, before any data is loaded."""
    if user_code.is_reference(model.name):
        user_code.load(model.name)
    elif model.name not in _BUILT_IN and not model.name.startswith("<"):
        raise InputError(unknown_name("`model.name`", model.name, [*_BUILT_IN, "module:function"]))
    if model.units is not None and model.name not in ("mlp", "lstm"):
        raise InputError(f"`model.units` is for mlp and lstm, not {model.name}; remove it.")


def factory(model: settings.Model | Callable[..., Any], shape: DataShape) -> Callable[[], Any]:
    """Returns a function that makes a new Keras model each time it is called."""
    if isinstance(model, settings.Model) and ":" not in model.name:
        return functools.partial(_build, model, shape)
    function = user_code.load(model.name) if isinstance(model, settings.Model) else model
    if isinstance(function, tf.keras.Model) or not callable(function):
        raise InputError(
            "Give a function that returns a new Keras model: every thread needs its own."
        )
    offered = {"input_shape": shape.input_shape, "num_outputs": shape.num_outputs}
    required = [
        p for p in inspect.signature(function).parameters.values()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]  # fmt: skip
    if all(parameter.name in offered for parameter in required):
        return functools.partial(function, **{p.name: offered[p.name] for p in required})
    if len(required) > len(offered):
        raise InputError("A model function takes no arguments, or `(input_shape, num_outputs)`.")
    return functools.partial(function, *list(offered.values())[: len(required)])


def _build(model: settings.Model, shape: DataShape) -> Any:
    if shape.is_sequence and model.name != "lstm":
        raise InputError(
            f'This data has a label at every position; use model.name = "lstm", not {model.name!r}.'
        )
    is_image = shape.input_dtype == "uint8" and len(shape.input_shape) > 1
    scaling = [layers.Rescaling(1 / 255)] if is_image else []
    stack = _BUILT_IN[model.name](shape, *([model.units] if model.units else []))
    return tf.keras.Sequential([tf.keras.Input(shape.input_shape), *scaling, *stack])
