"""Builds the client's and the server's optimizer from their tables."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import federated_opt.optimizers
import federated_opt.schedules  # noqa: F401  Both register what experiment files can name.
from federated_opt.core import registry, rule_optimizer
from federated_opt.core.errors import InputError, check_names
from federated_opt.core.protocol import Optimizer
from federated_opt.core.rule import Rule
from federated_opt.simulation import fedexp
from federated_opt.simulation.experiment import settings, user_code

ROLES = ("client", "server")
# For keywords that a builder requires. Changing one would change what stored experiments mean.
_DEFAULTS: dict[tuple[str, str], dict[str, float]] = {
    (name, role): {"learning_rate": rate, **others}
    for name, role, rate, others in [
        ("sgdm", "client", 0.05, {}),
        ("sgdm", "server", 1.0, {}),
        ("sgdp", "client", 0.05, {}),
        ("sgdp", "server", 1.0, {}),
        ("rmsprop", "client", 1e-3, {}),
        ("rmsprop", "server", 3e-3, {}),
        ("adagrad", "client", 0.05, {}),
        ("adagrad", "server", 0.3, {}),
        ("yogi", "client", 1e-2, {}),
        ("yogi", "server", 1e-2, {}),
        ("one_cycle_adamw", "client", 3e-3, {"weight_decay": 1e-5, "cycle_length": 100}),
        ("one_cycle_adamw", "server", 1e-2, {"weight_decay": 1e-4}),
    ]
}


def find_rule(name: Any, role: str) -> type[Rule]:
    """Returns the rule that an experiment names for a role."""
    if isinstance(name, str) and ":" in name:
        rule = getattr(user_code.load(name), "rule", None)
        if rule is None:
            raise InputError(f"{name} must be a builder that `federated_opt.register` returned.")
        return rule
    rules = {**registry.RULES, fedexp.FedExP.name: fedexp.FedExP}
    check_names(f"{role} optimizer", [name], rules)
    if role == "client" and rules[name] is fedexp.FedExP:
        raise InputError("fedexp compares the clients' updates, so it is for the server only.")
    return rules[name]


def keywords(rule: type[Rule], role: str) -> list[str]:
    """Returns every key that a role's table may hold beside this rule."""
    own = getattr(settings.Experiment(), role).own_keys()
    return ["optimizer", *inspect.signature(rule).parameters, *registry.WRAPPERS, *own]


def build(
    experiment: settings.Experiment, role: str
) -> tuple[rule_optimizer.RuleOptimizer, dict[str, Any]]:
    """Returns a role's optimizer, and its config with every default filled in."""
    config = getattr(experiment, role).config
    rule = find_rule(config["optimizer"], role)
    check_names(f"{role} keyword for {rule.name}", config, keywords(rule, role))
    if role == "client" and "average_weights" in config:
        raise InputError(
            "Only the server's weights are evaluated; move average_weights to [server]."
        )
    defaults = dict(_DEFAULTS.get((rule.name, role), {}))
    counts_rounds = role == "server" or experiment.client.schedule_by == "round"
    if "cycle_length" in rule.declarations() and counts_rounds:
        defaults["cycle_length"] = max(experiment.rounds, 10)
    try:
        optimizer = registry.build_from(rule, {**defaults, **config})
    except InputError as error:
        raise InputError(f"In [{role}]: {error}") from error
    resolved = describe(optimizer)
    if resolved["optimizer"] == rule.name:
        resolved["optimizer"] = config["optimizer"]  # It may be `module:builder`.
    return optimizer, resolved


def levels(optimizer: Optimizer) -> Any:
    """Returns the hyperparameters that an optimizer starts with."""
    return optimizer.get_hparams(optimizer.initialize(()))


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the config or, for an optimizer that has none, a record that cannot be run."""
    name = type(optimizer).__name__
    if isinstance(optimizer, rule_optimizer.RuleOptimizer):
        try:
            return optimizer.get_config()
        except InputError:
            name = rule_optimizer.parts_of(optimizer)[0].name
    values = {key: float(str(value)) for key, value in levels(optimizer).items()}
    return {"optimizer": f"<python {name}>", **values}


def structure(optimizer: Optimizer) -> object:
    """Returns a key that is equal for optimizers that differ only in what their state holds."""
    config = describe(optimizer)
    if config["optimizer"].startswith("<"):
        return optimizer
    in_state = levels(optimizer)

    def strip(table: Mapping[str, Any]) -> dict[str, Any]:
        stripped = dict(table)
        for name, value in table.items():
            if name in registry.WRAPPERS:
                stripped[name] = strip(value)
            elif name in in_state:
                stripped[name] = {**value, "value": None} if isinstance(value, Mapping) else None
        return stripped

    rule = rule_optimizer.parts_of(optimizer)[0]  # type: ignore[arg-type]
    return type(rule), json.dumps(strip(config), sort_keys=True)
