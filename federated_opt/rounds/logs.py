"""The values of `client.log` and `server.log`, which pass by the uploads and every state."""

import re
from typing import TypeAlias

import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.core.hparams import Value, as_float64

Logs: TypeAlias = dict[str, tf.Tensor]  # Float64 scalars by name.

_MOST_IN_STEPS = 32
_STEPS = "the local steps"
_OWN_COLUMNS = re.compile(
    "round|round_seconds|train_loss|bytes_up|bytes_down|(dropped_|absent_)?clients"
    "|(global_|fine_tuned_)?(validation|test)_.*"
)


class Logbook:
    """Learns, while a round is traced, which names are logged in which part of it."""

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}

    def page(self, part: str = _STEPS) -> "Page":
        """Returns what collects the values of one part of a round, in the current graph."""
        return Page(self._parts, part)

    def no_steps(self) -> tf.Tensor:
        """Returns the sums of the values that are logged in the local steps, before the first.

        A loop must know its shapes before its body shows the names, so there is room to spare.
        """
        return tf.zeros(_MOST_IN_STEPS, tf.float64)

    def with_step(self, sums: tf.Tensor, step: Logs) -> tf.Tensor:
        """Adds one step's values to those sums."""
        if len(names := self._in_steps()) > _MOST_IN_STEPS:
            raise InputError(f"Log at most {_MOST_IN_STEPS} names in {_STEPS}.")
        if not step:
            return sums
        values = tf.stack([step.get(name, as_float64(0.0)) for name in names])
        return sums + tf.pad(values, [[0, _MOST_IN_STEPS - len(names)]])

    def means(self, sums: tf.Tensor, steps: tf.Tensor) -> Logs:
        """Returns each value's mean over the steps."""
        return {name: sums[i] / as_float64(steps) for i, name in enumerate(self._in_steps())}

    def _in_steps(self) -> list[str]:
        return [name for name, part in self._parts.items() if part == _STEPS]


class Page:
    """Call it with a name and a value.

    Attributes:
        values: What has been logged.
    """

    def __init__(self, parts: dict[str, str], part: str) -> None:
        self._parts, self._part = parts, part
        self._graph = tf.compat.v1.get_default_graph()
        self.values: Logs = {}

    def __call__(self, name: str, value: Value) -> None:
        """Notes a value, or refuses one that could not become a column."""
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
            raise InputError(f"Log under a name of letters, digits and underscores, not {name!r}.")
        if _OWN_COLUMNS.fullmatch(name):
            raise InputError(f"{name!r} is kept for the run's own figures; log under another name.")
        if name in self.values or self._parts.setdefault(name, self._part) != self._part:
            raise InputError(f"{name!r} is logged twice; give each value a name of its own.")
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise InputError(f"Log {name!r} outside `tf.cond` and `tf.while_loop`.")
        if (number := as_float64(value)).shape.num_elements() != 1:
            raise InputError(
                f"The logged {name!r} must be one number, but has shape {number.shape}. Reduce it, "
                "as with `tf.norm`."
            )
        self.values[name] = tf.reshape(number, ())
