"""A run's whole progress in one NPZ file: named arrays, and a JSON record. No pickle."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core import structures
from federated_opt.core.errors import InputError
from federated_opt.simulation.storage import files
from federated_opt.simulation.trainer import Progress, Trainer

FORMAT_VERSION = 1


def save(path: Path, training: Trainer, identity: Mapping[str, Any]) -> None:
    """Replaces the checkpoint. `identity` is what a resumed run has to match."""
    progress = training.progress
    record = {
        "format_version": FORMAT_VERSION,
        **identity,
        "history": training.history[: progress.rounds],
        "divergence": progress.divergence,
        "clients_with_state": sorted(progress.client_states),
    }
    stored = _stored(progress)
    named = zip(structures.labels("state", stored), tf.nest.flatten(stored), strict=True)
    encoded = np.frombuffer(json.dumps(record).encode(), np.uint8)
    files.write_npz(path, {"record": encoded, **{name: tensor.numpy() for name, tensor in named}})


def load(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns a checkpoint's record and arrays. The archive's checksums catch damage."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        record = json.loads(arrays.pop("record").tobytes())
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        ValueError,
        NotImplementedError,
    ) as error:
        raise _damaged(path) from error
    files.check_format(path, record["format_version"], FORMAT_VERSION)
    return record, arrays


def restore(
    path: Path, training: Trainer, record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Puts a new `Trainer` where the checkpoint left off."""
    fresh = training.progress.server
    client_states = dict.fromkeys(record["clients_with_state"], training.new_client_state())
    template = _stored(Progress(fresh, client_states))
    tensors = []
    for name, like in zip(
        structures.labels("state", template), tf.nest.flatten(template), strict=True
    ):
        if name not in arrays or arrays[name].shape != like.shape:
            raise _damaged(path)
        tensors.append(tf.cast(arrays[name], like.dtype))
    stored = tf.nest.pack_sequence_as(template, tensors)
    training.history = list(record["history"])
    rounds = len(training.history)
    broadcast = fresh.broadcast._replace(weights=stored["weights"], rounds_done=tf.constant(rounds))
    server = fresh._replace(broadcast=broadcast, optimizer=stored["server"])
    training.progress = Progress(server, stored["clients"], rounds, record["divergence"])


def _stored(progress: Progress) -> dict[str, Any]:
    """The paths in this structure name the arrays, so they are part of the format."""
    server = progress.server
    return {
        "weights": server.broadcast.weights,
        "server": server.optimizer,
        "clients": dict(progress.client_states),
    }


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged. Restore it from a copy, or start again with another `--out`."
    )
