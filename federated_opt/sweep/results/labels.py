"""Calls methods and models what the field calls them."""

from collections.abc import Collection
from typing import Any

from federated_opt.core.errors import listing
from federated_opt.experiment import names, settings
from federated_opt.sweep.planning.dimensions import CANDIDATE, show
from federated_opt.sweep.results.outcomes import Outcome

_BY_SERVER = {"fed_adam": "FedAdam", "fed_yogi": "FedYogi", "fed_adagrad": "FedAdagrad"}


def method(outcome: Outcome) -> str:
    """Returns a name such as "FedAvgM", or "FedOpt (adamw server)"."""
    if CANDIDATE in outcome.point or outcome.is_of_a_pipeline:
        return outcome.candidate
    client, server, algorithm, aggregator = map(outcome.named, settings.NAMING_TABLES)
    has_momentum = server == "sgdm" and outcome.setting("server", "momentum")
    by_server = "FedAvgM" if has_momentum else _BY_SERVER.get(server)
    if len(auto_roles := outcome.auto_roles) == 2:
        by_server = "auto"
    if algorithm != settings.Algorithm.default_name:
        declared = built_in(outcome.experiment, "algorithm")
        parts = [(declared.title or declared.__name__) if declared else algorithm]
    else:
        parts = [] if by_server else ["FedAvg" if server == "sgdm" else "FedOpt"]
    if "proximal" in outcome.experiment.get("client", {}):
        parts = [*(part for part in parts if part not in ("FedAvg", "FedOpt")), "FedProx"]
    parts += [by_server] if by_server else [f"{server} server"] * (server != "sgdm")
    parts += [f"{client} clients"] * (client != "sgdm")
    parts += ["auto client rate"] * (auto_roles == ["client"])
    if aggregator != settings.Aggregator.default_name:
        parts.append(aggregator)
    elif outcome.point.get("aggregator.weighting") == "uniform":
        parts.append("uniform")
    first, *others = parts + ["hparams changed"] * bool(outcome.hparam_changes)
    return f"{first} ({', '.join(others)})" if others else first


def point(outcome: Outcome, condition: Collection[str] = ()) -> str:
    """Lists the swept values, without the names that `method` shows, and any later changes."""
    hidden = (CANDIDATE, *settings.METHOD_KEYS, *condition)
    parts = [f"{key} = {show(value)}" for key, value in outcome.point.items() if key not in hidden]
    return ", ".join(parts + [listing(changes(outcome), most=4)] * bool(outcome.hparam_changes))


def changes(outcome: Outcome) -> list[str]:
    """Describes each change of a hyperparameter during a run."""
    return [
        "{hparam} = {value:g} after round {after_round}".format(**c) for c in outcome.hparam_changes
    ]


def model(outcome: Outcome) -> str:
    """Says what was trained."""
    if outcome.is_of_a_pipeline:
        name = outcome.experiment["sweep"]["pipeline"]
        return "your pipeline" + f" {names.with_module(name)}" * (name != names.FROM_PYTHON)
    table = outcome.experiment.get("model", {})
    name = table.get("name", settings.Model.name)
    if name == names.FROM_PYTHON:
        return "a Keras model given in Python"
    return names.with_module(name) + (f" with {table['units']} units" if "units" in table else "")


def is_federated(outcome: Outcome) -> bool:
    """Returns whether it has a server, which a baseline lacks."""
    if (algorithm := built_in(outcome.experiment, "algorithm")) is None:
        return True
    from federated_opt.experiment import resolve  # `built_in` has loaded TensorFlow by now.

    return "server" not in resolve.unused_keys(algorithm)


def built_in(experiment: Any, table: str) -> Any:
    """Returns the class that a table names, if it is this package's. A user's is never loaded."""
    if table not in experiment:
        return None
    # It loads TensorFlow, which a report on plain optimizers does without.
    from federated_opt.experiment.given import BASES

    name = experiment[table].get("name", "").removeprefix("federated_opt:")
    return BASES[table].registry.built_in.get(name)
