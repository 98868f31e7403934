"""Reads the JSON files of the LEAF benchmark: `user_data` holds each user's `x` and `y`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError, log
from federated_opt.data import arrays, file_sets, limits
from federated_opt.data.examples import Examples
from federated_opt.experiment import settings

_MAX_FILE_BYTES = 2**30
_CHARACTERS = 128  # ASCII. Any other character becomes 0.
_Users = dict[str, tuple[np.ndarray, np.ndarray]]


def load(data: settings.Data) -> Examples:
    """Loads a file, a folder of them, or LEAF's own folder that holds `train` and `test`."""
    named = file_sets.paths_of(data)
    if data.path is not None and Path(data.path, "train").is_dir():
        named["train"] = str(Path(data.path, "train"))
        if Path(data.path, "test").is_dir():
            named.setdefault("test", str(Path(data.path, "test")))

    sets: dict[str, _Users] = {}
    size = 0
    for name, paths in file_sets.find_sets(named, lambda p: p.suffix.lower() == ".json").items():
        users = sets[name] = {}
        for path in paths:
            for user, own in _users(path):
                if user in users:
                    raise InputError(
                        f"{path} has the user {user!r}, as an earlier file does. Name any test "
                        "files in `data.test_path`."
                    )
                users[user] = own
                limits.check_bytes("LEAF's examples", size := size + own[0].nbytes)
    _leave_out_new_characters(sets)
    return arrays.from_clients(sets, data.task)


def _leave_out_new_characters(sets: dict[str, _Users]) -> None:
    """Text has rare characters, and a model has no output for one that training lacks."""
    train, *held_out = sets.values()
    if not all(x.dtype == np.int32 and y.dtype == "U1" for x, y in train.values() if len(y)):
        return
    known, count = list(set().union(*(np.unique(y) for _, y in train.values()))), 0
    for users in held_out:
        for user, (x, y) in users.items():
            if y.dtype == "U1" and y.shape == x.shape[:1]:
                kept = np.isin(y, known)
                users[user], count = (x[kept], y[kept]), count + np.count_nonzero(~kept)
    if count:
        log.warning("Left out %d held-out rows whose next character no training row has.", count)


def _users(path: Path) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for a JSON file; split it by users.")
    try:
        for user, own in json.loads(path.read_bytes())["user_data"].items():
            yield user, _as_arrays(own["x"], own["y"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not whole JSON with LEAF's `user_data`, and in that `x` and `y` with rows "
            f"of equal length ({error!r:.100})."
        ) from error


def _as_arrays(x: list[Any], y: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    inputs, targets = np.asarray(x), np.asarray(y)
    if inputs.dtype.kind == "f":
        return inputs.astype(np.float32), targets
    is_next_character = inputs.dtype.kind == "U" and inputs.ndim == 1 and targets.dtype == "U1"
    if is_next_character and len(set(map(len, x))) == 1:
        codes = inputs.view(np.int32).reshape(len(x), -1)
        return np.where(codes < _CHARACTERS, codes, 0), targets
    return inputs, targets
