"""Chooses the loader for `data.source`, or for data given in Python."""

from collections.abc import Collection, Mapping
from typing import Any

from federated_opt.core.errors import InputError, unknown_name
from federated_opt.simulation.data import arrays, client_data, images, text
from federated_opt.simulation.data.examples import Examples
from federated_opt.simulation.experiment import settings, user_code


def _load_csv(data: settings.Data) -> Examples:
    from federated_opt.simulation.data import tables  # pandas and scikit-learn are slow to import.

    return tables.load_csv(data)


# The keys that a loader may read. All others of `[data]` belong to the split.
SOURCE_KEYS = (
    "path",
    "task",
    "label",
    "client",
    "drop",
    "categorical",
    "missing",
    "threshold",
    "decimal",
    "encoding",
    "sequence_length",
)
_BUILT_IN = {
    "digits": (images.load_digits, []),
    "fashion_mnist": (images.load_fashion_mnist, ["path"]),
    "shakespeare": (text.load_shakespeare, ["path", "encoding", "sequence_length"]),
    "npz": (arrays.load_npz, ["path", "task"]),
    "csv": (_load_csv, [key for key in SOURCE_KEYS if key != "sequence_length"]),
}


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
    is_pair = isinstance(value, tuple) and len(value) == 2
    train, test = value if is_pair and client_data.is_client_data(value[0]) else (value, None)
    if client_data.is_client_data(train):
        _refuse_others(data, ["path", "task", "label", "drop"])
        return client_data.from_client_data(train, test, data)
    _refuse_others(data, ["path", "task"])
    if is_pair and all(isinstance(side, tuple) for side in value):
        value = dict(zip(("x", "y", "x_test", "y_test"), (*value[0], *value[1]), strict=True))
    elif is_pair:
        value = {"x": value[0], "y": value[1]}
    elif isinstance(value, list) and all(isinstance(item, tuple) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        raise InputError(
            "The data must be a ClientData, `(x, y)`, a dictionary of arrays, or `(x, y)` pairs by "
            f"client; found {type(value).__name__}."
        )
    named = value if arrays.is_array_mapping(value) else arrays.join_clients(value)
    return arrays.from_mapping(named, data.task)
