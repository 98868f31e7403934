"""Examples from NumPy arrays: in memory, or in an NPZ file."""

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError, check_names, log
from federated_opt.simulation.data import examples
from federated_opt.simulation.data.examples import Encoded, Examples
from federated_opt.simulation.experiment import settings

_KEYS = ("x", "y", "client", "x_test", "y_test")
_ALIASES = {"x_train": "x", "y_train": "y", "clients": "client", "client_ids": "client"}


def load_npz(data: settings.Data) -> Examples:
    """Loads a file saved by `np.savez`, with the arrays that `from_mapping` takes."""
    path = examples.existing_file(data.path, "npz", examples.MAX_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            examples.check_bytes(str(path), sum(item.file_size for item in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(
            f"{path} is not a whole NPZ file of number or text arrays ({error}). Save it again "
            "with `np.savez`."
        ) from error
    return from_mapping(arrays, data.task)


def is_array_mapping(mapping: Mapping[Any, Any]) -> bool:
    """Tells named arrays from a mapping of client names to `(x, y)` pairs."""
    return not all(isinstance(value, tuple) for value in mapping.values())


def from_mapping(named: Mapping[str, Any], task: str | None) -> Examples:
    """Takes `x` and `y` and, optionally, `client` (one name per row), `x_test` and `y_test`."""
    arrays = {_ALIASES.get(str(k).lower(), str(k).lower()): np.asarray(v) for k, v in named.items()}
    if len(arrays) < len(named):
        raise InputError(f"Two of the arrays {list(named)} mean the same; keep one.")
    check_names("array", arrays, _KEYS)
    has_test = "x_test" in arrays or "y_test" in arrays
    for name in ("x", "y", *(("x_test", "y_test") if has_test else ())):
        if name not in arrays or not arrays[name].ndim or not len(arrays[name]):
            raise InputError(f"The data needs an array `{name}` with at least one row.")
    for name, other in (("y", "x"), ("client", "x"), ("y_test", "x_test")):
        if name in arrays and arrays[name].shape[:1] != arrays[other].shape[:1]:
            raise InputError(
                f"`{name}` has shape {arrays[name].shape} but `{other}` has {len(arrays[other])} "
                "rows."
            )
    suffixes = ("", "_test") if has_test else ("",)
    x = as_inputs(_join("x", [arrays["x" + suffix] for suffix in suffixes]))
    y, classes = as_labels(_join("y", [arrays["y" + suffix] for suffix in suffixes]), task)
    if classes is not None:
        trained = y[: len(arrays["y"])]
        examples.check_classes("`y`", len(np.unique(trained[trained >= 0])))
    clients, names = None, np.array([])
    if "client" in arrays:
        if arrays["client"].size != len(arrays["x"]):
            raise InputError(
                f"`client` needs one name per row, found shape {arrays['client'].shape}."
            )
        names, clients = np.unique(arrays["client"].reshape(-1), return_inverse=True)
    test_size = len(x) - len(arrays["x"])
    return Examples(y, classes, Encoded(x, y), clients, names.astype(str).tolist(), test_size)


def join_clients(by_client: Mapping[Any, tuple[Any, Any]]) -> dict[str, np.ndarray]:
    """Joins each client's `(x, y)` into the arrays that `from_mapping` takes."""
    for name, (x, y) in by_client.items():
        if len(x) != len(y):
            raise InputError(f"Client {name!r} has {len(x)} inputs but {len(y)} labels.")
    filled = {name: pair for name, pair in by_client.items() if len(pair[0])}
    if not filled:
        raise InputError("No client has any examples.")
    if empty := len(by_client) - len(filled):
        log.warning("Left out %d clients that have no examples.", empty)
    xs, ys = ([np.asarray(pair[side]) for pair in filled.values()] for side in (0, 1))
    clients = np.repeat(list(filled), [len(x) for x in xs])
    return {"x": _join("x", xs), "y": _join("y", ys), "client": clients}


def as_inputs(x: np.ndarray) -> np.ndarray:
    """Returns float32 inputs. Integers stay integers, since they may be pixels or tokens."""
    if x.dtype.kind not in "biuf" or not math.prod(x.shape[1:]):
        raise InputError(f"`x` must hold numbers, found {x.dtype} of shape {x.shape}.")
    x = x[:, None] if x.ndim == 1 else x
    if x.dtype == np.uint8:
        return x
    is_token = x.dtype.kind in "iu" and x.min() >= -(2**31) and x.max() < 2**31
    with np.errstate(over="ignore"):
        return x.astype(np.int32 if is_token else np.float32, copy=False)


def as_labels(y: np.ndarray, task: str | None) -> tuple[np.ndarray, list[str] | None]:
    """Returns class indices and class names or, for regression, rows of float32 and `None`."""
    numeric = y.dtype.kind in "biuf"
    fractional = y.dtype.kind == "f" and bool(np.any(y[np.isfinite(y)] % 1))
    if task == "regression" or (task is None and fractional):
        if not numeric:
            raise InputError(f"Regression needs numbers in `y`, found {y.dtype}.")
        return y.reshape(len(y), -1).astype(np.float32), None
    if numeric and (fractional or not np.isfinite(y).all()):
        raise InputError(
            '`y` has fractions or NaN, so no classes. Mend it, or set data.task = "regression".'
        )
    if y.size == len(y):
        y = y.reshape(-1)
    elif not numeric or y.ndim > 2:
        raise InputError(
            f"`y` needs a label, or a row of class numbers, per example; found {y.shape}."
        )
    elif np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if numeric and y.max() < examples.MAX_CLASSES and y.min() >= (0 if y.ndim == 1 else -1):
        return y.astype(np.int32), [str(index) for index in range(int(y.max()) + 1)]
    names, codes = np.unique(y if numeric else y.astype(str), return_inverse=True)
    examples.check_classes("`y`", len(names))
    return codes.reshape(y.shape).astype(np.int32), names.astype(str).tolist()


def _join(name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"The examples in `{name}` differ in shape: {sorted(shapes)[:3]}.")
    examples.check_bytes(f"`{name}`", sum(part.size * min(part.itemsize, 4) for part in parts))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
