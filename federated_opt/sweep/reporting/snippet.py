"""Writes an experiment's optimizers as Python to paste into TFF."""

from collections.abc import Mapping
from typing import Any

from federated_opt.simulation.experiment import settings

# The names in `registry.WRAPPERS`, which cannot be loaded without TensorFlow.
WRAPPERS = ("freeze", "proximal", "lookahead", "average_weights")


def for_tff(experiment: Mapping[str, Any]) -> str:
    """Returns code that builds TFF's FedAvg for the user's `model_fn`, and notes what it lacks."""
    client, server = experiment["client"], experiment["server"]
    notes = [
        f"Tuned with {experiment['clients_per_round']} clients a round, {experiment['rounds']} "
        f"rounds, batches of {client['batch_size']} and {client['epochs']} local epoch(s)."
    ]
    if client["keep_state"]:
        notes.append("Clients kept their optimizer state, which TFF's FedAvg cannot do.")
    if client["schedule_by"] == "round":
        notes.append("Client schedules counted rounds; in TFF's FedAvg they count local steps.")
    if server["optimizer"] == "fedexp":
        notes.append("The server ran FedExP, which TFF's FedAvg cannot; plain averaging stands in.")
        server = {"optimizer": "sgdm", "learning_rate": server["learning_rate"]}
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
    for role, table in (("client", client), ("server", server)):
        lines += _optimizer(f"{role}_optimizer", table)
    lines += [
        "process = tff.learning.algorithms.build_weighted_fed_avg(",
        "    model_fn, client_optimizer_fn=client_optimizer, server_optimizer_fn=server_optimizer",
        ")",
    ]
    return "\n".join(lines)


def _optimizer(variable: str, table: Mapping[str, Any]) -> list[str]:
    name = table["optimizer"]
    own = name.rpartition(":")[2]
    if not own.isidentifier():
        return [f"{variable} = ...  # The optimizer that you gave in Python."]
    builder = own if ":" in name else f"fo.build_{name}"
    not_keywords = ("optimizer", *settings.Client.own_keys(), *WRAPPERS)
    keywords = {k: v for k, v in table.items() if k not in not_keywords}
    lines = [
        f"{variable} = {builder}(",
        *(f"    {_argument(k, v)}," for k, v in keywords.items()),
        ")",
    ]
    return lines + [
        f"{variable} = fo.{w}({variable}, {_arguments(table[w])})" for w in WRAPPERS if w in table
    ]


def _arguments(table: Mapping[str, Any]) -> str:
    return ", ".join(_argument(name, value) for name, value in table.items() if name != "schedule")


def _argument(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            f"{name}=fo.schedules.{value['schedule'].title().replace('_', '')}({_arguments(value)})"
        )
    return f"{name}={value!r}"
