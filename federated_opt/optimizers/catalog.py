"""Describes every rule from its declarations."""

import dataclasses
import inspect
from typing import Any

from federated_opt.core.declarations import Declared
from federated_opt.core.rule import RULES, Rule

_SHARED = {field.name for field in dataclasses.fields(Rule)}


def list_optimizers() -> dict[str, dict[str, Any]]:
    """Returns every registered rule by name, as `fedopt optimizers` shows them.

    Each entry has a `summary`, its `roles`, `source` and `differences`, and its own `keywords`.
    A keyword has a `default` unless it is required and, if it is a hyperparameter, its `valid`
    range and its `search` range by role.
    """
    return {name: describe(rule) for name, rule in RULES.all().items()}


def describe(rule: type[Rule]) -> dict[str, Any]:
    """Returns one entry of `list_optimizers`."""
    return {
        "summary": (inspect.getdoc(rule) or "").partition("\n")[0],
        "roles": list(rule.roles),
        "source": rule.source,
        "differences": rule.differences,
        "keywords": keywords(rule),
    }


def keywords(part: type[Declared]) -> dict[str, dict[str, Any]]:
    """Describes the keywords of a rule or wrapper, without those that every rule has."""
    described: dict[str, dict[str, Any]] = {}
    for name, parameter in inspect.signature(part).parameters.items():
        if name in _SHARED:
            continue
        described[name] = (
            {} if parameter.default is parameter.empty else {"default": parameter.default}
        )
        if declared := part.declarations().get(name):
            described[name].update(valid=str(declared.valid), search=dict(declared.search))
    return described
