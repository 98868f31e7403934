"""Finds the table in a CSV file as people save it: any separator, under any title."""

import csv
import io
import itertools
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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
    label: str
    client: str | None


def find_column(key: str, name: object, columns: Sequence[str]) -> str:
    """Returns the column that a setting names, whatever its letter case or spacing."""
    if name in columns:
        return str(name)
    matches = [column for column in columns if _fold(column) == _fold(str(name))]
    if len(matches) > 1:
        raise InputError(f"`{key}` = {name!r} fits the columns {matches}; spell it exactly.")
    if not matches:
        raise InputError(f"`{key}`: " + unknown_name("column", name, filter(None, columns)))
    return matches[0]


def read(data: settings.Data) -> CsvTable:
    """Reads the file's rows. Cells stay text unless they can only be numbers."""
    path = examples.existing_file(data.path, "csv", MAX_FILE_BYTES)
    text = examples.read_text(path, data.encoding)
    separator, header_rows, start, names = _find_header(path, text, data.label)
    label = _find_label(path, data.label, names)
    client = None if data.client is None else find_column("data.client", data.client, names)
    if client == label:
        raise InputError(f"`data.label` and `data.client` are both {label!r}; they must differ.")

    # With commas between cells, pandas cannot mistake a decimal mark, and is much quicker.
    infer = separator == "," and data.decimal != ","
    categorical = [find_column("data.categorical", name, names) for name in data.categorical or ()]
    as_text = [names.index(name) for name in (label, client, *categorical) if name is not None]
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
    return CsvTable(_data_rows(path, frame, label), separator, label, client)


def _fold(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _find_header(path: Path, text: str, label: str | None) -> tuple[str, int, int, list[str]]:
    """Returns the separator, the rows and the characters up to the header's end, and its names."""
    lines = [m.group() for m in itertools.islice(re.finditer(r".*\n?", text), _HEADER_WITHIN)]
    wanted = {_fold(label)} if label else set(_USUAL_LABELS)
    best, header = (False, 1), None
    for separator in ",;\t|":
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            for number, row in enumerate(reader, 1):
                names = [" ".join(cell.replace("\ufeff", "").split()) for cell in row]
                width = sum(map(bool, names))
                score = (width > 1 and not wanted.isdisjoint(map(_fold, names)), width)
                if score > best:
                    best = score
                    header = separator, number, sum(map(len, lines[: reader.line_num])), names
        except csv.Error:  # A wide table read with the wrong separator is one huge cell.
            continue
    if header is None:
        raise InputError(
            f"{path} has no table: expected a header of two or more columns, separated by commas, "
            "semicolons or tabs."
        )
    names = [name for name in header[3] if name]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    if best[0] and (repeated := pd.Index(names)[pd.Index(names).duplicated()]).size:
        raise InputError(f"{path} has two columns named {repeated[0]!r}; rename one.")
    return header


def _find_label(path: Path, label: str | None, names: list[str]) -> str:
    if label is not None:
        return find_column("data.label", label, names)
    usual = [name for name in names if _fold(name) in _USUAL_LABELS]
    if len(usual) != 1:
        raise InputError(f"Set `data.label` to the column of {path} to predict: {listing(names)}.")
    return usual[0]


def _data_rows(path: Path, frame: pd.DataFrame, label: str) -> pd.DataFrame:
    """Drops empty rows, repeats of the header, and columns without a name."""
    unnamed = frame.columns == ""
    if frame.loc[:, unnamed].notna().to_numpy().any():
        log.warning("Left out a column of %s that has no name.", path.name)
    frame = frame.loc[:, ~unnamed].dropna(how="all")
    if len(suspects := frame[frame[label] == label]):
        frame = frame.drop(suspects.index[(suspects == list(frame.columns)).all(axis=1)])
    if frame.empty:
        raise InputError(f"{path} has a header but no rows.")
    if re.fullmatch(r"(grand )?totals?:?|sum:?", str(frame.iloc[-1, 0]).strip().casefold()):
        raise InputError(f"{path}, row {frame.index[-1]}, looks like a row of totals; delete it.")
    return frame
