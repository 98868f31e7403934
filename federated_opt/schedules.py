"""Ready-made schedules, for any hyperparameter of any optimizer.

A schedule is called with the number of steps already taken, so the first step is 0. Its `value` is
the highest point of its curve: that is the number `get_hparams` shows and `set_hparams` rescales.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import tensorflow as tf

from federated_opt.core import config, hparams
from federated_opt.core.curves import Schedule
from federated_opt.core.errors import InputError

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "InverseTime",
    "OneCycle",
    "OneCycleMomentum",
    "Piecewise",
    "Schedule",
    "Warmup",
]

_S = TypeVar("_S", bound=Schedule)
_STEPS = hparams.Range(integer=True)
# A tenth of the cycle is warm-up, and that must be a step at least.
CYCLE_LENGTH = hparams.Range(low=10, integer=True)


def _registered(schedule: type[_S]) -> type[_S]:
    config.SCHEDULES[schedule.name] = schedule
    return schedule


def _check(schedule: Schedule, **ranges: hparams.Range) -> None:
    vars(schedule).update(config.checked_options(schedule))
    for name, valid in {"value": hparams.NONNEGATIVE, **ranges}.items():
        object.__setattr__(schedule, name, valid.check(name, getattr(schedule, name)))


def _periods(step: tf.Tensor, decay_steps: int, staircase: bool) -> tf.Tensor:
    return tf.floor(step / decay_steps) if staircase else step / decay_steps


@_registered
@dataclasses.dataclass(frozen=True)
class Constant(Schedule):
    """Always `value`."""

    name = "constant"
    value: float

    def __post_init__(self) -> None:
        _check(self)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(step)


@_registered
@dataclasses.dataclass(frozen=True)
class Warmup(Schedule):
    """Rises in equal steps to `value`, then holds: `value * min(1, (n + 1) / warmup_steps)`."""

    name = "warmup"
    value: float
    warmup_steps: int

    def __post_init__(self) -> None:
        _check(self, warmup_steps=hparams.COUNT)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return tf.minimum((step + 1) / self.warmup_steps, 1)


@_registered
@dataclasses.dataclass(frozen=True)
class Cosine(Schedule):
    """After a warm-up as in `Warmup`, half a cosine down to `alpha * value` in `decay_steps`."""

    name = "cosine"
    value: float
    decay_steps: int
    alpha: float = 0.0
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        _check(self, decay_steps=hparams.COUNT, alpha=hparams.FRACTION, warmup_steps=_STEPS)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        progress = tf.clip_by_value((step - self.warmup_steps) / self.decay_steps, 0, 1)
        decayed = self.alpha + (1 - self.alpha) * (1 + tf.cos(math.pi * progress)) / 2
        return decayed * tf.minimum((step + 1) / max(self.warmup_steps, 1), 1)


@_registered
@dataclasses.dataclass(frozen=True)
class Exponential(Schedule):
    """`value * decay_rate ** (n / decay_steps)`. With `staircase` the quotient is rounded down."""

    name = "exponential"
    value: float
    decay_rate: float
    decay_steps: int = 1
    staircase: bool = False

    def __post_init__(self) -> None:
        _check(self, decay_rate=hparams.FRACTION, decay_steps=hparams.COUNT)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        periods = _periods(step, self.decay_steps, self.staircase)
        return tf.pow(hparams.as_float64(self.decay_rate), periods)


@_registered
@dataclasses.dataclass(frozen=True)
class InverseTime(Schedule):
    """`value / (1 + decay_rate * n / decay_steps)`. With `staircase`, as in `Exponential`."""

    name = "inverse_time"
    value: float
    decay_rate: float
    decay_steps: int = 1
    staircase: bool = False

    def __post_init__(self) -> None:
        _check(self, decay_rate=hparams.NONNEGATIVE, decay_steps=hparams.COUNT)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return 1 / (1 + self.decay_rate * _periods(step, self.decay_steps, self.staircase))


@_registered
@dataclasses.dataclass(frozen=True)
class Piecewise(Schedule):
    """`values[0]` at first, and `values[i + 1]` once `boundaries[i]` steps have been taken."""

    name = "piecewise"
    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        boundaries = tuple(_STEPS.check("boundaries", b) for b in tf.nest.flatten(self.boundaries))
        values = tuple(hparams.NONNEGATIVE.check("values", v) for v in tf.nest.flatten(self.values))
        if len(values) != len(boundaries) + 1:
            raise InputError(f"`values` needs {len(boundaries) + 1} entries, found {list(values)}.")
        if any(first >= second for first, second in itertools.pairwise(boundaries)):
            raise InputError(f"`boundaries` must increase, found {list(boundaries)}.")
        vars(self).update(boundaries=boundaries, values=values, value=max(values))

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        factors = tf.constant(
            [v / self.value if self.value else 1 for v in self.values], tf.float64
        )
        passed = step[..., None] >= tf.constant(self.boundaries, tf.float64)
        return tf.gather(factors, tf.reduce_sum(tf.cast(passed, tf.int32), axis=-1))


def one_cycle_factors(step: tf.Tensor, cycle_length: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the factors of `OneCycle` and `OneCycleMomentum`. The length may be symbolic."""
    # A length set through a TFF process cannot be checked, and must not give NaN.
    length = tf.maximum(hparams.as_float64(cycle_length), CYCLE_LENGTH.low)
    warmup, hold, decay = length // 10, (4 * length) // 10, length // 2
    end = warmup + hold + decay
    height = tf.clip_by_value(tf.minimum(step / warmup, (end - step) / decay), 0, 1)
    tail = tf.pow(1 - 1 / end, tf.maximum(step - end, 0))
    return (0.1 + 0.9 * height) * tail, 1 - height * (0.1 / 0.95)


@_registered
@dataclasses.dataclass(frozen=True)
class OneCycle(Schedule):
    """Up from a tenth of `value` for 10% of the cycle, level for 40%, back down for 50%.

    Past the cycle it decays exponentially, by a factor of about e per cycle length.
    """

    name = "one_cycle"
    value: float
    cycle_length: int

    def __post_init__(self) -> None:
        _check(self, cycle_length=CYCLE_LENGTH)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return one_cycle_factors(step, self.cycle_length)[0]


@_registered
@dataclasses.dataclass(frozen=True)
class OneCycleMomentum(OneCycle):
    """The mirror of `OneCycle`: with a `value` of 0.95, down to 0.85 while the rate is highest."""

    name = "one_cycle_momentum"

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return one_cycle_factors(step, self.cycle_length)[1]
