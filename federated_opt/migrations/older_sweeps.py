"""What sweep folders and reports of older formats lack, or hold otherwise."""

import base64
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from federated_opt.migrations import older_methods


def upgraded_trial(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored trial. Format 1 did not count its rounds, and format 2 its lost updates."""
    rounds = fields.get("rounds")
    if rounds is None:
        ends = [curve[-1][0] if curve else 0 for curve in fields["curves"]]
        if diverged_in := re.match(r"round (\d+)", fields["reason"]):
            ends[-1:] = [int(diverged_in[1])]
        rounds = int(sum(ends))
    return {
        **fields,
        "experiment": older_methods.in_record(fields["experiment"]),
        "rounds": rounds,
        "dropped_clients": fields.get("dropped_clients") or 0,
    }


def fingerprinted(record: Mapping[str, Any], hashes: list[str], models: Iterable[str]) -> Any:
    """Returns what a record's fingerprint was made of. Format 1 included the models' files."""
    if record["format_version"] > 1:
        return hashes
    paths = {name.rpartition(":")[0] for name in models}
    return hashes, [Path(path).read_bytes() for path in sorted(paths) if path.endswith(".py")]


def folder_namings(absolute: Mapping[str, Any], relative: Mapping[str, Any]) -> list[Any]:
    """Returns the tables that a default folder may be named after. Format 1 kept absolute paths."""
    return [absolute, relative]


def is_image_of(content: bytes, page: Path) -> bool:
    """Recognizes a report's image of version 0.1.0, which has no mark but a copy in its page."""
    return page.is_file() and b'base64,%s"' % base64.b64encode(content) in page.read_bytes()
