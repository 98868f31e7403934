"""What to tell a user who gives an optimizer a role in which it cannot do its work."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from federated_opt.core import curves
from federated_opt.core.declarations import bind
from federated_opt.core.layers import Split
from federated_opt.core.protocol import Optimizer
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.rounds.client_optimizer import ClientOptimizer
from federated_opt.rounds.definition import Round


def of(
    definition: Round, steps: np.ndarray | None = None, rounds: int | None = None
) -> Iterator[str]:
    """Yields warnings, given each client's steps in a round and the rounds, if they are known."""
    yield from _for_clients(definition.client.optimizer, steps, rounds or 1)
    if isinstance(server := definition.method.server, RuleOptimizer):
        yield from _wrong_role(server, "server")
        idle, cause = _slow_start(server)
        if rounds and rounds <= idle:
            yield f"{cause}, and the server takes one step a round. Raise `rounds`."


def _for_clients(clients: ClientOptimizer, steps: np.ndarray | None, rounds: int) -> Iterator[str]:
    if not isinstance(optimizer := clients.optimizer, RuleOptimizer):
        return
    yield from _wrong_role(optimizer, "client")
    for rule in optimizer.rules:
        if rule.is_anchored and clients.keep_state:
            yield (
                f"{rule.name} measures each step from the weights at its first one, so a client "
                "that keeps its state drifts back from the server's model. Remove `keep_state`."
            )
    if clients.is_held_by_server:
        return
    idle, cause = _slow_start(optimizer)
    if steps is None:
        # Few clients take a single step, so that alone is not worth a warning on every use.
        who = "a client that takes no more" if idle > 1 and not clients.keep_state else None
    else:
        count = np.count_nonzero(
            (steps > 0) & (steps * (rounds if clients.keep_state else 1) <= idle)
        )
        who = f"{count} of the {len(steps)} clients, which take no more" if count else None
    if who and clients.keep_state:
        yield f"{cause}. So it will not train {who} in the whole run. Give them more steps."
    elif who:
        yield (
            f"{cause}, and a client starts anew each round. So it will not train {who}. Give "
            "clients more steps, set `keep_state`, or use it on the server."
        )


def for_fine_tuning(optimizer: Optimizer, steps: int | None) -> Iterator[str]:
    """Yields a warning if so many steps from a new state achieve nothing."""
    if steps and isinstance(optimizer, RuleOptimizer):
        idle, cause = _slow_start(optimizer)
        if steps <= idle:
            yield f"{cause}, and fine-tuning starts anew. Raise `fine_tune.steps`."


def _wrong_role(optimizer: RuleOptimizer, role: str) -> Iterator[str]:
    for rule in optimizer.rules:
        if role not in rule.roles:
            meant = " or ".join(rule.roles)
            yield f"{rule.name} is meant as a {meant} optimizer, but here it is the {role}'s."


def _slow_start(optimizer: RuleOptimizer) -> tuple[int, str]:
    """Returns how many steps from a new state achieve nothing, and a sentence that says so."""
    idle, name = _idle_steps(optimizer)
    steps = "step" if idle == 1 else f"{idle} steps"
    return idle, f"{name} moves the weights little or not at all in its first {steps}"


def _idle_steps(optimizer: RuleOptimizer) -> tuple[int, str]:
    idle, name = _with_numbers(optimizer.rule).idle_steps(), optimizer.rule.name
    for wrapper in optimizer.wrappers:
        if isinstance(wrapper, Split):
            idle, name = max((idle, name), _idle_steps(wrapper.otherwise))
        elif (period := _with_numbers(wrapper).steps_per_update()) > 1:
            idle, name = (idle + 1) * period - 1, f"{name} with {wrapper.name}"
    return idle, name


def _with_numbers(part: Any) -> Any:
    return bind(part, {name: curve.level for name, curve in curves.curves_of(part).items()})
