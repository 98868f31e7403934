"""Reads the JSON files of the LEAF benchmark: `user_data` holds each user's `x` and `y`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError
from federated_opt.simulation.data import arrays, file_sets, limits
from federated_opt.simulation.data.examples import Examples
from federated_opt.simulation.experiment import settings

_MAX_FILE_BYTES = 2**30
_CHARACTERS = 128  # ASCII. Any other character becomes 0.


def load(data: settings.Data) -> Examples:
    """Loads a file, a folder of them, or LEAF's own folder that holds `train` and `test`."""
    places = {"data.path": data.path, "data.test_path": data.test_path}
    if data.path is not None and Path(data.path, "train").is_dir():
        places["data.path"] = str(Path(data.path, "train"))
        if data.test_path is None and Path(data.path, "test").is_dir():
            places["data.test_path"] = str(Path(data.path, "test"))
    train, test = (
        file_sets.find(key, place, lambda path: path.suffix.lower() == ".json")
        if place or key == "data.path"
        else []
        for key, place in places.items()
    )
    taken = {path.resolve() for path in test}
    if not (train := [path for path in train if path.resolve() not in taken]):
        raise InputError("`data.test_path` names every file of `data.path`; they must differ.")

    sets: list[dict[str, tuple[np.ndarray, np.ndarray]]] = []
    size = 0
    for paths in filter(None, (train, test)):
        sets.append({})
        for path in paths:
            for user, own in _users(path):
                if user in sets[-1]:
                    raise InputError(
                        f"{path} has the user {user!r}, as an earlier file does. Name any test "
                        "files in `data.test_path`."
                    )
                sets[-1][user] = own
                limits.check_bytes("LEAF's examples", size := size + own[0].nbytes)
    return arrays.from_clients(sets, data.task)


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
