"""How a hyperparameter is declared, checked and stored."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError

# A number, a scalar tensor, a schedule, a function of the step or a function of no arguments.
Value: TypeAlias = Any

REQUIRED: Any = dataclasses.MISSING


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
        return above and below and (not self.integer or number == int(number))

    def __str__(self) -> str:
        left, right = "[" if self.include_low else "(", "]" if self.include_high else ")"
        return f"{left}{self.low:g}, {self.high:g}{right}"

    def check(self, name: str, value: Any) -> Any:
        """Returns `value` as a Python number, or unchanged if it is symbolic.

        Raises:
            InputError: If a concrete value is not a single number in this range.
        """
        if isinstance(value, tf.Variable) and tf.executing_eagerly():
            value = value.read_value()
        if tf.is_symbolic_tensor(value) or isinstance(value, tf.Variable):
            return value
        kind = "a whole number" if self.integer else "a finite number"
        array = np.asarray(value)
        if array.shape or array.dtype.kind not in "iuf":
            raise InputError(f"`{name}` must be {kind} in {self}, found {value!r}.")
        # Through `str`, a float32 0.1 stays 0.1 instead of turning into 0.10000000149.
        number = float(str(array))
        with np.errstate(over="ignore"):
            fits = abs(number) < 2**31 if self.integer else float(np.float32(number)) in self
        if number not in self or not fits:
            why = " (which leaves that range in 32 bits)" if number in self else ""
            raise InputError(f"`{name}` must be {kind} in {self}, found {array}{why}.")
        return int(number) if self.integer else number

    def store(self, number: Any) -> Any:
        """Returns a checked number as a state holds it. TFF refuses an eager tensor there."""
        dtype = np.int32 if self.integer else np.float32
        return tf.reshape(tf.cast(number, dtype), ()) if tf.is_tensor(number) else dtype(number)


NONNEGATIVE = Range()
POSITIVE = Range(include_low=False)
BELOW_ONE = Range(high=1.0)
FRACTION = Range(high=1.0, include_high=True)
COUNT = Range(low=1, integer=True)


@dataclasses.dataclass(frozen=True)
class Hparam:
    """The declaration of one hyperparameter. See `hparam`."""

    default: Any
    valid: Range
    search: Mapping[str, tuple[float, float]]
    skip_at_zero: bool


def hparam(
    default: Any = REQUIRED,
    valid: Range = NONNEGATIVE,
    *,
    client: tuple[float, float] | None = None,
    server: tuple[float, float] | None = None,
    skip_at_zero: bool = False,
) -> Any:
    """Declares a field of a `Rule` as a hyperparameter, which lives in the state.

    Args:
        default: The default value. Without one the argument is required. With `None` the
            hyperparameter is absent until a user gives it.
        valid: The values that are allowed.
        client: The `(low, high)` that a sweep searches when the rule runs on the clients.
        server: The same for the server.
        skip_at_zero: If true, `Rule.update` sees `None` while the value is zero, and can leave
            out the arithmetic.

    Returns:
        A dataclass field.
    """
    search = {role: span for role, span in (("client", client), ("server", server)) if span}
    declaration = Hparam(default, valid, search, skip_at_zero)
    return dataclasses.field(default=default, metadata={"hparam": declaration})


def widen(stored: tf.Tensor, given: Any) -> tf.Tensor:
    """Returns the float64 number that a float32 hyperparameter stands for.

    TFF needs float32 hyperparameters, but float64 weights should see 0.999, not 0.99900001287.

    Args:
        stored: The value in the state.
        given: The value given to the builder. It is used for as long as the state agrees with it;
            after that, a decimal of up to seven digits is recovered.
    """
    plain = tf.cast(stored, tf.float64)
    exponent = tf.floor(tf.math.log(tf.abs(plain) + 1e-300) / math.log(10))
    scale = tf.pow(tf.constant(10, tf.float64), 6 - exponent)
    result = plain
    for candidate in (tf.round(plain * scale) / scale, as_float64(given)):
        result = tf.where(tf.equal(tf.cast(candidate, stored.dtype), stored), candidate, result)
    return result


def as_float64(value: Any) -> tf.Tensor:
    """Converts to float64 without passing a Python float through float32."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
