"""Reads what the `[sweep]` table asks to compare, before any name in it is looked up."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from federated_opt.core.errors import InputError
from federated_opt.experiment import names, settings
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.dimensions import Interval, Sweep

Entries = dict[str, Any]  # Lists and ranges by dotted key, as they were written.


class Draft(NamedTuple):
    """What the user wrote for one candidate: its name if it has a table, values and ranges."""

    name: str | None
    values: dict[str, Any]
    space: Entries


def read(sweep: Sweep) -> tuple[list[Draft], Entries]:
    """Returns the drafts, and the space that they share."""
    shared = dict(dimensions.entries(sweep.space))
    named = dimensions.parse_all({k: shared.pop(k) for k in settings.METHOD_KEYS if k in shared})
    for key, listed in named.items():
        if isinstance(listed, Interval):
            raise InputError(f"`{key}` is swept as a list of names.")
        if len(set(map(names.with_module, listed.extremes()))) < len(listed.extremes()):
            raise InputError(
                f"`{key}` lists files of one name, whose results could not be told apart. Give "
                "each a [sweep.candidates.NAME] table."
            )
    if sweep.candidates is None:
        choices = itertools.product(*(listed.extremes() for listed in named.values()))
        return [Draft(None, dict(zip(named, c, strict=True)), {}) for c in choices], shared
    if not sweep.candidates:
        raise InputError("`sweep.candidates` is empty: add a [sweep.candidates.NAME] table.")
    drafts = [_read_candidate(name, table) for name, table in sweep.candidates.items()]
    for key in settings.METHOD_KEYS:
        if key in named or any(key in draft.space for draft in drafts):
            raise InputError(
                f"With `sweep.candidates`, `{key}` cannot be listed: give each its own candidate."
            )
    return drafts, shared


def is_a_grid(drafts: list[Draft], shared: Entries) -> bool:
    """Returns whether there are swept keys, and each has a list or a range with `points`."""
    spaces = [shared, *(draft.space for draft in drafts)]
    parsed = [dimension for space in spaces for dimension in dimensions.parse_all(space).values()]
    return bool(parsed) and not any(map(dimensions.is_free_range, parsed))


def _read_candidate(name: Any, table: Any) -> Draft:
    if not (isinstance(name, str) and name.strip() and isinstance(table, Mapping)):
        raise InputError(
            f"The candidate {name!r} needs a name and a table: write [sweep.candidates.NAME] and "
            "its keys below it."
        )
    entries = dict(dimensions.entries(table))
    space = {key: entry for key, entry in entries.items() if isinstance(entry, list | Mapping)}
    return Draft(name, {key: value for key, value in entries.items() if key not in space}, space)
