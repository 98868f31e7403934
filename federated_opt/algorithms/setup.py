"""What an algorithm is combined with, so that it can refuse what would compute the wrong thing."""

import dataclasses
from collections.abc import Collection

from federated_opt.aggregators import Aggregator, routes
from federated_opt.core import curves
from federated_opt.core.auto_names import AUTO
from federated_opt.core.declarations import is_built_in
from federated_opt.core.errors import InputError, listing
from federated_opt.core.protocol import Optimizer
from federated_opt.core.rule import Rule, overrides_method
from federated_opt.core.rule_optimizer import RuleOptimizer

SCHEDULE = "a schedule"
AUTO_RATE = 'the rate "auto"'


@dataclasses.dataclass(frozen=True)
class Setup:
    """What an algorithm is about to run with, which its `check_setup` may refuse.

    Attributes:
        client_optimizer: The clients' optimizer.
        server_optimizer: The server's optimizer.
        aggregator: What combines the updates.
        keeps_state: Whether each client keeps its optimizer's state between its rounds.
        schedules_count_steps: Whether the client optimizer's schedules change it within a round.
    """

    client_optimizer: Optimizer
    server_optimizer: Optimizer
    aggregator: Aggregator
    keeps_state: bool = False
    schedules_count_steps: bool = True

    def require_sgd(self, role: str, reason: str, allowed: Collection[str] = ()) -> set[str]:
        """Refuses any optimizer but `sgdm`, and returns what it adds to plain SGD.

        Args:
            role: "client" or "server".
            reason: Begins the message, and says why the algorithm needs this.
            allowed: The additions to accept: keywords such as "momentum", names of wrappers such
                as "proximal", "a schedule", or 'the rate "auto"'.
        """
        optimizer = self.client_optimizer if role == "client" else self.server_optimizer
        if not isinstance(optimizer, RuleOptimizer) or not _is_sgdm(type(optimizer.rule)):
            raise InputError(f"{reason}, so the {role} optimizer must be this package's sgdm.")
        additions = _additions(optimizer, role == "server" or self.schedules_count_steps)
        if refused := sorted(additions.difference(allowed)):
            may_count_rounds = role == "client" and SCHEDULE in refused
            fix = ' Or set client.schedule_by = "round".' if may_count_rounds else ""
            raise InputError(f"{reason}, so remove from [{role}]: {listing(refused)}.{fix}")
        return additions

    def require_shareable_state(self, reason: str) -> None:
        """Refuses a client optimizer whose state would be wrong if the server held it."""
        optimizer = self.client_optimizer
        if self.keeps_state:
            raise InputError(f"{reason}, so remove `client.keep_state`.")
        if not isinstance(optimizer, RuleOptimizer):
            return
        for part in optimizer.parts:
            averages = overrides_method(part, Rule, "evaluation_weight")
            if averages or getattr(part, "per_round", False) or getattr(part, "is_anchored", False):
                raise InputError(
                    f"{reason}, so clients cannot use {part.name}, which follows their own weights."
                )
            if part.model_slots():
                raise InputError(
                    f"{reason}, so clients cannot use {part.name}, which counts on its own steps."
                )
        has_cycle = any("cycle_length" in rule.declarations() for rule in optimizer.rules)
        if self.schedules_count_steps and (has_cycle or SCHEDULE in _additions(optimizer, True)):
            raise InputError(
                f'{reason}, so its schedule cannot count steps. Set client.schedule_by = "round".'
            )

    def require_own_step_length(self, reason: str) -> None:
        """Refuses the server optimizer `auto`, which heeds only the pseudo-gradient's direction."""
        if finds_its_rate(self.server_optimizer):
            raise InputError(
                f'{reason}, which the server optimizer "auto" would undo. Choose one of the two.'
            )

    def require_mean(self, reason: str) -> None:
        """Refuses an aggregator whose result does not stand for the mean of the updates."""
        if routes.protects(self.aggregator):
            raise InputError(
                f"{reason}, so it cannot use the aggregator {self.aggregator.name}. Use the plain "
                "mean, or another algorithm."
            )


def finds_its_rate(optimizer: Optimizer) -> bool:
    """Returns whether it is the optimizer `auto`, or has that on a side of a partition."""
    rules = optimizer.rules if isinstance(optimizer, RuleOptimizer) else []
    return any(rule.name == AUTO and is_built_in(type(rule)) for rule in rules)


def _is_sgdm(rule: type[Rule]) -> bool:
    return rule.name == "sgdm" and is_built_in(rule)


def _additions(optimizer: RuleOptimizer, counts_schedules: bool) -> set[str]:
    own = curves.curves_of(optimizer.rule)
    additions = {name for name, curve in own.items() if name != "learning_rate" and curve.level}
    additions.update(wrapper.name for wrapper in optimizer.wrappers)
    if "momentum" in additions and getattr(optimizer.rule, "nesterov", False):
        additions.add("nesterov")
    if optimizer.has_auto_rate:
        additions.add(AUTO_RATE)
    parts = optimizer.parts
    if counts_schedules and any(c.factor for p in parts for c in curves.curves_of(p).values()):
        additions.add(SCHEDULE)
    return additions
