"""Makes a schedule that counts rounds last for the whole run, unless its table gives a length."""

from collections.abc import Mapping
from typing import Any

from federated_opt import schedules
from federated_opt.core.errors import InputError, log
from federated_opt.experiment import settings

_LENGTHS = {
    schedules.Cosine.name: "decay_steps",
    schedules.OneCycle.name: "cycle_length",
    schedules.OneCycleMomentum.name: "cycle_length",
}


def steps_of(experiment: settings.Experiment, name: str) -> int | None:
    """Returns how many steps a table's schedules see in the run. For batches it is `None`."""
    if name == "client" and experiment.client.schedule_by != "round":
        return None
    if name == "server" and isinstance(wrapper := experiment.server.config.get("accumulate"), dict):
        period = wrapper.get("steps", 1)
        if _is_a_number(period) and period >= 1:
            return max(1, int(experiment.rounds // period))
    return experiment.rounds


def cycle_length(steps: int) -> int:
    """Returns the length of one cycle over that many steps."""
    return max(steps, int(schedules.CYCLE_LENGTH.low))


def filled_in(table: Mapping[str, Any], steps: int | None, key: str) -> dict[str, Any]:
    """Returns a copy of the table at `key`, in which every schedule that needs a length has one."""
    filled = {
        name: filled_in(value, steps, f"{key}.{name}") if isinstance(value, Mapping) else value
        for name, value in table.items()
    }
    length = _LENGTHS.get(str(filled.get("schedule")))
    if length is None:
        return filled
    if steps is None:
        if length not in filled:
            raise InputError(
                f"The schedule in `{key}` counts a client's batches, so it needs `{length}`. Give "
                'that, or set client.schedule_by = "round" to have it last for the whole run.'
            )
    elif length == "cycle_length":
        filled.setdefault(length, cycle_length(steps))
    elif _is_a_number(warmup := filled.get("warmup_steps", 0)):
        decay = filled.setdefault(length, max(1, steps - warmup))
        if _is_a_number(decay) and warmup + decay < steps and not filled.get("alpha"):
            log.warning(
                "`%s` decays to 0 after %d of its %d steps, and stays there. To decay over the "
                "whole run, set `%s.decay_steps` to %d.",
                *(key, warmup + decay, steps, key, steps - warmup),
            )
    return filled


def _is_a_number(value: Any) -> bool:
    """What is not a number is left for the schedule or the wrapper to refuse."""
    return isinstance(value, int | float)
