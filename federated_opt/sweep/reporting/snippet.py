"""Writes an experiment's optimizers as Python to paste into TFF."""

import importlib.resources
from collections.abc import Mapping
from typing import Any

from federated_opt.simulation.experiment import names, settings


def for_tff(experiment: Mapping[str, Any]) -> str:
    """Returns code that builds TFF's FedAvg for the user's `model_fn`, and notes what it lacks."""
    client, server = experiment["client"], experiment["server"]
    length = (
        f"{client['steps']} local steps"
        if "steps" in client
        else f"{client['epochs']} local epoch(s)"
    )
    notes = [
        f"Tuned with {experiment['clients_per_round']} clients a round, {experiment['rounds']} "
        f"rounds, batches of {client['batch_size']} and {length}."
    ]
    if "cohort" in experiment:
        notes.append("The conditions in [cohort] are yours to bring about when you choose clients.")
    if client["keep_state"]:
        notes.append("Clients kept their optimizer state, which TFF's FedAvg cannot do.")
    if client["schedule_by"] == "round":
        notes.append("Client schedules counted rounds; in TFF's FedAvg they count local steps.")
    if _is_an_algorithm(server["optimizer"]):
        notes.append(
            f"The server ran {server['optimizer']}, which TFF's FedAvg cannot; plain averaging "
            "stands in."
        )
        server = {"optimizer": "sgdm", "learning_rate": server["learning_rate"]}
    for table in settings.ROUND_TABLES:
        if table in experiment:
            name = names.short(experiment[table]["name"])
            notes.append(f"It ran with the {table} {name}, which this process leaves out.")
    if server["optimizer"] == "schedule_free_adamw" or "average_weights" in server:
        notes.append(
            "Evaluate server_optimizer.evaluation_weights(state.finalizer, trainable_weights)."
        )
    lines = [
        "import tensorflow_federated as tff",
        "import federated_opt as fo",
        "",
        *(f"# {n}" for n in notes),
    ]
    lines += _optimizer("client_optimizer", client) + _optimizer("server_optimizer", server)
    lines += [
        "process = tff.learning.algorithms.build_weighted_fed_avg(",
        "    model_fn, client_optimizer_fn=client_optimizer, server_optimizer_fn=server_optimizer",
        ")",
    ]
    return "\n".join(lines)


def _is_an_algorithm(name: str) -> bool:
    """Each built-in algorithm has a file of its name, and its registry would load TensorFlow."""
    folder = importlib.resources.files("federated_opt") / "algorithms"
    return f"{name}.py" in [file.name for file in folder.iterdir()]


def _optimizer(variable: str, table: Mapping[str, Any]) -> list[str]:
    name = table["optimizer"].removeprefix("federated_opt:")
    if names.mark_of(name) == "python":
        return [f"{variable} = ...  # The optimizer that you gave in Python."]
    builder = f"fo.build_{name}"
    if names.mark_of(name):
        builder = f"build_{names.short(name)}"
    elif ":" in name:
        builder = names.short(name)
    config = {k: v for k, v in table.items() if k not in ("optimizer", *settings.Client.own_keys())}
    # A table that is no schedule holds the keywords of a wrapper.
    wrappers = {k: v for k, v in config.items() if isinstance(v, Mapping) and "schedule" not in v}
    return [
        f"{variable} = {builder}(",
        *(f"    {_argument(k, v)}," for k, v in config.items() if k not in wrappers),
        ")",
        *(f"{variable} = fo.{w}({variable}, {_arguments(v)})" for w, v in wrappers.items()),
    ]


def _arguments(table: Mapping[str, Any]) -> str:
    return ", ".join(_argument(name, value) for name, value in table.items() if name != "schedule")


def _argument(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            f"{name}=fo.schedules.{value['schedule'].title().replace('_', '')}({_arguments(value)})"
        )
    return f"{name}={value!r}"
