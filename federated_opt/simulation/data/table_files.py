"""Joins the files of `data.path` and `data.test_path` into one table."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError, listing, log
from federated_opt.simulation.data import cells, column_names, csv_file, file_sets, table_formats
from federated_opt.simulation.data.csv_file import Table
from federated_opt.simulation.experiment import settings

# Stands for the separator of files that differ in it, whose numbers have been given decimal points.
MIXED = "mixed"


class Joined(NamedTuple):
    """All rows, with the test files' last.

    Attributes:
        frame: Indexed by row number or, for several files, by file and row number.
        files: For each row, the number of its file.
        training_files: How many of the files are not test files.
        owners: The client that each file is named after, or `None` where the files are no clients.
    """

    frame: pd.DataFrame
    separator: str
    files: np.ndarray
    training_files: int = 1
    owners: Sequence[str | None] = (None,)

    @classmethod
    def of_one(cls, frame: pd.DataFrame, separator: str = ",") -> "Joined":
        return cls(frame, separator, np.zeros(len(frame), int))


def read(data: settings.Data) -> Joined:
    """Reads the files to train and test on."""
    paths, test_paths = file_sets.find("data.path", data.path, table_formats.is_table), []
    if data.test_path is not None:
        test_paths = file_sets.find("data.test_path", data.test_path, table_formats.is_table)
        taken = {path.resolve() for path in test_paths}
        if not (paths := [path for path in paths if path.resolve() not in taken]):
            raise InputError("`data.test_path` names every file of `data.path`; they must differ.")
    train, room = _read_all(paths, data, table_formats.MAX_BYTES)
    test, _ = _read_all(test_paths, data, room)
    tables = {**train, **test}
    _log_notes(tables)
    if len(tables) == 1:
        return Joined.of_one(*next(iter(tables.values()))[:2])
    if len(train) > 1 and (odd := [p.name for p in train if _is_named_as_held_out(p)]):
        log.warning("Trained on, in spite of the name: %s. See `data.test_path`.", listing(odd, 5))

    frames = _with_same_columns(tables, data)
    separators = [table.separator for table in tables.values()]
    places = [f"{p.parent.name}/{p.name}" for p in tables]
    keys = places if len(set(places)) == len(places) else list(map(str, tables))
    frame = _concatenate(dict(zip(keys, frames, strict=True)), separators, data)
    files = np.repeat(np.arange(len(frames)), [len(one) for one in frames])
    separator = separators[0] if len(set(separators)) == 1 else MIXED
    return Joined(frame, separator, files, len(train), _owners(list(train), list(test), data))


def read_features(path: Path, wanted: Sequence[str], data: settings.Data) -> Table:
    """Reads one file to predict from."""
    content, *others = table_formats.unpack(path, table_formats.MAX_BYTES)
    if others:
        raise InputError(f"{path} holds several tables; unpack it, and give one at a time.")
    table = table_formats.read(content, data, lambda t: csv_file.read_features(t, wanted, data))
    _log_notes({path: table})
    return table


def _read_all(
    paths: Sequence[Path], data: settings.Data, room: int
) -> tuple[dict[PurePath, Table], int]:
    """Returns the tables, and how many more bytes the limit allows."""
    tables = {}
    for path in paths:
        for content in table_formats.unpack(path, room):
            room -= len(content.data)
            tables[content.path] = table_formats.read(
                content, data, lambda t: csv_file.read(t, data)
            )
    return tables, room


def _log_notes(tables: Mapping[PurePath, Table]) -> None:
    by_note = collections.defaultdict(list)
    for path, table in tables.items():
        for note in table.notes:
            by_note[note].append(path.name)
    for note, names in by_note.items():
        log.warning("%s%s %s", "Each of " * (len(names) > 1), listing(names, most=3), note)


def _is_named_as_held_out(path: PurePath) -> bool:
    return bool(re.search(r"(?i)(^|[^a-z])(test|val|valid|validation)([^a-z]|$)", path.name))


def _with_same_columns(tables: Mapping[PurePath, Table], data: settings.Data) -> list[pd.DataFrame]:
    """Spells each file's columns as the first file that has them does."""
    spellings: dict[str, str] = {}
    frames = []
    for frame, *_ in tables.values():
        keys = column_names.numbered(map(column_names.fold, frame))
        names = [spellings.setdefault(key, name) for key, name in zip(keys, frame, strict=True)]
        frames.append(frame.set_axis(names, axis=1))
    everything = list(spellings.values())
    needed = set(everything).difference(column_names.listed(data, "drop", everything))
    _, client = column_names.label_and_client(data, everything)
    for path, frame in zip(tables, frames, strict=True):
        if lacking := needed.difference(frame, [client]):
            raise InputError(
                f"{path} lacks columns that other files have: {listing(sorted(lacking))}. Add "
                "them, or list them in `data.drop`."
            )
    return frames


def _concatenate(
    frames: Mapping[str, pd.DataFrame], separators: Sequence[str], data: settings.Data
) -> pd.DataFrame:
    if len(set(separators)) == 1:
        return _stack(frames)
    # Files with other separators may have other decimal marks, so each kind is read by itself.
    kinds: dict[str, dict[str, pd.DataFrame]] = collections.defaultdict(dict)
    for (key, frame), separator in zip(frames.items(), separators, strict=True):
        kinds[separator][key] = frame
    parts = [
        cells.with_decimal_points(_stack(k), separator, data) for separator, k in kinds.items()
    ]
    by_key = {key: rows.droplevel(0) for part in parts for key, rows in part.groupby(level=0)}
    return _stack({key: by_key[key] for key in frames})


def _stack(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Joins frames. Where a column is text in some, the others' numbers become text too."""
    stacked = pd.concat(frames)
    for name in stacked.select_dtypes(object):
        codes, distinct = pd.factorize(stacked[name])
        texts = [
            f"{v:.0f}" if isinstance(v, float) and v.is_integer() else str(v) for v in distinct
        ]
        stacked[name] = np.array([*texts, None], object)[codes]
    return stacked


def _owners(train: list[PurePath], test: list[PurePath], data: settings.Data) -> list[str | None]:
    if data.client is not None or len(train) == 1:
        return [None] * (len(train) + len(test))
    names, test_names = file_sets.client_names(train), file_sets.client_names(test)
    # One file that is named after no client is everybody's test set.
    are_owned = len(test) > 1 or not set(names).isdisjoint(test_names)
    return [*names, *(name if are_owned else None for name in test_names)]
