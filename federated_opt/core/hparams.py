"""How a hyperparameter is declared and stored."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.validation import Range

# A number, a scalar tensor, a schedule, a function of the step or a function of no arguments.
Value: TypeAlias = Any

REQUIRED: Any = dataclasses.MISSING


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
    role_defaults: Mapping[str, float]


def hparam(
    default: Any = REQUIRED,
    valid: Range = NONNEGATIVE,
    *,
    client: tuple[float, float] | None = None,
    server: tuple[float, float] | None = None,
    search: tuple[float, float] | None = None,
    skip_at_zero: bool = False,
    role_defaults: Mapping[str, float] | None = None,
) -> Any:
    """Declares a field of a `Rule`, `Algorithm` or `Aggregator` as a hyperparameter.

    Args:
        default: The default value. Without one the argument is required. With `None` the
            hyperparameter is absent until a user gives it.
        valid: The values that are allowed.
        client: The `(low, high)` that a sweep searches when the rule runs on the clients.
        server: The same for the server.
        search: The same for an algorithm or aggregator, or for a rule in either role.
        skip_at_zero: If true, `Rule.update` sees `None` while the value is zero, and can leave
            out the arithmetic.
        role_defaults: What an experiment uses for "client" or "server" if it gives no value.
            A folder continues with the value that it recorded.

    Returns:
        A dataclass field.
    """
    spans = {"client": client or search, "server": server or search}
    by_role = {role: span for role, span in spans.items() if span}
    declaration = Hparam(default, valid, by_role, skip_at_zero, role_defaults or {})
    return dataclasses.field(default=default, metadata={"hparam": declaration})


def store(valid: Range, number: Any) -> Any:
    """Returns a checked number as a state holds it. TFF refuses an eager tensor there."""
    dtype = np.int32 if valid.integer else np.float32
    return tf.reshape(tf.cast(number, dtype), ()) if tf.is_tensor(number) else dtype(number)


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
