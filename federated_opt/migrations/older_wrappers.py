"""Before format 4, neighbours among four of the wrappers ignored the order of `wrappers`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from federated_opt.core.errors import listing, log
from federated_opt.core.wrapper_order import KEY, as_in_state


def upgraded(experiment: dict[str, Any]) -> dict[str, Any]:
    """Returns an older folder's experiment with its wrappers listed in the order that applied."""
    experiment = copy.deepcopy(experiment)
    for table in _optimizer_tables(experiment):
        if isinstance(table.get(KEY), list):
            table[KEY] = as_in_state(table[KEY], _plain_name)
    return experiment


def carry_over(tables: dict[str, Any], recorded: Mapping[str, Any]) -> None:
    """Gives an experiment that is to continue a folder the order in which that folder trained."""
    sides = map(_optimizer_tables, (tables, upgraded(tables), recorded))
    for table, as_before, trained in zip(*sides, strict=False):
        order = as_before.get(KEY, [])
        # A run's record has no list if the order is the usual one.
        if table.get(KEY, []) != order and trained.get(KEY, order) == order:
            log.warning("The folder continues with its own order of wrappers: %s.", listing(order))
            table[KEY] = order


def _optimizer_tables(experiment: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for role in ("client", "server"):
        table = experiment.get(role, {})
        while isinstance(table, dict):
            yield table
            partition = table.get("partition")
            table = partition.get("otherwise") if isinstance(partition, dict) else None


def _plain_name(name: object) -> str:
    return str(name).strip().lower().removeprefix("federated_opt:")
