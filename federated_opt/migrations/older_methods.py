"""Before format 4, `server.optimizer = "fedexp"` stood for that algorithm over plain SGD."""

from collections.abc import Mapping
from typing import Any

_IDLE_KEYWORDS = {"momentum": 0.0, "nesterov": False, "weight_decay": 0.0}


def in_file(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an experiment that names the algorithm in its own table."""
    if not _names_it(tables) or tables.get("algorithm", {}) not in ({}, {"name": "fedavg"}):
        return dict(tables)
    server = {**tables["server"], "optimizer": "sgdm"}
    keywords = {"epsilon": server.pop("epsilon")} if "epsilon" in server else {}
    return {**tables, "server": server, "algorithm": {"name": "fedexp", **keywords}}


def in_record(tables: Mapping[str, Any]) -> dict[str, Any]:
    """The same for a folder's record. That of a run spells every keyword out."""
    upgraded = in_file(tables)
    if _names_it(tables) and "sweep" not in tables:
        upgraded["server"] = {**_IDLE_KEYWORDS, **upgraded["server"]}
    return upgraded


def missing_arrays(tables: Mapping[str, Any]) -> list[str]:
    """Returns how the names begin of what SGD has in its state, and never uses without momentum."""
    idle = ("momentum", "weight_decay", "accumulator") if _names_it(tables) else ()
    return [f"state['server']['{name}']" for name in idle]


def _names_it(tables: Mapping[str, Any]) -> bool:
    server = tables.get("server")
    return isinstance(server, Mapping) and str(server.get("optimizer")).lower() == "fedexp"
