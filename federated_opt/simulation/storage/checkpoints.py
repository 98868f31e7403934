"""A run's whole progress in one NPZ file: named arrays, and a JSON record. No pickle."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core import structures
from federated_opt.core.errors import InputError
from federated_opt.migrations import formats, older_checkpoints
from federated_opt.rounds.state import ByPart, ClientState, ServerState
from federated_opt.simulation.judging.drops import Drops
from federated_opt.simulation.progress import Best, Peak, Private, Progress
from federated_opt.simulation.storage import files

SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    NotImplementedError,
)


class Checkpoint(NamedTuple):
    """The content of a checkpoint, with the arrays of any format as the newest names them."""

    path: Path
    record: dict[str, Any]
    arrays: dict[str, np.ndarray]


def save(path: Path, progress: Progress, identity: Mapping[str, Any]) -> None:
    """Replaces the checkpoint. `identity` is what a resumed run has to match."""
    clients = progress.clients.clients()
    record = {
        "format_version": formats.NEWEST,
        **identity,
        "history": progress.history,
        "divergence": progress.divergence,
        "peak": progress.peak,
        "drops": list(progress.drops.items()),
        "clients_with_state": clients,
        "best_round": progress.best and progress.best.round,
        "best_clients": progress.best and progress.best.private.clients,
    }
    stored = _stored(progress.server, progress.clients.states_of(clients), progress.best)
    named = zip(structures.labels("state", stored), tf.nest.flatten(stored), strict=True)
    files.write_npz(
        path, {"record": np.frombuffer(json.dumps(record).encode(), np.uint8), **dict(named)}
    )


def load(path: Path) -> Checkpoint:
    """Reads a checkpoint. The archive's checksums catch damage."""
    try:
        arrays = files.read_npz(path)
        record = json.loads(arrays.pop("record").tobytes())
        version = record["format_version"]
        record, arrays = older_checkpoints.upgraded(record, arrays)
    except SIGNS_OF_DAMAGE as error:
        raise _damaged(path) from error
    formats.check(path, version)
    return Checkpoint(path, record, arrays)


def restore(checkpoint: Checkpoint, fresh: Progress) -> Progress:
    """Returns the stored progress, in the structures of a run that has not begun."""
    path, record, arrays = checkpoint
    clients = record["clients_with_state"]
    best = None
    if best_round := record.get("best_round"):
        owners = record.get("best_clients") or []
        private = Private(owners, fresh.clients.states_of(owners).private)
        best = Best(best_round, fresh.server.weights, private)
    template = _stored(fresh.server, fresh.clients.states_of(clients), best)
    tensors = []
    for name, like in zip(
        structures.labels("state", template), tf.nest.flatten(template), strict=True
    ):
        # A process of TFF may start late, and its state may grow.
        is_open = name.startswith("state['processes']")
        array = arrays.get(name, like if is_open or 0 in like.shape else None)
        if array is None or not (is_open or array.shape == like.shape):
            raise _damaged(path)
        tensor = tf.convert_to_tensor(array)
        tensors.append(tensor if tensor.dtype == like.dtype else tf.cast(tensor, like.dtype))
    stored = tf.nest.pack_sequence_as(template, tensors)
    shared, held = ByPart(**stored["shared"]), stored["client_optimizer"]
    server = ServerState(stored["weights"], stored["server"], shared, held, stored["processes"])
    states = ClientState(stored["clients"], ByPart(**stored["memory"]), stored["private"])
    rows = list(record["history"])
    store = fresh.clients.with_states(clients, states)
    if best is not None:
        private = best.private._replace(arrays=tuple(map(np.asarray, stored["best_private"])))
        best = Best(best.round, stored["best"], private)
    peak = record["peak"] and Peak(*record["peak"])
    drops = {client: Drops(*own) for client, own in record["drops"]}
    return Progress(server, store, rows, len(rows), record["divergence"], best, peak, drops)


def _stored(server: ServerState, clients: ClientState, best: Best | None) -> dict[str, Any]:
    """The paths in this structure name the arrays, so they are part of the format."""
    return {
        "weights": server.weights,
        "server": server.optimizer,
        "shared": server.shared._asdict(),
        "client_optimizer": server.client_optimizer,
        "processes": server.processes,
        "clients": clients.optimizer,
        "memory": clients.memory._asdict(),
        "private": clients.private,
        "best": best.weights if best else (),
        "best_private": best.private.arrays if best else (),
    }


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged. Restore it from a copy, or start again with another `--out`."
    )
