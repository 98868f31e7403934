"""The one check of a value, for settings, hyperparameters and sweep ranges. Loads no TensorFlow."""

import dataclasses
import math
import numbers
import os
import struct
import sys
from collections.abc import Mapping
from typing import Any

from federated_opt.core.errors import InputError, check_names

_KIND_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    list: "a list",
    dict: "a table",
}
_LARGEST_FLOAT32 = 3.4028234663852886e38


@dataclasses.dataclass(frozen=True)
class Range:
    """The valid values of a number: from `low` up to `high`, and never NaN or infinite."""

    low: float = 0.0
    high: float = math.inf
    include_low: bool = True
    include_high: bool = False
    integer: bool = False

    def __contains__(self, number: float) -> bool:
        above = number >= self.low if self.include_low else number > self.low
        below = number <= self.high if self.include_high else number < self.high
        return above and below and (not self.integer or number % 1 == 0)

    def __str__(self) -> str:
        left, right = "[" if self.include_low else "(", "]" if self.include_high else ")"
        return f"{left}{self.low:g}, {self.high:g}{right}"

    def check(self, name: str, value: Any) -> Any:
        """Returns a hyperparameter as a Python number, or unchanged if it is symbolic.

        Raises:
            InputError: If a concrete value is not a single number in this range, once it is
                stored in 32 bits.
        """
        if _is_symbolic(value):
            return value
        number = check(name, value, int if self.integer else float, self)
        fits = abs(number) < 2**31 if self.integer else _as_float32(number) in self
        if not fits:
            wanted = _describe(type(number), self)
            raise InputError(
                f"`{name}` must be {wanted}, found {value} (which leaves that range in 32 bits)."
            )
        return number


FINITE = Range(-math.inf, math.inf, include_low=False)


def between(low: float, high: float = math.inf) -> Range:
    """Returns the range that includes both of its ends."""
    return Range(low, high, include_high=True)


def option(default: Any, valid: Range | None = None, *, choices: tuple[str, ...] = ()) -> Any:
    """Declares a dataclass field with its default, and its range or its choices."""
    return dataclasses.field(default=default, metadata={"valid": valid, "choices": choices})


def check_field(name: str, value: Any, kind: type, field: dataclasses.Field) -> Any:
    """Like `check`, with the range and the choices that `option` gave a field."""
    return check(name, value, kind, field.metadata.get("valid"), field.metadata.get("choices", ()))


def check(
    name: str, value: Any, kind: type, valid: Range | None = None, choices: tuple[str, ...] = ()
) -> Any:
    """Returns `value` as a plain Python value of this kind.

    Args:
        name: What the user calls the value.
        value: The value, in any spelling that has only one meaning, such as 3.0 for 3.
        kind: `bool`, `int`, `float`, `str`, `list` or `dict`.
        valid: The range of a number.
        choices: The words that text may be, in any letter case.

    Raises:
        InputError: If the value is of another kind, out of range or not among the choices.
    """
    plain = _convert(value, kind)
    is_of_kind = isinstance(plain, kind) and isinstance(plain, bool) == (kind is bool)
    if not is_of_kind or (valid is not None and plain not in valid):
        found = _unwrap(value)
        raise InputError(f"`{name}` must be {_describe(kind, valid)}, found {found!r}.")
    if choices:
        plain = plain.strip().lower()
        check_names(f"`{name}`", [plain], choices)
    return plain


def _describe(kind: type, valid: Range | None) -> str:
    if valid is None:
        return _KIND_NAMES[kind]
    if kind is int and valid.include_low and valid.include_high:
        return f"a whole number from {valid.low:,} to {valid.high:,}"
    return f"{_KIND_NAMES[kind]} in {valid}"


def _convert(value: Any, kind: type) -> Any:
    value = _unwrap(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if kind is float:
            return float(value)
        if kind is int and value % 1 == 0:
            return math.floor(value)
    if kind is list and isinstance(value, str | tuple):
        return [value] if isinstance(value, str) else list(value)
    if kind is dict and isinstance(value, Mapping):
        return dict(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _unwrap(value: Any) -> Any:
    """Returns the Python value in a scalar of TensorFlow or NumPy."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    if getattr(value, "shape", None) != ():
        return value
    # Through `str`, a float32 0.1 stays 0.1 instead of turning into 0.10000000149.
    return float(str(value)) if isinstance(value.item(), float) else value.item()


def _as_float32(number: float) -> float:
    if abs(number) > _LARGEST_FLOAT32:
        return math.copysign(math.inf, number)
    return struct.unpack("f", struct.pack("f", number))[0]


def _is_symbolic(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")  # No tensor exists before TensorFlow is imported.
    if tf is None:
        return False
    is_variable_in_graph = isinstance(value, tf.Variable) and not tf.executing_eagerly()
    return is_variable_in_graph or tf.is_symbolic_tensor(value)
