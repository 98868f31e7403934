"""Recognizes the files of a stored experiment after its project has moved."""

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from federated_opt.experiment import experiment_file


def find(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """Returns the new path of each file that has moved, by its old path.

    Files are matched by name alone, so the caller must compare their content.
    """
    old_paths, new_paths = experiment_file.paths_in(stored), experiment_file.paths_in(current)
    arrivals = [path for path in new_paths if path not in old_paths]
    moves = {}
    for old in old_paths:
        namesakes = [new for new in arrivals if PurePath(new).name == PurePath(old).name]
        if old not in new_paths and namesakes:
            moves[old] = max(namesakes, key=lambda new: _shared_ending(old, new))
    for key in ("path", "test_path", "validation_path"):
        old_data, new_data = (tables.get("data", {}).get(key) for tables in (stored, current))
        if old_data and new_data and old_data != new_data:
            moves[old_data] = new_data  # The data may also have been renamed.
    return moves


def follow(stored: Mapping[str, Any], moves: Mapping[str, str]) -> dict[str, Any]:
    """Returns the stored experiment with its files' new paths."""
    return experiment_file.map_paths(stored, lambda path: moves.get(path, path))


def follow_in_json(text: str, moves: Mapping[str, str]) -> str:
    """Like `follow`, for paths anywhere in JSON text. Applying it twice changes no more."""
    spellings = {}
    for old, new in moves.items():
        for _ in range(2):  # Optuna's journal holds JSON within JSON.
            old, new = json.dumps(old)[1:-1], json.dumps(new)[1:-1]
            spellings.update({old: new, new: new})
    if not spellings:
        return text
    paths = "|".join(map(re.escape, spellings))
    return re.sub(rf'({paths})(?=[:"\\])', lambda match: spellings[match[0]], text)


def _shared_ending(one: str, other: str) -> int:
    pairs = zip(reversed(PurePath(one).parts), reversed(PurePath(other).parts), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
