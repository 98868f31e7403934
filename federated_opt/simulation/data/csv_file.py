"""Finds the table in a CSV file as people save it: any separator, under any title."""

import csv
import dataclasses
import io
import itertools
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError, listing, log, unknown_name
from federated_opt.simulation.data import examples
from federated_opt.simulation.experiment import settings

MAX_FILE_BYTES = 2**30
MAX_COLUMNS = 20_000
_HEADER_WITHIN = 100  # Lines.
_USUAL_LABELS = ("label", "target", "y", "class")


class CsvTable(NamedTuple):
    """The rows of a file, indexed by row number as a spreadsheet shows it."""

    frame: pd.DataFrame
    separator: str


class _Header(NamedTuple):
    """`rows` and `characters` count up to the header's end."""

    separator: str
    rows: int
    characters: int
    names: list[str]


def find_column(key: str, name: object, columns: Sequence[str]) -> str:
    """Returns the column that a setting names, whatever its letter case or spacing."""
    matches = matching_columns(str(name), columns)
    if len(matches) > 1:
        raise InputError(f"`{key}` = {name!r} fits the columns {matches}; spell it exactly.")
    if not matches:
        raise InputError(f"`{key}`: " + unknown_name("column", name, filter(None, columns)))
    return matches[0]


def matching_columns(name: str, columns: Sequence[str]) -> list[str]:
    """Returns the column of this name or else those that differ in letter case or spacing."""
    return [name] if name in columns else [c for c in columns if _fold(c) == _fold(name)]


def label_and_client(data: settings.Data, columns: Sequence[str]) -> tuple[str, str | None]:
    """Returns the column to predict, and the one that names clients."""
    usual = [name for name in columns if _fold(name) in _USUAL_LABELS]
    if data.label is None and len(usual) != 1:
        raise InputError(f"Set `data.label` to the column to predict: {listing(columns)}.")
    label = usual[0] if data.label is None else find_column("data.label", data.label, columns)
    client = None if data.client is None else find_column("data.client", data.client, columns)
    if client == label:
        raise InputError(f"`data.label` and `data.client` are both {label!r}; they must differ.")
    return label, client


def text_columns(data: settings.Data, columns: Sequence[str]) -> list[str]:
    """Returns the columns whose cells stay text, even if they are all numbers."""
    categorical = [find_column("data.categorical", c, columns) for c in data.categorical or ()]
    return [name for name in (*label_and_client(data, columns), *categorical) if name is not None]


def read(data: settings.Data) -> CsvTable:
    """Reads a file to train on. Cells stay text unless they can only be numbers."""
    path = examples.existing_file(data.path, "csv", MAX_FILE_BYTES)
    text = examples.read_text(path, data.encoding)
    header = _find_header(path, text, [data.label] if data.label else _USUAL_LABELS)
    as_text = text_columns(data, header.names)
    frame = _read_rows(path, text, header, as_text, data)
    return CsvTable(_data_rows(path, frame, as_text[0]), header.separator)


def read_features(path: Path, wanted: Sequence[str], data: settings.Data) -> CsvTable:
    """Reads a file to predict from, with every cell as text. It need not have a label."""
    text = examples.read_text(
        examples.existing_file(str(path), "csv", MAX_FILE_BYTES), data.encoding
    )
    header = _find_header(path, text, wanted, fewest_columns=min(2, len(wanted)))
    if len(header.names) == 1:  # Any comma in a single column belongs to its cell.
        header = header._replace(separator="\t")
    frame = _read_rows(path, text, header, header.names, dataclasses.replace(data, missing=None))
    lines = text[header.characters :].rstrip("\n").split("\n")
    if len(header.names) == 1:  # In a single column, a missing cell is an empty line.
        frame = frame.iloc[: len(lines)].fillna("")
    rows = _data_rows(path, frame, next(filter(None, header.names)))
    if emptied := sum(bool(re.fullmatch(f"[{header.separator}]+", line)) for line in lines):
        log.warning("Left out %d rows of %s in which every cell is empty.", emptied, path.name)
    return CsvTable(rows, header.separator)


def _read_rows(
    path: Path, text: str, header: _Header, text_names: Sequence[str], data: settings.Data
) -> pd.DataFrame:
    separator, header_rows, start, names = header
    # With commas between cells, pandas cannot mistake a decimal mark, and is much quicker.
    infer = separator == "," and data.decimal != ","
    as_text = np.flatnonzero(np.isin(names, text_names)).tolist()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                # Blank lines in place of the title and header keep pandas's line numbers true.
                io.BytesIO(("\n" * header_rows + text[start:]).encode()),
                sep=separator,
                skiprows=header_rows,
                names=range(len(names) + 1),  # One more, for a separator at the end of a line.
                index_col=False,
                dtype=dict.fromkeys(as_text, object) if infer else object,
                keep_default_na=False,
                na_values=["", *map(str, data.missing or ())],
                skip_blank_lines=False,
                skipinitialspace=True,
                float_precision="round_trip",
                low_memory=False,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise InputError(
            f"{path} has a row that does not fit its {len(names)} columns ({str(error).strip()}). "
            f"Put quotes around cells that contain {separator!r}."
        ) from error
    frame.index += header_rows + 1
    if len(overlong := frame.pop(len(names)).dropna()):
        raise InputError(
            f"{path}, row {overlong.index[0]}, has more cells than the header. Put quotes around "
            f"cells that contain {separator!r}."
        )
    frame.columns = pd.Index(names)
    return frame


def _fold(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _find_header(
    path: Path, text: str, expected: Sequence[str], fewest_columns: int = 2
) -> _Header:
    """Takes the widest of the first rows that holds one of the expected names."""
    lines = [m.group() for m in itertools.islice(re.finditer(r".*\n?", text), _HEADER_WITHIN)]
    wanted = set(map(_fold, expected))
    best, header = (False, 1), None
    for separator in ",;\t|":
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            for number, row in enumerate(reader, 1):
                names = [" ".join(cell.replace("\ufeff", "").split()) for cell in row]
                width = sum(map(bool, names))
                score = (
                    width >= fewest_columns and not wanted.isdisjoint(map(_fold, names)),
                    width,
                )
                if score > best:
                    best = score
                    header = _Header(
                        separator, number, sum(map(len, lines[: reader.line_num])), names
                    )
        except csv.Error:  # A wide table read with the wrong separator is one huge cell.
            continue
    if header is None and fewest_columns == 1:
        raise InputError(f"{path} needs a header with the column {expected[0]!r}.")
    if header is None:
        raise InputError(
            f"{path} has no table: expected a header of two or more columns, separated by commas, "
            "semicolons or tabs."
        )
    names = [name for name in header.names if name]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    if best[0] and (repeated := pd.Index(names)[pd.Index(names).duplicated()]).size:
        raise InputError(f"{path} has two columns named {repeated[0]!r}; rename one.")
    return header


def _data_rows(path: Path, frame: pd.DataFrame, text_column: str) -> pd.DataFrame:
    """Drops empty rows, repeats of the header, and columns without a name."""
    unnamed = frame.columns == ""
    if frame.loc[:, unnamed].notna().to_numpy().any():
        log.warning("Left out a column of %s that has no name.", path.name)
    frame = frame.loc[:, ~unnamed].dropna(how="all")
    if len(suspects := frame[frame[text_column] == text_column]):
        frame = frame.drop(suspects.index[(suspects == list(frame.columns)).all(axis=1)])
    if frame.empty:
        raise InputError(f"{path} has a header but no rows.")
    if re.fullmatch(r"(grand )?totals?:?|sum:?", str(frame.iloc[-1, 0]).strip().casefold()):
        raise InputError(f"{path}, row {frame.index[-1]}, looks like a row of totals; delete it.")
    return frame
