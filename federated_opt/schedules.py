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
from typing_extensions import dataclass_transform

from federated_opt.core import config, hparams
from federated_opt.core.curves import Schedule
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import COUNT, FRACTION, NONNEGATIVE, REQUIRED
from federated_opt.core.validation import option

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


@dataclass_transform(frozen_default=True)
def _schedule(schedule: type[_S]) -> type[_S]:
    """Makes a schedule a frozen dataclass that configs can name."""
    config.SCHEDULES[schedule.name] = dataclasses.dataclass(frozen=True)(schedule)
    return schedule


@dataclasses.dataclass(frozen=True)
class _FromValue(Schedule):
    """A schedule that is given its highest value, and checks each field against its range."""

    value: float = option(REQUIRED, NONNEGATIVE)

    def __post_init__(self) -> None:
        vars(self).update(config.checked_options(self))
        for field in dataclasses.fields(self):
            if valid := field.metadata.get("valid"):
                vars(self)[field.name] = valid.check(field.name, getattr(self, field.name))


def _periods(step: tf.Tensor, decay_steps: int, staircase: bool) -> tf.Tensor:
    return tf.floor(step / decay_steps) if staircase else step / decay_steps


@_schedule
class Constant(_FromValue):
    """Always `value`."""

    name = "constant"

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(step)


@_schedule
class Warmup(_FromValue):
    """Rises in equal steps to `value`, then holds: `value * min(1, (n + 1) / warmup_steps)`."""

    name = "warmup"
    warmup_steps: int = option(REQUIRED, COUNT)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return tf.minimum((step + 1) / self.warmup_steps, 1)


@_schedule
class Cosine(_FromValue):
    """After a warm-up as in `Warmup`, half a cosine down to `alpha * value` in `decay_steps`."""

    name = "cosine"
    decay_steps: int = option(REQUIRED, COUNT)
    alpha: float = option(0.0, FRACTION)
    warmup_steps: int = option(0, _STEPS)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        progress = tf.clip_by_value((step - self.warmup_steps) / self.decay_steps, 0, 1)
        decayed = self.alpha + (1 - self.alpha) * (1 + tf.cos(math.pi * progress)) / 2
        return decayed * tf.minimum((step + 1) / max(self.warmup_steps, 1), 1)


@_schedule
class Exponential(_FromValue):
    """`value * decay_rate ** (n / decay_steps)`. With `staircase` the quotient is rounded down."""

    name = "exponential"
    decay_rate: float = option(REQUIRED, FRACTION)
    decay_steps: int = option(1, COUNT)
    staircase: bool = False

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        periods = _periods(step, self.decay_steps, self.staircase)
        return tf.pow(hparams.as_float64(self.decay_rate), periods)


@_schedule
class InverseTime(_FromValue):
    """`value / (1 + decay_rate * n / decay_steps)`. With `staircase`, as in `Exponential`."""

    name = "inverse_time"
    decay_rate: float = option(REQUIRED, NONNEGATIVE)
    decay_steps: int = option(1, COUNT)
    staircase: bool = False

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return 1 / (1 + self.decay_rate * _periods(step, self.decay_steps, self.staircase))


@_schedule
class Piecewise(Schedule):
    """`values[0]` at first, and `values[i + 1]` once `boundaries[i]` steps have been taken."""

    name = "piecewise"
    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        boundaries = tuple(_STEPS.check("boundaries", b) for b in tf.nest.flatten(self.boundaries))
        values = tuple(NONNEGATIVE.check("values", v) for v in tf.nest.flatten(self.values))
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


@_schedule
class OneCycle(_FromValue):
    """Up from a tenth of `value` for 10% of the cycle, level for 40%, back down for 50%.

    Past the cycle it decays exponentially, by a factor of about e per cycle length.
    """

    name = "one_cycle"
    cycle_length: int = option(REQUIRED, CYCLE_LENGTH)

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return one_cycle_factors(step, self.cycle_length)[0]


@_schedule
class OneCycleMomentum(OneCycle):
    """The mirror of `OneCycle`: with a `value` of 0.95, down to 0.85 while the rate is highest."""

    name = "one_cycle_momentum"

    def factor(self, step: tf.Tensor) -> tf.Tensor:
        return one_cycle_factors(step, self.cycle_length)[1]
