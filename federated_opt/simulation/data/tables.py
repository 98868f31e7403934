"""A table's columns as labels, clients and features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError, listing, log
from federated_opt.simulation.data import (
    cells,
    column_names,
    examples,
    labels,
    limits,
    table_encoding,
    table_features,
    table_files,
    table_formats,
)
from federated_opt.simulation.data.examples import Examples
from federated_opt.simulation.data.table_files import Joined
from federated_opt.simulation.experiment import settings


def load(data: settings.Data) -> Examples:
    """Loads the files of a table with a label column and, optionally, a client column."""
    return _from_table(table_files.read(data), data)


def from_frame(given: pd.DataFrame, data: settings.Data) -> Examples:
    """Reads a DataFrame as the CSV file of the same cells would be read."""
    return _from_table(Joined.of_one(table_formats.as_table(given, data)), data)


def _from_table(table: Joined, data: settings.Data) -> Examples:
    names = list(table.frame)
    label, client = column_names.label_and_client(data, names)
    dropped = set(column_names.listed(data, "drop", names))
    categorical = set(column_names.listed(data, "categorical", names))
    kept = set(column_names.listed(data, "keep", names))
    if needed := dropped & {label, client}:
        raise InputError(f"`data.drop` lists {needed.pop()!r}, which is the label or the client.")
    if both := dropped & kept:
        raise InputError(f"`data.drop` and `data.keep` both list {both.pop()!r}; choose one.")
    as_text = dict.fromkeys({label, client, *categorical} - {None, *dropped}, object)
    frame = table.frame.drop(columns=list(dropped)).astype(as_text)
    is_test = table.files >= table.training_files

    rows = np.flatnonzero(_is_complete(frame, label, client, is_test, data))
    frame, files, is_test = frame.iloc[rows], table.files[rows], is_test[rows]
    if is_test.all() or (table.files[-1] >= table.training_files and not is_test.any()):
        key = "data.path" if is_test.all() else "data.test_path"
        raise InputError(f"No row of `{key}` has a value in {label!r}.")
    owners = _owners(frame, client, table._replace(files=files), is_test, data)
    frame = frame.drop(columns=[client] if client else [])
    columns = cells.text_columns(frame, data)
    is_one_kind = table.separator != table_files.MIXED
    decimal = (
        data.decimal or cells.decimal_mark(frame, columns, table.separator) if is_one_kind else "."
    )

    values = None if label in categorical else columns[label].numbers(decimal, False)
    read = _labels(columns.pop(label), values, data)
    features = table_features.Features(categorical, kept, data)
    for name in frame.columns.drop(label):
        features.add(frame[name], columns.get(name), decimal, files)
    features.finish(len(frame))
    standardize = read.classes is None and data.standardize_label is not False
    return Examples(
        encode=table_encoding.Encoder(
            features.numbers,
            features.moments,
            features.categories,
            read.labels,
            standardize,
            column_names.count_positions(names),
        ),
        test_size=np.count_nonzero(is_test),
        table_rows=rows,
        **owners,
        **read._asdict(),
    )


def _is_complete(
    frame: pd.DataFrame, label: str, client: str | None, is_test: np.ndarray, data: settings.Data
) -> np.ndarray:
    """Returns which rows have a label and, where they need one, a client."""
    is_complete = np.ones(len(frame), bool)
    for name in filter(None, (label, client)):
        column = cells.Column(frame[name], data, usual_missing=name == label)
        is_present = column.is_present()
        if name == label:
            is_present &= ~column.is_infinite()
        elif not is_present[is_test].any():  # A test file need not say whose its rows are.
            is_present |= is_test
        if not is_present.any():
            raise InputError(f"The column {name!r} is empty.")
        if (is_lost := is_complete & ~is_present).any():
            first = cells.row_name(frame.index[is_lost][0])
            log.warning(
                "Left out %d rows with no %r; the first is row %s.", is_lost.sum(), name, first
            )
        is_complete &= is_present
    return is_complete


def _owners(
    frame: pd.DataFrame, client: str | None, table: Joined, is_test: np.ndarray, data: settings.Data
) -> Mapping[str, Any]:
    """Returns the fields of `Examples` that say whose each row is."""
    if client is not None:
        column = cells.Column(frame[client], data, usual_missing=False)
        column.note_merged_spellings()
        codes, names = column.categories()
        values = pd.to_numeric(pd.Series(names, names), errors="coerce").dropna()
        if len(twins := values.index[values.duplicated(keep=False)]):
            log.warning("These count as different clients: %s.", listing(twins, most=6))
    elif table.owners[0] is not None:
        by_file, distinct = pd.factorize(pd.Series(table.owners, dtype=object))
        codes, names = by_file[table.files], list(distinct)
    else:
        return {}
    is_owned = is_test.any() and (codes[is_test] != examples.NO_OWNER).all()
    test_clients = codes[is_test] if is_owned else None
    return {"clients": codes[~is_test], "client_names": names, "test_clients": test_clients}


def _labels(column: cells.Column, values: np.ndarray | None, data: settings.Data) -> labels.Labels:
    what = f"The label {column.name!r}"
    if values is None:
        if data.task == "regression" or data.threshold is not None:
            raise InputError(
                f"{what} holds words, but regression and `data.threshold` need numbers."
            )
        column.note_merged_spellings()
        codes, names = column.categories()
        limits.check_classes(what, len(names))
        order = sorted(range(len(names)), key=lambda code: names[code].casefold())
        return labels.Labels(np.argsort(order).astype(np.int32)[codes], [names[c] for c in order])
    if np.isnan(values := cells.known_numbers(column.name, values, data)).any():
        raise InputError(
            f'{what} has cells such as "-" among its numbers; list them in `data.missing`.'
        )
    if data.threshold is not None:
        if data.task == "regression":
            raise InputError("`data.threshold` makes two classes; remove it for regression.")
        above = values > data.threshold
        limits.check_classes(f"{what}, cut at {data.threshold:g},", len(np.unique(above)))
        names = [f"up to {data.threshold:g}", f"above {data.threshold:g}"]
        return labels.Labels(above.astype(np.int32), names)
    distinct, codes = np.unique(values, return_inverse=True)
    if data.task == "regression" or (data.task is None and (distinct % 1).any()):
        return labels.Labels(values[:, None], None)
    if data.task is None and len(distinct) > labels.FEW:
        question = labels.question_about(what, len(distinct))
        return labels.Labels(values[:, None], None, True, question)
    if not data.is_first_reader and _are_codes(column, values):
        log.warning("%s has classes such as 250.1 and 250.10, which are kept apart.", what)
        return _labels(column, None, data)
    limits.check_classes(what, len(distinct))
    is_open = data.task is None and len(distinct) > 2
    return labels.Labels(codes.astype(np.int32), [f"{v:.15g}" for v in distinct], is_open)


def _are_codes(column: cells.Column, values: np.ndarray) -> bool:
    """Returns whether classes differ only in trailing zeros. Those of 1 and 1.0 mean nothing."""
    is_fractional = values % 1 > 0
    spellings = column.per_row(range(len(column.texts)), -1)[is_fractional]
    texts = {str(column.texts[i]).replace(",", ".") for i in np.unique(spellings)}
    return len(texts) > len(np.unique(values[is_fractional]))
