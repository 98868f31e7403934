"""Chooses the loader for `data.source`, or for data given in Python."""

import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError, unknown_name
from federated_opt.simulation.data import (
    array_files,
    arrays,
    client_data,
    image_folders,
    images,
    leaf,
    synthetic,
    text,
)
from federated_opt.simulation.data.examples import Examples
from federated_opt.simulation.experiment import settings, user_code


def _tables() -> types.ModuleType:
    from federated_opt.simulation.data import tables  # pandas and scikit-learn are slow to import.

    return tables


_TABLE_KEYS = (
    "task",
    "label",
    "client",
    "drop",
    "keep",
    "day_first",
    "merge_spellings",
    "categorical",
    "missing",
    "threshold",
    "decimal",
    "standardize_label",
)
_TABLE_FILE_KEYS = ("path", "test_path", "encoding", "header", "sheet", "reader", *_TABLE_KEYS)
# The keys that a loader may read. All others of `[data]` belong to the split.
SOURCE_KEYS = (*_TABLE_FILE_KEYS, "sequence_length", "image_size", "beta")
_BUILT_IN: dict[str, tuple[Callable[[settings.Data], Examples], Collection[str]]] = {
    "digits": (images.load_digits, []),
    "fashion_mnist": (images.load_fashion_mnist, ["path"]),
    "shakespeare": (text.load_shakespeare, ["path", "encoding", "sequence_length"]),
    "npz": (array_files.load_npz, ["path", "task"]),
    "csv": (lambda data: _tables().load(data), _TABLE_FILE_KEYS),
    "table": (lambda data: _tables().load(data), _TABLE_FILE_KEYS),
    "images": (image_folders.load, ["path", "test_path", "image_size"]),
    "leaf": (leaf.load, ["path", "test_path", "task"]),
    "synthetic": (synthetic.load, ["beta"]),
}


def identity(data: settings.Data) -> str:
    """Returns a text that is equal for settings that load the same examples."""
    own = synthetic.own_keys(data) if data.source == "synthetic" else {}
    return repr([own, *(getattr(data, name) for name in ("source", *SOURCE_KEYS))])


def load(data: settings.Data, given: Any = None) -> Examples:
    """Loads the examples that `[data]` describes, or `given` in their place."""
    if given is not None:
        return _from_python(given, data)
    if data.source.startswith("tff:"):
        _refuse_others(
            data, ["path", "sequence_length" if "shakespeare" in data.source else "label"]
        )
        return client_data.load_tff(data)
    if ":" in data.source:
        function = user_code.load(data.source)
        return _from_python(function(data.path) if data.path else function(), data)
    if data.source not in _BUILT_IN:
        raise InputError(
            unknown_name("`data.source`", data.source, [*_BUILT_IN, "tff:NAME", "module:function"])
        )
    loader, keys = _BUILT_IN[data.source]
    _refuse_others(data, keys)
    return loader(data)


def _refuse_others(data: settings.Data, keys: Collection[str]) -> None:
    for key in SOURCE_KEYS:
        if key not in keys and getattr(data, key) is not None:
            raise InputError(
                f"`data.{key}` does not apply to the source {data.source!r}; remove it, or set "
                "`data.source`."
            )


def _from_python(value: Any, data: settings.Data) -> Examples:
    if hasattr(value, "columns"):
        _refuse_others(data, ["path", *_TABLE_KEYS])
        return _tables().from_frame(value, data)
    is_pair = isinstance(value, tuple) and len(value) == 2
    train, test = value if is_pair and client_data.is_client_data(value[0]) else (value, None)
    if client_data.is_client_data(train):
        _refuse_others(data, ["path", "task", "label", "drop"])
        return client_data.from_client_data(train, test, data)
    if _are_whole_tables(value, data):
        raise InputError(
            "Several DataFrames are not read as one table. Join them with `pd.concat` and name "
            "the clients' column in `data.client`, or give `(x, y)` for each."
        )
    _refuse_others(data, ["path", "task"])
    by_client = [_by_client(side) for side in (value if is_pair else [value])]
    if all(by_client):
        return arrays.from_clients(by_client, data.task)
    if is_pair and all(isinstance(side, tuple) for side in value):
        value = {**arrays.named_parts(value[0]), **arrays.named_parts(value[1], "_test")}
    elif isinstance(value, tuple):
        value = arrays.named_parts(value)
    if not isinstance(value, Mapping):
        raise InputError(
            "The data must be a ClientData, a DataFrame, `(x, y)`, a dictionary of arrays, or "
            f"`(x, y)` pairs by client; found {type(value).__name__}."
        )
    return arrays.from_mapping(value, data.task)


def _are_whole_tables(value: Any, data: settings.Data) -> bool:
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if (
        not isinstance(parts, list | tuple)
        or not parts
        or not all(hasattr(part, "columns") for part in parts)
    ):
        return False
    if isinstance(value, Mapping):
        return "x" not in map(arrays.usual_name, value)
    return isinstance(value, list) or bool(data.label) or len(set(map(len, parts))) > 1


def _by_client(value: Any) -> Mapping[Any, Any]:
    """Returns each client's tuple, or nothing if the value has another form."""
    clients = dict(enumerate(value)) if isinstance(value, list) else value
    if not isinstance(clients, Mapping):
        return {}
    are_examples = (
        isinstance(own, tuple) and not any(map(np.isscalar, own)) for own in clients.values()
    )
    return clients if all(are_examples) else {}
