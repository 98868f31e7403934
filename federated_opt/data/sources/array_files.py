"""Reads NumPy's files, without pickle."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from federated_opt.core.errors import InputError
from federated_opt.data import arrays, examples, limits
from federated_opt.data.nests import Nest


def load_npz(path: str | None, key: str = "data.path") -> dict[str, np.ndarray]:
    """Loads a file saved by `np.savez`."""
    return _read_file(path, "npz", key)


def load_inputs(path: Path) -> Nest:
    """Loads an NPY file, the array `x` of an NPZ file, or else all of its arrays by name."""
    named = _read_file(str(path), path.suffix.lower().lstrip("."))
    for name, array in named.items():
        if arrays.usual_name(name) == "x" or len(named) == 1:
            return array
    return named


def _read_file(name: str | None, kind: str, key: str = "data.path") -> dict[str, np.ndarray]:
    path = examples.existing_file(name, kind, limits.MAX_BYTES, key)
    try:
        if kind == "npy":
            return {"x": np.load(path, allow_pickle=False)}
        with zipfile.ZipFile(path) as archive:
            limits.check_bytes(str(path), sum(item.file_size for item in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(
            f"{path} is not a whole {kind.upper()} file of number or text arrays ({error}). Save "
            "it again with NumPy."
        ) from error
