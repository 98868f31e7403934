"""Says where, and why, a method of a user's algorithm or aggregator could not be traced."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator

import tensorflow as tf

from federated_opt.core import libraries
from federated_opt.core.declarations import is_built_in
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import RoundPart


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns an error inside such a method into an `InputError`. Others pass unchanged."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not libraries.is_library(frame.f_code.co_filename)
        ]
        for frame, _ in frames:
            part = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))
            if isinstance(part, RoundPart) and not is_built_in(type(part)):
                last, line = frames[-1]
                raise InputError(
                    f"In {type(part).__name__}.{frame.f_code.co_name} ({last.f_code.co_filename}, "
                    f"line {line}): {_explanation(error)}"
                ) from error
        raise


def _explanation(error: Exception) -> str:
    if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
        return "Python's `if` and `for` cannot read a tensor here. Use `tf.where` or `tf.cond`."
    if isinstance(error, dataclasses.FrozenInstanceError):
        return "State on `self` would be lost. Keep it in `shared` or `memory`."
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}."
    if "float32" in text or "float64" in text:
        text += (
            " Floats and counts are float64 on the server, and have the model's precision on "
            "clients. Use `tf.cast`."
        )
    return text
