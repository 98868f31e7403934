"""Examples from arrays, by name or by client."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, check_names, log
from federated_opt.simulation.data import examples, labels, limits, nests
from federated_opt.simulation.data.examples import Encoded, Examples
from federated_opt.simulation.data.nests import Nest, Padded

_PARTS = ("x", "y", "sample_weight", "client")
_KEYS = (*_PARTS, *(f"{part}_test" for part in _PARTS))
_ALIASES = {"x_train": "x", "y_train": "y", "clients": "client", "client_ids": "client"}

# `x` and `y` as nests, and maybe `sample_weight` and `client`.
ExampleSet: TypeAlias = dict[str, Nest]


def usual_name(name: object) -> str:
    """Returns the name that `from_mapping` knows an array by, such as `x` for `X_train`."""
    return _ALIASES.get(str(name).lower(), str(name).lower())


def from_mapping(named: Mapping[str, Any], task: str | None) -> Examples:
    """Takes `x` and `y`, and optionally `sample_weight`, `client` and the same with `_test`."""
    given = {usual_name(name): value for name, value in named.items()}
    if len(given) < len(named):
        raise InputError(f"Two of the arrays {list(named)} mean the same; keep one.")
    check_names("array", given, _KEYS)
    columns = _ColumnOrder()
    sets = [
        _read_set({p: columns.align(p, given[p + end]) for p in _PARTS if p + end in given}, end)
        for end in ("", "_test")
        if not end or any(name.endswith(end) for name in given)
    ]
    return from_sets(sets, task, columns=columns.names)


def from_clients(by_client: Sequence[Mapping[Any, Any]], task: str | None) -> Examples:
    """Takes each client's `(x, y)` or `(x, y, sample_weight)`: for training, and maybe testing."""
    columns = _ColumnOrder()

    def read_client(name: Any, own: Any) -> ExampleSet:
        try:
            parts = {part: columns.align(part, value) for part, value in named_parts(own).items()}
            return nests.read_together(parts)
        except InputError as error:
            raise InputError(f"In client {name!r}: {error}") from error

    sets = [
        join_clients({name: read_client(name, own) for name, own in clients.items()})
        for clients in by_client
    ]
    return from_sets(sets, task, columns=columns.names)


def named_parts(parts: Sequence[Any], ending: str = "") -> dict[str, Any]:
    """Names the entries of `(x, y)` or `(x, y, sample_weight)`."""
    if len(parts) not in (2, 3) or parts[1] is None:
        raise InputError(
            "Examples are `(x, y)` or `(x, y, sample_weight)`. For a model that learns from `x` "
            "alone, give `x` as `y` too."
        )
    pairs = zip(_PARTS, parts, strict=False)
    return {name + ending: part for name, part in pairs if part is not None}


def join_clients(by_client: Mapping[Any, ExampleSet], lengths_may_vary: bool = False) -> ExampleSet:
    """Joins clients' examples, and adds each row's `client`."""
    filled = {name: own for name, own in by_client.items() if own and nests.count_rows(own["x"])}
    if not filled:
        raise InputError("No client has any examples.")
    if empty := len(by_client) - len(filled):
        log.warning("Left out %d clients that have no examples.", empty)
    sizes = [nests.count_rows(own["x"]) for own in filled.values()]
    return {
        **_join(list(filled.values()), lengths_may_vary),
        "client": np.repeat(list(filled), sizes),
    }


def from_sets(sets: Sequence[ExampleSet], task: str | None, **details: Any) -> Examples:
    """Takes a training set and maybe a test set. `details` are further fields of `Encoded`."""
    joined, train_size = _join(sets), nests.count_rows(sets[0]["x"])
    x, read = as_inputs(joined["x"]), labels.read(joined["y"], task)
    if read.classes is not None:
        trained = read.labels[:train_size]
        limits.check_classes("`y`", len(np.unique(trained[trained >= 0])))
    encoded = Encoded(x, read.labels, **as_targets(joined), **details)
    return Examples(
        encode=encoded,
        test_size=nests.count_rows(x) - train_size,
        **read._asdict(),
        **_owners([one.get("client") for one in sets]),
    )


def as_inputs(x: Nest) -> Nest:
    """Returns inputs in the dtypes that the model is given."""
    if not isinstance(x, np.ndarray) or x.dtype.kind in "US":
        return nests.map_arrays(_as_keras_takes_it, x)
    if x.dtype.kind not in "biuf" or not math.prod(x.shape[1:]):
        raise InputError(f"`x` must hold numbers or text, found {x.dtype} of shape {x.shape}.")
    x = x[:, None] if x.ndim == 1 else x
    with np.errstate(over="ignore"):
        return examples.narrowed(x.astype(examples.joined_dtype([x.dtype]), copy=False))


def as_targets(parts: ExampleSet) -> dict[str, Nest]:
    """Returns the `targets` and the `sample_weight` of `Encoded`."""
    y, weights = parts["y"], parts.get("sample_weight", ())
    floatx = tf.keras.backend.floatx()
    for array in nests.arrays_in(weights):
        if array.dtype.kind not in "biuf" or (array < 0).any():
            raise InputError("`sample_weight` must hold numbers from 0 up.")
    weights = nests.map_arrays(lambda array: nests.values_of(array).astype(floatx), weights)
    if isinstance(y, Padded):
        real = y.is_real().astype(floatx)
        weights = real * (weights.reshape(len(real), -1) if nests.is_present(weights) else 1)
    if nests.arrays_in(y)[0].dtype.kind in "US":
        return {"sample_weight": weights}

    def as_target(array: Any) -> np.ndarray:
        values = _as_keras_takes_it(nests.values_of(array))
        return values.astype(np.int32) if values.dtype == bool else values

    return {"targets": nests.map_arrays(as_target, y), "sample_weight": weights}


class _ColumnOrder:
    """Puts the columns of later DataFrames in the order of the first."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}

    def align(self, part: str, value: Any) -> Any:
        if not hasattr(value, "columns") or not value.columns.is_unique:
            return value
        names = [str(column) for column in value.columns]
        first = self.names.setdefault(part, names)
        if odd := set(first) ^ set(names):
            raise InputError(f"Not every DataFrame in `{part}` has the column {min(odd)!r}.")
        return value.set_axis(names, axis=1)[first]


def _read_set(parts: Mapping[str, Any], ending: str) -> ExampleSet:
    for part in ("x", "y"):
        if part not in parts:
            raise InputError(f"The data needs an array `{part}{ending}`.")
    named = nests.read_together({part + ending: value for part, value in parts.items()})
    if not nests.count_rows(named[f"x{ending}"]):
        raise InputError(f"The data needs an array `x{ending}` with at least one row.")
    return {name.removesuffix(ending): nest for name, nest in named.items()}


def _join(sets: Sequence[ExampleSet], lengths_may_vary: bool = False) -> ExampleSet:
    joined = {
        part: nests.concatenate(part, [one[part] for one in sets], lengths_may_vary)
        for part in ("x", "y")
    }
    if weighted := [one["sample_weight"] for one in sets if "sample_weight" in one]:

        def weights_of(one: ExampleSet) -> Nest:
            if "sample_weight" in one:
                return one["sample_weight"]
            rows = nests.count_rows(one["x"])
            return nests.map_arrays(
                lambda like: np.ones((rows, *nests.values_of(like).shape[1:])), weighted[0]
            )

        weights = [weights_of(one) for one in sets]
        joined["sample_weight"] = nests.concatenate(
            "sample_weight", weights, isinstance(joined["y"], Padded)
        )
    return joined


def _as_keras_takes_it(array: Any) -> Any:
    if isinstance(array, Padded):
        log.warning(
            "The examples differ in length, and are padded to %d, with zeros unless `padded_batch` "
            "chose another value. The model should mask that value.",
            array.values.shape[1],
        )
        return array._replace(values=_as_keras_takes_it(array.values))
    if array.dtype.kind not in "biufUS":
        raise InputError(f"The data must hold numbers or text, found {array.dtype}.")
    if array.dtype.kind == "U":
        return np.char.encode(array)
    with np.errstate(over="ignore"):
        is_float = array.dtype.kind == "f"
        return array.astype(tf.keras.backend.floatx(), copy=False) if is_float else array


def _owners(by_set: Sequence[np.ndarray | None]) -> dict[str, Any]:
    """Returns the fields of `Examples` that say whose each row is."""
    train, test = (*by_set, None)[:2]
    for names in (train, test):
        if names is not None and (not isinstance(names, np.ndarray) or names.size != len(names)):
            raise InputError("`client` needs one name per row.")
    if train is None:
        if test is not None:
            raise InputError("`client_test` needs `client`, which names the training rows' owners.")
        return {}
    distinct, clients = np.unique(train.reshape(-1), return_inverse=True)
    index = {name: number for number, name in enumerate(distinct.astype(str).tolist())}
    if test is not None:
        test = np.array(
            [index.setdefault(n, len(index)) for n in test.ravel().astype(str).tolist()]
        )
    return {"clients": clients, "client_names": list(index), "test_clients": test}
