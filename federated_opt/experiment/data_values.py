"""Describes the data that a program's code refers to: tables, sparse matrices, paths and dates."""

import datetime
import hashlib
import numbers
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

_SHOWN_BY_TEXT = (range, slice, numbers.Number, datetime.date, datetime.time, datetime.timedelta)


def describe(value: Any, home: Path) -> str | None:
    """Returns a text that changes with the value, or `None` for any other kind of object.

    Args:
        value: What the code refers to.
        home: The code's folder. A path within it stays the same when the project moves.
    """
    if isinstance(value, PurePath):
        return (value.relative_to(home) if value.is_relative_to(home) else value).as_posix()
    if isinstance(value, _SHOWN_BY_TEXT):
        return str(value)
    if isinstance(value, pd.DataFrame):
        parts = [value.columns, value.index, *(column for _, column in value.items())]
    elif isinstance(value, pd.Series):
        parts = [[str(value.name)], value.index, value]
    elif hasattr(type(value), "tocoo"):  # It is one of SciPy's sparse matrices.
        entries = value.tocoo()
        parts = [value.shape, entries.row.astype(int), entries.col.astype(int), entries.data]
    else:
        return None
    content = b"\n".join(map(_content, parts))
    return f"{type(value).__name__} {hashlib.sha256(content).hexdigest()}"


def _content(values: Any) -> bytes:
    array = np.asarray(values)
    if not array.dtype.hasobject:
        return array.tobytes()
    # The text of a long array leaves out its middle.
    return repr([_content(c) if isinstance(c, np.ndarray) else c for c in array.flat]).encode()
