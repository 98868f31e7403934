"""Splits whatever is given for a hyperparameter into a level and a shape over time."""

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from federated_opt.core import hparams
from federated_opt.core.auto_names import is_auto
from federated_opt.core.declarations import Declared
from federated_opt.core.errors import InputError


class Schedule(abc.ABC):
    """A highest value, `value`, times a factor between 0 and 1 that follows the step."""

    name: ClassVar[str]
    value: Any

    @abc.abstractmethod
    def factor(self, step: tf.Tensor) -> tf.Tensor:
        """Returns the float64 factor after a float64 number of steps."""

    def __call__(self, step: Any) -> tf.Tensor:
        """Returns the float32 value after `step` steps, so the first step is `step=0`."""
        factor = self.factor(hparams.as_float64(step))
        return tf.cast(hparams.as_float64(self.value) * factor, tf.float32)


@dataclasses.dataclass(frozen=True)
class Curve:
    """A hyperparameter over time. The state holds the level, so setting it rescales the curve."""

    level: Any
    valid: hparams.Range
    factor: Callable[[tf.Tensor], tf.Tensor] | None = None


def curves_of(declared: Declared) -> dict[str, Curve]:
    """Checks the hyperparameters of a declared object, and returns those that have a value."""
    return {
        name: _to_curve(name, getattr(declared, name), declaration.valid)
        for name, declaration in declared.declarations().items()
        if getattr(declared, name) is not None or declaration.default is not None
        if not (name == "learning_rate" and getattr(declared, "has_auto_rate", False))
    }


def _to_curve(name: str, value: hparams.Value, valid: hparams.Range) -> Curve:
    if name == "learning_rate" and is_auto(value):
        raise InputError(
            'A `learning_rate` of "auto" is measured for plain gradient steps, so only clients '
            'with sgdm take it. Give a number or, on the server, use the optimizer "auto".'
        )
    if isinstance(value, tf.Variable):
        value = value.read_value
    if not callable(value):
        return Curve(valid.check(name, value), valid)
    if valid.integer:
        raise InputError(f"`{name}` counts steps, so it takes a whole number and no schedule.")
    if isinstance(value, Schedule):
        return Curve(valid.check(name, value.value), valid, value.factor)

    evaluate = _function_of_step(value)
    first = _first_value(evaluate)
    level = 0.0 if first is None else valid.check(f"{name} at step 0", first)
    if level == 0.0:
        # Nothing can be rescaled from zero, so the level is a plain multiplier.
        return Curve(1.0, hparams.NONNEGATIVE, evaluate)
    return Curve(level, valid, lambda step: evaluate(step) / level)


def _function_of_step(function: Callable[..., Any]) -> Callable[[tf.Tensor], tf.Tensor]:
    parameters = inspect.signature(function).parameters.values()
    takes_step = any(
        p.kind is not p.VAR_KEYWORD and (p.default is p.empty or p.name == "step")
        for p in parameters
    )

    def evaluate(step: tf.Tensor) -> tf.Tensor:
        if not takes_step:
            return hparams.as_float64(function())
        # `tf.function` brings AutoGraph, so the user's function can branch on the step.
        call = function if tf.executing_eagerly() else tf.function(function)
        return hparams.as_float64(call(tf.cast(step, tf.float32)))

    return evaluate


def _first_value(evaluate: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Returns the value at step 0, or `None` if it depends on a tensor of the enclosing graph."""
    first = evaluate(tf.zeros((), tf.float64))  # A fault in the function itself raises here.
    if tf.executing_eagerly():
        return first.numpy()
    # The level must be the same wherever the optimizer is built, so leave the graph.
    with tf.__internal__.eager_context.eager_mode(), contextlib.suppress(TypeError, RuntimeError):
        return tf.get_static_value(evaluate(tf.zeros((), tf.float64)))
    return None
