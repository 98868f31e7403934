"""Before format 5, experiments started Prodigy and DoG as their builders do, in either role."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

_KEYWORDS = {"prodigy": "initial_distance", "dog": "initial_relative_distance"}
_OLD_VALUE = 1e-6


def spelled_out(experiment: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an older sweep's experiment with those values. A run's has them already."""
    tables = copy.deepcopy(dict(experiment))
    for path in list(_paths(tables)):
        _set_default(tables, path)
    return tables


def carry_over(tables: dict[str, Any], recorded: Mapping[str, Any]) -> None:
    """Sets those values in an experiment that is to continue a folder which has them."""
    had = dict(_leaves(recorded))
    for path in list(_paths(tables)):
        if had.get(path) == _OLD_VALUE:
            _set_default(tables, path)


def _paths(tables: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    """Yields where the keyword belongs for each use of either rule, in a sweep's tables too."""
    for path, value in _leaves(tables):
        roles = [place for place, key in enumerate(path) if key in ("client", "server")]
        if path[-1] != "optimizer" or not roles:
            continue
        for name in value if isinstance(value, list) else [value]:
            if keyword := _KEYWORDS.get(str(name).lower().removeprefix("federated_opt:")):
                is_nested_in_a_sweep = path[0] == "sweep" and len(path) - roles[-1] > 2
                if not is_nested_in_a_sweep:
                    yield (*path[roles[-1] : -1], keyword)


def _leaves(table: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        path = tuple(str(key).split("."))
        inner = _leaves(value) if isinstance(value, Mapping) else [((), value)]
        yield from (((*path, *rest), leaf) for rest, leaf in inner)


def _set_default(tables: dict[str, Any], path: tuple[str, ...]) -> None:
    for key in path[:-1]:
        tables = tables.setdefault(key, {})
    tables.setdefault(path[-1], _OLD_VALUE)
