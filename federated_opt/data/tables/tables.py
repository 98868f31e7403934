"""A table's columns as labels, clients and features."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError, listing, log
from federated_opt.data import examples, labels, limits
from federated_opt.data.examples import Examples
from federated_opt.data.tables import (
    cells,
    column_names,
    table_encoding,
    table_features,
    table_files,
)
from federated_opt.data.tables.table_files import Joined
from federated_opt.experiment import settings


def load(data: settings.Data, train: Any = None, validation: Any = None) -> Examples:
    """Loads a table from files, or DataFrames that are read as files of the same cells would be.

    The training set alone decides what each column holds.
    """
    if validation is not None and not hasattr(validation, "columns"):
        raise InputError("The training rows are a table, so `validation_data=` takes a DataFrame.")
    given = {"train": train, "validation": validation}
    tables = table_files.read(data, {name: one for name, one in given.items() if one is not None})
    names = list(dict.fromkeys(name for table in tables.values() for name in table.frame))
    positions = column_names.count_positions(list(tables["train"].frame))
    label, client = column_names.label_and_client(data, names)
    dropped = set(column_names.listed(data, "drop", names))
    listed = {key: column_names.listed(data, key, names) for key in ("categorical", "keep")}
    if needed := dropped & {label, client}:
        raise InputError(f"`data.drop` lists {needed.pop()!r}, which is the label or the client.")
    if both := dropped.intersection(listed["keep"]):
        raise InputError(f"`data.drop` and `data.keep` both list {both.pop()!r}; choose one.")
    used = [name for name in names if name not in dropped]
    as_text = dict.fromkeys({label, client, *listed["categorical"]} - {None, *dropped}, object)

    rows, start = [], 0
    for name, table in tables.items():
        frame = table.frame.reindex(columns=used).astype(as_text)
        own = np.flatnonzero(_is_complete(frame, label, client, name, data))
        tables[name] = table._replace(frame=frame.iloc[own], files=table.files[own])
        rows.append(start + own)
        start += len(frame)
    owners = _owners(tables, client, data)
    used = [name for name in used if name != client]
    columns, read = _read_columns(list(tables.values()), used, label, listed, data)
    standardize = read.classes is None and data.standardize_label is not False
    encoder = table_encoding.Encoder(columns, read.labels, standardize, positions)
    return Examples(encode=encoder, table_rows=np.concatenate(rows), **owners, **read._asdict())


def _read_columns(
    tables: Sequence[Joined],
    names: list[str],
    label: str,
    listed: Mapping[str, list[str]],
    data: settings.Data,
) -> tuple[table_features.Columns, labels.Labels]:
    """Returns the features and the labels, with the training rows first."""
    train, *held_out = tables
    frame = train.frame[names]
    texts = cells.text_columns(frame, data)
    decimal: str | None = "."
    if train.separator != table_files.MIXED:
        decimal = data.decimal or cells.decimal_mark(frame, texts, train.separator)
    marks = [_decimal_mark(table, names, train, decimal, data) for table in held_out]

    values = None if label in listed["categorical"] else texts[label].numbers(decimal, False)
    others = [cells.Column(table.frame[label], data) for table in held_out]
    read = _labels(texts[label], values, list(zip(others, marks, strict=True)), data)
    frame = frame.drop(columns=label)
    columns = table_features.read(frame, texts, decimal, train.files, listed, data)
    table_features.check_size(columns, len(read.labels))
    for table, mark in zip(held_out, marks, strict=True):
        keys = dataclasses.replace(data, decimal=mark)
        more = table_features.read_like(columns, table.frame, table.separator, keys)
        for name, own in more.items():
            columns[name] = own._replace(rows=np.concatenate([columns[name].rows, own.rows]))
    return columns, read


def _decimal_mark(
    table: Joined, names: list[str], train: Joined, decimal: str | None, data: settings.Data
) -> str | None:
    """Returns a held-out table's mark. Where it shows none, it may share the training table's."""
    if table.separator == table_files.MIXED:
        return "."
    if table.separator == train.separator:
        data = dataclasses.replace(data, decimal=decimal)
    frame = table.frame[names]
    return cells.proven_decimal_mark(frame, cells.text_columns(frame, data), table.separator, data)


def _is_complete(
    frame: pd.DataFrame, label: str, client: str | None, set_name: str, data: settings.Data
) -> np.ndarray:
    """Returns which rows have a label and, where they need one, a client."""
    is_complete = np.ones(len(frame), bool)
    for name in filter(None, (label, client)):
        column = cells.Column(frame[name], data, usual_missing=name == label)
        is_present = column.is_present()
        if name == label:
            is_present &= ~column.is_infinite()
        elif set_name != "train" and not is_present.any():
            continue  # A held-out file need not say whose its rows are.
        if not (is_complete & is_present).any():
            raise InputError(f"The column {name!r} is empty in the {set_name} set.")
        if (is_lost := is_complete & ~is_present).any():
            first = cells.row_name(frame.index[is_lost][0])
            log.warning(
                "Left out %d rows with no %r; the first is row %s.", is_lost.sum(), name, first
            )
        is_complete &= is_present
    return is_complete


def _owners(
    tables: Mapping[str, Joined], client: str | None, data: settings.Data
) -> dict[str, Any]:
    """Returns the fields of `Examples` that say whose each row is."""
    names: Sequence[str] = []
    owners = {}
    for name, table in tables.items():
        if client is not None:
            column = cells.Column(table.frame[client], data, usual_missing=False)
            column.note_merged_spellings()
            _, owners[name], names, _ = column.categories(names)
        elif table.owners:
            names = list(dict.fromkeys([*names, *table.owners]))
            owners[name] = pd.Index(names).get_indexer(table.owners)[table.files]
        else:
            owners[name] = np.full(len(table.frame), examples.NO_OWNER)
    if client is not None:
        values = pd.to_numeric(pd.Series(names, names), errors="coerce").dropna()
        if len(twins := values.index[values.duplicated(keep=False)]):
            log.warning("These count as different clients: %s.", listing(twins, most=6))
    clients = owners.pop("train")
    return {"clients": clients if names else None, "client_names": names, "held_out": owners}


def _labels(
    column: cells.Column,
    values: np.ndarray | None,
    held_out: Sequence[tuple[cells.Column, str | None]],
    data: settings.Data,
) -> labels.Labels:
    """Reads the labels. `values` are the training labels as numbers, if they are numbers."""
    what = f"The label {column.name!r}"
    if values is None:
        if data.task == "regression" or data.threshold is not None:
            raise InputError(
                f"{what} holds words, but regression and `data.threshold` need numbers."
            )
        column.note_merged_spellings()
        _, codes, names, _ = column.categories()
        limits.check_classes(what, count := len(names))
        for other, _ in held_out:
            _, more, names, _ = other.categories(names)
            codes = np.concatenate([codes, more])
        if len(names) > count:
            raise InputError(labels.unknown_class(names[count]))
        order = sorted(range(count), key=lambda code: names[code].casefold())
        return labels.Labels(np.argsort(order).astype(np.int32)[codes], [names[c] for c in order])
    every = np.concatenate([values, *(other.as_numbers(mark) for other, mark in held_out)])
    every = cells.known_numbers(column.name, every, cells.missing_numbers(data))
    if np.isnan(every).any():
        raise InputError(
            f'{what} has cells such as "-" among its numbers; list them in `data.missing`.'
        )
    if data.threshold is not None:
        if data.task == "regression":
            raise InputError("`data.threshold` makes two classes; remove it for regression.")
        count = len(np.unique(values > data.threshold))
        limits.check_classes(f"{what}, cut at {data.threshold:g},", count)
        names = [f"up to {data.threshold:g}", f"above {data.threshold:g}"]
        return labels.Labels((every > data.threshold).astype(np.int32), names)
    distinct = np.unique(values)
    if data.task == "regression" or (data.task is None and (distinct % 1).any()):
        return labels.Labels(every[:, None], None)
    if data.task is None and len(distinct) > labels.FEW:
        question = labels.question_about(what, len(distinct))
        return labels.Labels(every[:, None], None, True, question)
    if column.reading.finds_codes and _are_codes(column, values):
        log.warning("%s has classes such as 250.1 and 250.10, which are kept apart.", what)
        return _labels(column, None, held_out, data)
    limits.check_classes(what, len(distinct))
    is_open = data.task is None and len(distinct) > 2
    if len(unknown := np.setdiff1d(every, distinct)):
        return labels.with_unknown_class(every, f"{unknown[0]:.15g}", is_open)
    codes = np.searchsorted(distinct, every).astype(np.int32)
    return labels.Labels(codes, [f"{v:.15g}" for v in distinct], is_open)


def _are_codes(column: cells.Column, values: np.ndarray) -> bool:
    """Returns whether classes differ only in trailing zeros. 1 and 1.0 do not count."""
    is_fractional = values % 1 > 0
    spellings = column.per_row(range(len(column.texts)), -1)[is_fractional]
    texts = {str(column.texts[i]).replace(",", ".") for i in np.unique(spellings)}
    return len(texts) > len(np.unique(values[is_fractional]))
