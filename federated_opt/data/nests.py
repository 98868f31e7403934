"""Inputs and targets as nests of NumPy arrays, each with a row per example."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError, listing
from federated_opt.core.round_part import Nest
from federated_opt.data import limits

_MOST_ARRAYS_IN_A_LIST = 16


class Padded(NamedTuple):
    """Examples of several lengths, filled up along their first axis."""

    values: Any
    lengths: Any

    def is_real(self) -> np.ndarray:
        """Returns, for each example and position, whether it is no padding."""
        return np.arange(self.values.shape[1]) < self.lengths[:, None]


def read_together(named: Mapping[str, Any]) -> dict[str, Nest]:
    """Reads values that describe the same examples, such as `x` and `y`."""
    known = [rows for value in named.values() if (rows := _certain_rows(value)) is not None]
    nests = {name: read(name, value, next(iter(known), None)) for name, value in named.items()}
    first_name, first = next(iter(nests.items()))
    for name, nest in nests.items():
        for array in tf.nest.flatten(nest):
            if len(array) != count_rows(first):
                raise InputError(
                    f"`{name}` has shape {array.shape} but `{first_name}` has "
                    f"{count_rows(first)} rows."
                )
    return nests


def read(name: str, value: Any, rows: int | None = None) -> Nest:
    """Returns a user's value as a nest. `rows` tells a list of arrays from a list of examples."""
    if isinstance(value, Mapping) and value:
        return {key: read(f"{name}[{key!r}]", item, rows) for key, item in value.items()}
    if _may_be_several_arrays(value):
        is_short = len(value) <= min(_MOST_ARRAYS_IN_A_LIST, (_rows_of_arrays(value[0]) or 0) - 1)
        if is_short if rows is None else len(value) != rows:
            return tuple(read(f"{name}[{i}]", item, rows) for i, item in enumerate(value))
    array = _as_array(name, value)
    if not isinstance(array, Padded) and not array.ndim:
        raise InputError(f"`{name}` must be an array with a row per example, found {value!r:.60}.")
    return array


def count_rows(nest: Nest) -> int:
    """Returns the number of examples."""
    return len(tf.nest.flatten(nest)[0])


def take(nest: Nest, rows: Any) -> Nest:
    """Returns some of the examples."""
    return tf.nest.map_structure(lambda array: array[rows], nest)


def is_present(nest: Nest) -> bool:
    """Returns whether a nest holds any array."""
    return bool(tf.nest.flatten(nest))


def has_padding(nest: Nest) -> bool:
    """Returns whether any array in a nest is `Padded`."""
    return len(tf.nest.flatten(nest)) > len(arrays_in(nest))


def is_single(nest: Nest) -> bool:
    """Returns whether a nest is one array, padded or not."""
    return isinstance(nest, Padded) or not tf.nest.is_nested(nest)


def map_arrays(function: Callable[..., Any], *nests: Nest) -> Nest:
    """Like `tf.nest.map_structure`, but it takes a `Padded` for one array."""
    first = nests[0]
    if is_single(first):
        return function(*nests)
    if isinstance(first, Mapping):
        return {key: map_arrays(function, *(nest[key] for nest in nests)) for key in first}
    return tuple(map_arrays(function, *items) for items in zip(*nests, strict=True))


def arrays_in(nest: Nest) -> list[Any]:
    """Returns the arrays without their lengths, in the order in which they were given."""
    found: list[Any] = []
    map_arrays(lambda array: found.append(values_of(array)), nest)
    return found


def values_of(array: Any) -> Any:
    """Returns an array without its lengths."""
    return array.values if isinstance(array, Padded) else array


def check_alike(name: str, parts: Sequence[Nest]) -> None:
    """Refuses nests that differ in their keys, or in their number of arrays."""
    layouts = [map_arrays(lambda _: "array", part) for part in parts]
    if other := next((layout for layout in layouts if layout != layouts[0]), None):
        raise InputError(f"`{name}` is {layouts[0]!r} in one place and {other!r} in another.")


def concatenate(name: str, parts: Sequence[Nest], lengths_may_vary: bool = False) -> Nest:
    """Puts the examples of several nests end to end."""
    check_alike(name, parts)
    return map_arrays(lambda *arrays: _concatenate(name, arrays, lengths_may_vary), *parts)


def _concatenate(name: str, parts: Sequence[Any], lengths_may_vary: bool) -> Any:
    arrays = [values_of(part) for part in parts]
    shapes = {array.shape[1:] for array in arrays}
    has_lengths = any(isinstance(part, Padded) for part in parts)
    if len(shapes) == 1 and not has_lengths:
        limits.check_bytes(f"`{name}`", sum(a.size * min(a.itemsize, 4) for a in arrays))
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    # Rows of floats that differ in length are a table that has lost a column, not sequences.
    is_table = arrays[0].ndim == 2 and arrays[0].dtype.kind == "f"
    are_sequences = has_lengths or lengths_may_vary or not is_table
    if not are_sequences or () in shapes or len({shape[1:] for shape in shapes}) > 1:
        raise InputError(f"The examples in `{name}` differ in shape: {sorted(shapes)[:3]}.")
    lengths = np.concatenate(
        [p.lengths if isinstance(p, Padded) else np.full(len(p), p.shape[1]) for p in parts]
    )
    longest, dtype = max(shapes), np.result_type(*{a.dtype for a in arrays if a.size} or {"f"})
    limits.check_bytes(f"`{name}`, padded,", len(lengths) * int(np.prod(longest)) * 4)
    values, start = np.zeros((len(lengths), *longest), dtype), 0
    for array in arrays:
        values[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return values if (lengths == longest[0]).all() else Padded(values, lengths.astype(np.int32))


def _may_be_several_arrays(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    rows = {_rows_of_arrays(item) for item in value}
    return len(rows) == 1 and None not in rows


def _rows_of_arrays(value: Any) -> int | None:
    """Returns the length of an array, or of the first in a dictionary or a tuple."""
    if isinstance(value, Mapping):
        return _certain_rows(value)
    if isinstance(value, tuple):
        return _rows_of_arrays(value[0]) if value else None
    return value.shape[0] if len(getattr(value, "shape", ())) else None


def _certain_rows(value: Any) -> int | None:
    if isinstance(value, Mapping):
        return _certain_rows(next(iter(value.values()), None))
    if isinstance(value, list | tuple):
        return None if _may_be_several_arrays(value) else len(value)
    return _rows_of_arrays(value)


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor):
        if not value.shape[2:].is_fully_defined():
            raise InputError(f"The examples in `{name}` may differ along their first axis only.")
        lengths = value.row_lengths().numpy().astype(np.int32)
        return Padded(_as_array(name, value.to_tensor()), lengths)
    if isinstance(value, tf.SparseTensor) or hasattr(value, "toarray"):
        raise InputError(f"`{name}` is sparse, and only dense arrays are read. Convert it first.")
    if hasattr(value, "columns"):
        return _from_frame(name, value)
    try:
        array = np.asarray(value)
    except ValueError:  # NumPy refuses rows of several lengths.
        return _from_rows(name, value)
    if name.startswith("y") and array.dtype.kind in "OU" and array.ndim:
        _refuse_missing_words(name, np.asarray(value, object))
    if array.dtype != object or not array.ndim or not array.size:
        return array
    if array.ndim == 1 and np.ndim(array[0]):
        return _from_rows(name, array)
    if isinstance(array.flat[0], bytes):
        return array.astype(bytes)
    has_text = any(isinstance(cell, str) for cell in array.flat)
    try:
        return array.astype(str if has_text else float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must hold numbers or text: {error}.") from error


def _refuse_missing_words(name: str, cells: np.ndarray) -> None:
    """Refuses a missing label, which as text would become the class "nan" or "None"."""
    import pandas as pd  # It is slow to import.

    if len(places := np.argwhere(pd.isna(cells))) and any(isinstance(c, str) for c in cells.flat):
        raise InputError(
            f"`{name}` has NaN or None at {places[0].tolist()}, among words. Give that example a "
            "label, or remove it."
        )


def _from_rows(name: str, rows: Any) -> Any:
    try:
        arrays = [np.asarray(row)[None] for row in rows]
    except ValueError as error:
        raise InputError(
            f"The examples in `{name}` may differ along their first axis only."
        ) from error
    return _concatenate(name, arrays, lengths_may_vary=True)


def _from_frame(name: str, frame: Any) -> np.ndarray:
    words = [column for column, dtype in frame.dtypes.items() if dtype.kind not in "biuf"]
    if words and frame.shape[1] == 1:
        return _as_array(name, np.asarray(frame))
    if words:
        raise InputError(
            f"`{name}` has columns that are not numbers: {listing(words)}. To have them encoded, "
            "pass the whole DataFrame as `data=`, and name its label in `data.label`."
        )
    array = np.asarray(frame)
    return frame.to_numpy(float, na_value=np.nan) if array.dtype == object else array
