"""Has the client optimizer fine-tune at one constant rate, whatever schedules it has."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.core.protocol import Optimizer
from federated_opt.core.rule import Rule, overrides_method
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.experiment import settings
from federated_opt.rounds.client_optimizer import first_hparams
from federated_opt.rounds.state import Broadcast

_LOOKS = 200  # At a schedule, to find its highest point.


class Rate(NamedTuple):
    """How fine-tuning differs from the first round.

    Attributes:
        hparams: The hyperparameters that are replaced.
        clock: Where the schedules are held, or `None` if they follow the steps.
    """

    hparams: dict[str, float]
    clock: int | None

    def applied_to(self, broadcast: Broadcast) -> Broadcast:
        """Returns the first round's broadcast with these values."""
        own, shared = broadcast.client_settings, broadcast.settings
        old: Any = own.optimizer_hparams
        new = {name: tf.constant(value, old[name].dtype) for name, value in self.hparams.items()}
        return broadcast._replace(
            client_settings=own._replace(optimizer_hparams=type(old)(old, **new) if new else old),
            settings=shared._replace(rounds_done=shared.rounds_done + (self.clock or 0)),
        )


def of(experiment: settings.Experiment, optimizer: Optimizer) -> Rate:
    """Holds a scheduled rate at its highest point, and scales that to `fine_tune.learning_rate`."""
    rate, by_round = experiment.fine_tune.learning_rate, experiment.client.schedule_by == "round"
    clock = 0 if by_round else None
    if rate is None:
        if by_round and isinstance(optimizer, RuleOptimizer) and _is_scheduled(optimizer):
            clock, _ = _highest_factor(optimizer, experiment.rounds)
        return Rate({}, clock)

    hparams = first_hparams(optimizer)
    if "learning_rate" not in hparams:
        raise InputError("The client optimizer has no rate; remove `fine_tune.learning_rate`.")
    if "otherwise_learning_rate" in hparams:
        raise InputError(
            "The clients' partition has several rates; remove `fine_tune.learning_rate`."
        )
    if not isinstance(optimizer, RuleOptimizer):
        return Rate({"learning_rate": rate}, clock)
    if _is_scheduled(optimizer):
        clock, factor = _highest_factor(optimizer, _LOOKS)
        if not factor > 0:
            raise InputError(
                f"The clients' schedule is 0 in its first {_LOOKS} steps, so it cannot be scaled "
                "to `fine_tune.learning_rate`. Start it above 0."
            )
        rate /= factor
    # This rule's warm-up counts its own steps, and ignores the clock.
    no_warmup = {"warmup_steps": 0} if optimizer.rule.name == "schedule_free_adamw" else {}
    return Rate({"learning_rate": rate, **no_warmup}, clock)


def _is_scheduled(optimizer: RuleOptimizer) -> bool:
    rule = optimizer.rule
    has_own_schedule = overrides_method(rule, Rule, "scheduled_rate")
    return has_own_schedule or callable(getattr(rule, "learning_rate", None))


def _highest_factor(optimizer: RuleOptimizer, length: int) -> tuple[int, float]:
    """Returns when, within so many steps, the rate is highest, and the schedule's factor then."""
    state = optimizer.set_hparams(optimizer.initialize(()), {"learning_rate": 1.0})
    clocks = np.linspace(0, length - 1, min(length, _LOOKS)).round().astype(int).tolist()
    factors = {clock: float(optimizer.learning_rate_at(state, clock)) for clock in clocks}
    return max(factors.items(), key=lambda entry: entry[1])
