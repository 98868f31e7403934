"""The `[sweep]` table, and the values that one swept key can take."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from federated_opt.core import validation
from federated_opt.core.errors import InputError, check_names
from federated_opt.core.validation import between, option
from federated_opt.experiment.settings import Table

Point: TypeAlias = dict[str, Any]  # A value for each swept key.

CANDIDATE = "candidate"  # The entry of a point that names its candidate.
MAX_TRIALS = 10_000
FEW_TRIALS = 10  # A budget that gives a candidate fewer makes a poor search.
_FAILURES_IN_A_ROW = 3
_EDGE = 0.05  # The share of an interval, at either end, that counts as its edge.


@dataclasses.dataclass(frozen=True)
class Sweep(Table):
    """The `[sweep]` table."""

    prefix = "sweep."

    sampler: str | None = option(None, choices=("grid", "random", "tpe", "gp"))
    trials: int | None = option(None, between(1, MAX_TRIALS))
    seeds: int = option(1, between(1, 100))
    confirm_seeds: int | None = option(None, between(1, 100))
    finalists: int | None = option(None, between(1, 20))
    prune: bool = False
    metric: str | None = None
    direction: str | None = option(None, choices=("maximize", "minimize"))
    score_window: int = option(1, between(1, 10**9))
    target: float | None = option(None, validation.FINITE)
    space: dict = dataclasses.field(default_factory=dict)
    candidates: dict | None = None
    budget: int | None = option(None, between(1, 10**12))
    widen: bool | None = None
    pipeline: str | None = None
    across: dict | None = None

    def __post_init__(self) -> None:
        if self.finalists is not None and self.confirm_seeds is None:
            raise InputError("`sweep.finalists` needs `sweep.confirm_seeds`; set it, such as to 5.")

    @property
    def may_repeat(self) -> bool:
        """Whether trials may meet fresh seeds: to be confirmed, or in a budget's run-off."""
        return bool(self.confirm_seeds or self.budget)

    @property
    def takes_turns(self) -> bool:
        """Whether a trial waits for the evidence that it is chosen on, whatever runs beside it."""
        return self.budget is not None or self.sampler == "gp"


def has_given_up(statuses: Sequence[str]) -> bool:
    """Returns whether so many trials failed in a row that the swept values are not at fault."""
    return list(statuses[-_FAILURES_IN_A_ROW:]) == ["failed"] * _FAILURES_IN_A_ROW


# Keys that may change when a sweep is resumed: no finished trial depends on them.
FREE_KEYS = (
    "sweep.trials",
    "sweep.budget",
    "sweep.confirm_seeds",
    "sweep.finalists",
    "sweep.score_window",
    "sweep.target",
)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A list of values."""

    values: list[Any]

    @property
    def is_numeric(self) -> bool:
        """Whether the values have an order."""
        return all(map(_is_number, self.values))

    def grid(self) -> list[Any]:
        """Returns the values that a grid tries."""
        return self.values

    def extremes(self) -> list[Any]:
        """Returns the values to check before training."""
        return self.values

    def holds(self, value: Any) -> bool:
        """Returns whether a value is among these."""
        return value in self.values

    def position_of(self, value: Any) -> float:
        """Returns where a value lies, from 0 to 1."""
        return (self._in_order().index(value) + 0.5) / len(self.values)

    def value_at(self, position: float) -> Any:
        """Undoes `position_of`."""
        return self._in_order()[int(position * len(self.values))]

    def _in_order(self) -> list[Any]:
        return sorted(self.values) if self.is_numeric else self.values

    def edge(self, value: Any) -> str | None:
        """Returns "lower" or "upper" if a wider range might hold a better value than this."""
        if len(self.values) < 2 or not self.is_numeric:
            return None
        if value == max(self.values):
            return "upper"
        return "lower" if value == min(self.values) and value != 0 else None

    def to_plain(self) -> Any:
        """Returns what `parse` reads."""
        return self.values

    def __str__(self) -> str:
        return ", ".join(map(show, self.values))


@dataclasses.dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`. See `Choice` for the methods."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    points: int | None = None

    is_numeric = True

    def grid(self) -> list[Any]:
        space: Any = np.geomspace if self.log else np.linspace
        values = space(self.low, self.high, self.points or 0)
        return list(dict.fromkeys(round(v) if self.integer else float(f"{v:.6g}") for v in values))

    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    def holds(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def position_of(self, value: float) -> float:
        """Returns 0 for `low` and 1 for `high`, and goes on beyond them."""
        if self.log and value <= 0:
            return -math.inf
        low, point, high = (math.log(v) if self.log else v for v in (self.low, value, self.high))
        return (point - low) / (high - low)

    def value_at(self, position: float) -> float:
        """Undoes `position_of`, to a whole number or to three digits."""
        low, high = self.low, self.high
        value = low * (high / low) ** position if self.log else low + (high - low) * position
        if self.integer:
            return round(value)
        short = float(f"{value:.3g}")
        is_close = abs(self.position_of(short) - position) < 0.002
        value = short if is_close else float(value)
        return min(max(value, low), high) if 0 <= position <= 1 else value

    def edge(self, value: Any) -> str | None:
        position = self.position_of(value)
        return (
            "upper" if position > 1 - _EDGE else "lower" if position < _EDGE and self.low else None
        )

    def to_plain(self) -> Any:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}" + (" (log)" if self.log else "")


Dimension = Choice | Interval


def is_free_range(dimension: Dimension) -> TypeGuard[Interval]:
    """Returns whether a search may try any number in it, and not only a list or `points`."""
    return isinstance(dimension, Interval) and dimension.points is None


def listed_values(dimension: Dimension) -> Sequence[Any] | None:
    """Returns every value that a search can draw from it, unless there is no end to them."""
    if not is_free_range(dimension):
        return dimension.grid()
    return range(int(dimension.low), int(dimension.high) + 1) if dimension.integer else None


def count_points(space: Mapping[str, Dimension]) -> float:
    """Returns how many different settings a space holds, which may be infinity."""
    each = map(listed_values, space.values())
    return math.prod(math.inf if values is None else len(values) for values in each)


def is_a_rate(key: str) -> bool:
    """Returns whether a swept key is an optimizer's rate, or the level of its schedule."""
    return key.removesuffix(".value") in ("client.learning_rate", "server.learning_rate")


def agrees(point: Point, values: Point) -> bool:
    """Returns whether a point has all of these values."""
    return all(point.get(key) == value for key, value in values.items())


def entries(space: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the entries of `[sweep.space]`, whether or not their dotted keys were quoted."""
    for name, value in space.items():
        if isinstance(value, Mapping) and value and not {"low", "high", "log"} & value.keys():
            yield from entries(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def parse(name: str, entry: Any, integer: bool = False) -> Dimension:
    """Checks one entry of the space. `integer` says that its key takes whole numbers only."""
    if isinstance(entry, list) and entry:
        if len(set(map(as_param, entry))) < len(entry):
            raise InputError(f"The space lists a value of `{name}` twice; remove one.")
        return Choice(entry)
    if not isinstance(entry, Mapping):
        raise InputError(
            f"In the space, `{name}` needs a list of values or a range such as "
            f"{{ low = 1e-4, high = 1.0, log = true }}, found {entry!r}."
        )
    check_names(f"key in the range of `{name}`", entry, ("low", "high", "log", "integer", "points"))
    try:
        return _interval(entry, integer)
    except InputError as error:
        raise InputError(f"In the range of `{name}`: {error}") from error


def parse_all(space: Mapping[str, Any]) -> dict[str, Dimension]:
    """Like `parse`, for entries by their dotted keys."""
    return {name: parse(name, entry) for name, entry in space.items()}


def _interval(entry: Mapping[str, Any], integer: bool) -> Interval:
    integer = validation.check("integer", entry.get("integer", integer), bool)
    low, high = (
        validation.check(end, entry.get(end), int if integer else float, validation.FINITE)
        for end in ("low", "high")
    )
    if low >= high:
        raise InputError("it needs `low` below `high`.")
    log = validation.check("log", entry.get("log", False), bool)
    if log and low <= 0:
        raise InputError("`log = true` needs `low` above 0.")
    points = entry.get("points")
    if points is not None:
        points = validation.check("points", points, int, between(2, MAX_TRIALS))
    return Interval(low, high, log, integer, points)


def as_param(value: Any) -> Any:
    """Returns a value as Optuna can store it: tables and lists become JSON."""
    return value if isinstance(value, str | int | float) else json.dumps(value, sort_keys=True)


def identity(point: Point) -> frozenset:
    """Returns a key that is equal for equal points."""
    return frozenset((key, as_param(value)) for key, value in point.items())


def show(value: Any) -> str:
    """Formats a setting briefly, for people."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name} = {show(item)}" for name, item in value.items()) + "}"
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
