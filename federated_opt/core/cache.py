"""Keeps what is slow to make. A cache never changes a result."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Cache:
    """An `lru_cache` for values that cannot be made from their keys alone."""

    def __init__(self, capacity: int) -> None:
        self._cell: Callable[[Hashable], list[Any]] = functools.lru_cache(capacity)(lambda _: [])

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Returns the value for `key`, which `make` makes if it is not there."""
        if not (cell := self._cell(key)):
            cell.append(make())
        return cell[0]
