"""Makes a schedule that counts rounds last for the whole run, unless its table gives a length."""

from collections.abc import Mapping
from typing import Any

from federated_opt import schedules


def cycle_length(rounds: int) -> int:
    """Returns the length of one cycle over that many rounds."""
    return max(rounds, int(schedules.CYCLE_LENGTH.low))


def filled_in(table: Mapping[str, Any], rounds: int) -> dict[str, Any]:
    """Returns a copy of `table` in which every schedule that needs a length has one."""
    filled = {
        key: filled_in(value, rounds) if isinstance(value, Mapping) else value
        for key, value in table.items()
    }
    kind = filled.get("schedule")
    if kind == schedules.Cosine.name:
        warmup = filled.get("warmup_steps", 0)
        # The schedule itself reports a warm-up that is not a number.
        left = rounds - warmup if isinstance(warmup, int | float) else rounds
        filled.setdefault("decay_steps", max(1, left))
    elif kind in (schedules.OneCycle.name, schedules.OneCycleMomentum.name):
        filled.setdefault("cycle_length", cycle_length(rounds))
    return filled
