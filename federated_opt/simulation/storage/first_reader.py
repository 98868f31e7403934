"""Keeps the CSV reader of version 0.1.0 for the folders that were begun with it."""

from collections.abc import Callable, Mapping
from typing import Any


def keep(tables: dict[str, Any], read_record: Callable[[], Mapping[str, Any]]) -> None:
    """Sets `data.reader` in an experiment that is to resume the run or sweep with this record."""
    if tables.get("data", {}).get("source") == "csv":
        record = read_record()
        if record["format_version"] == 1 or record["experiment"]["data"].get("reader") == 1:
            tables["data"].setdefault("reader", 1)
