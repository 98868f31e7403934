"""Gives the checkpoint of a run in an older format the names and entries of the newest."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from federated_opt.core.errors import log
from federated_opt.migrations import older_methods, older_settings

_Arrays: TypeAlias = dict[str, np.ndarray]


def upgraded(record: dict[str, Any], arrays: _Arrays) -> tuple[dict[str, Any], _Arrays]:
    """Returns a checkpoint's content. Its `format_version` still says which release wrote it."""
    if record["format_version"] < 2:
        arrays = _with_stacked_clients(arrays, record["clients_with_state"])
    if record["format_version"] < 3:
        arrays = _with_process_of_update(arrays)
        record = {**record, "peak": _peak(record["history"]), "drops": []}
    if record["format_version"] < 4:
        missing = older_methods.missing_arrays(record["experiment"])
        record = {**record, "changes": [], "missing_arrays": missing}
    return older_settings.upgraded(record), arrays


def warn_of_default_loss(record: dict[str, Any], folder: Path) -> None:
    """Call it for a model with a loss of its own, which format 1 ignored."""
    if record["format_version"] < 2:
        log.warning(
            "The rounds in %s were trained with the default loss, and further ones use the "
            "model's own. For a run with that loss alone, choose another `--out`.",
            folder,
        )


def _with_stacked_clients(arrays: _Arrays, clients: Sequence[int]) -> _Arrays:
    """Format 1 has an array for each client, where later ones have a row."""
    root = "state['clients']"
    migrated = {name: array for name, array in arrays.items() if not name.startswith(root)}
    for first in clients[:1]:
        prefix = f"{root}[{first}]"
        for leaf in [name.removeprefix(prefix) for name in arrays if name.startswith(prefix)]:
            migrated[root + leaf] = np.stack([arrays[f"{root}[{c}]{leaf}"] for c in clients])
    return migrated


def _with_process_of_update(arrays: _Arrays) -> _Arrays:
    """Format 2 has a TFF factory's state as the aggregator's. Other runs ignore the new names."""
    old, new = "state['shared']['aggregator']", "state['processes']['update']"
    renamed = {
        name.replace(f"{old}[0]", f"{new}['has_started']").replace(
            f"{old}[1]", f"{new}['tensors']"
        ): array
        for name, array in arrays.items()
    }
    return {**arrays, **renamed}


def _peak(history: Sequence[dict[str, Any]]) -> tuple[float, int] | None:
    known = [(row["train_loss"], row["round"]) for row in history]
    return max((pair for pair in known if math.isfinite(pair[0])), default=None)
