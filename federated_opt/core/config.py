"""Turns the fields of rules, wrappers and schedules into JSON values, and back."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from federated_opt.core.curves import Schedule
from federated_opt.core.errors import InputError, check_names

_T = TypeVar("_T")

SCHEDULES: dict[str, type[Schedule]] = {}


def describe(item: Any) -> dict[str, Any]:
    """Returns the fields of a rule, wrapper or schedule, leaving out those that are `None`."""
    names = inspect.signature(type(item)).parameters
    return {n: _plain(n, getattr(item, n)) for n in names if getattr(item, n) is not None}


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, Schedule) and type(value) in SCHEDULES.values():
        return {"schedule": value.name, **describe(value)}
    if callable(value) or tf.is_symbolic_tensor(value) or isinstance(value, tf.Variable):
        raise InputError(
            f"`{name}` is a {type(value).__name__}, which has no JSON form. Use a number, one of "
            "`federated_opt.schedules` or, for a mask, a name or a list of booleans."
        )
    if isinstance(value, tuple | list):
        return [_plain(name, item) for item in value]
    array = np.asarray(value)
    return float(str(array)) if array.dtype.kind == "f" else array.item()


def construct(factory: Callable[..., _T], owner: str, arguments: Mapping[str, Any]) -> _T:
    """Calls `factory` with checked keywords, making schedules of the tables among them."""
    parameters = inspect.signature(factory).parameters
    check_names(f"{owner} keyword", arguments, parameters)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{owner} needs a value for `{name}`.")
    return factory(**{name: _revive(name, value) for name, value in arguments.items()})


def _revive(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping) or name.endswith("mask"):
        return value
    arguments = dict(value)
    if "schedule" not in arguments:
        raise InputError(f"The table for `{name}` needs `schedule`: one of {', '.join(SCHEDULES)}.")
    kind = arguments.pop("schedule")
    check_names("schedule", [kind], SCHEDULES)
    return construct(SCHEDULES[kind], f"`{name}` schedule {kind}", arguments)


def check_options(item: Any) -> None:
    """Refuses an option whose type differs from its default's, such as `amsgrad="false"`."""
    for field in dataclasses.fields(item):
        if field.metadata or not isinstance(field.default, bool | int | str):
            continue
        value, expected = getattr(item, field.name), type(field.default)
        if type(value.item() if isinstance(value, np.generic) else value) is not expected:
            kind = {bool: "true or false", int: "a whole number", str: "text"}[expected]
            raise InputError(f"`{field.name}` must be {kind}, found {value!r}.")
