"""A table's columns as labels, clients and features."""

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError, listing, log
from federated_opt.simulation.data import cells, csv_file, labels, limits, table_encoding
from federated_opt.simulation.data.examples import Examples
from federated_opt.simulation.experiment import settings

MAX_CATEGORIES = 1_000


def load_csv(data: settings.Data) -> Examples:
    """Loads a table with a label column and, optionally, a client column."""
    return _from_table(*csv_file.read(data), data)


def from_frame(given: pd.DataFrame, data: settings.Data) -> Examples:
    """Reads a DataFrame as the CSV file of the same cells would be read."""
    frame = table_encoding.as_table(given)
    frame = frame.mask(frame.isin(data.missing or ()))
    as_text = dict.fromkeys(csv_file.text_columns(data, list(frame)), object)
    return _from_table(frame.astype(as_text), ",", data)


def _from_table(frame: pd.DataFrame, separator: str, data: settings.Data) -> Examples:
    label, client = csv_file.label_and_client(data, list(frame))
    all_rows = frame.index
    dropped, categorical = (
        {
            csv_file.find_column(f"data.{key}", name, list(frame))
            for name in getattr(data, key) or ()
        }
        for key in ("drop", "categorical")
    )
    if needed := dropped & {label, client}:
        raise InputError(f"`data.drop` lists {needed.pop()!r}, which is the label or the client.")
    frame = _complete_rows(frame.drop(columns=list(dropped)), label, client, data)
    columns = {
        name: cells.Column(frame[name], data.missing or (), usual_missing=name != client)
        for name in frame
        if frame[name].dtype.kind not in "iuf"
    }
    clients, client_names = columns.pop(client).categories() if client else (None, [])
    decimal = data.decimal or table_encoding.decimal_mark(frame, columns, separator)

    def numbers_in(name: str) -> np.ndarray | None:
        if name in categorical:
            return None
        values = (
            columns[name].numbers(decimal)
            if name in columns
            else frame[name].to_numpy(float, na_value=np.nan)
        )
        if values is not None:
            table_encoding.check_finite(frame, name, values)
        return values

    read = _labels(columns[label], numbers_in(label), data)
    features = {name: numbers_in(name) for name in frame if name not in (label, client)}
    numbers = {k: v for k, v in features.items() if v is not None and not np.isnan(v).all()}
    words = {name: columns[name].categories() for name, v in features.items() if v is None}
    categories = {k: v for k, v in words.items() if k in categorical or not _is_identifier(*v)}
    if unused := [name for name in features if name not in numbers and name not in categories]:
        log.warning("Left out columns that are empty or look like IDs: %s.", listing(unused))
    if guessed := [f"{k} ({len(v[1])})" for k, v in categories.items() if k not in categorical]:
        log.warning("Read as categories: %s.", listing(guessed))
    _check_size(len(frame), numbers, categories)
    standardize = read.classes is None and data.standardize_label is not False
    return Examples(
        encode=table_encoding.Encoder(numbers, categories, read.labels, standardize),
        clients=clients,
        client_names=client_names,
        table_rows=all_rows.get_indexer(frame.index),
        **read._asdict(),
    )


def _complete_rows(
    frame: pd.DataFrame, label: str, client: str | None, data: settings.Data
) -> pd.DataFrame:
    for name in filter(None, (label, client)):
        present = cells.Column(
            frame[name], data.missing or (), usual_missing=name == label
        ).is_present()
        if not present.any():
            raise InputError(f"The column {name!r} is empty.")
        if not present.all():
            count, first = (~present).sum(), frame.index[~present][0]
            log.warning("Left out %d rows with no %r; the first is row %d.", count, name, first)
            frame = frame[present]
    return frame


def _labels(column: cells.Column, values: np.ndarray | None, data: settings.Data) -> labels.Labels:
    what = f"The label {column.name!r}"
    if values is None:
        if data.task == "regression" or data.threshold is not None:
            raise InputError(
                f"{what} holds words, but regression and `data.threshold` need numbers."
            )
        codes, names = column.categories()
        limits.check_classes(what, len(names))
        order = sorted(range(len(names)), key=lambda code: names[code].casefold())
        return labels.Labels(np.argsort(order).astype(np.int32)[codes], [names[c] for c in order])
    if np.isnan(values).any():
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
    limits.check_classes(what, len(distinct))
    is_open = data.task is None and len(distinct) > 2
    return labels.Labels(codes.astype(np.int32), [f"{v:.15g}" for v in distinct], is_open)


def _is_identifier(codes: np.ndarray, names: list[str]) -> bool:
    return len(names) > max(labels.FEW, np.count_nonzero(codes >= 0) / 2)


def _check_size(
    rows: int, numbers: dict[str, np.ndarray], categories: dict[str, tuple[np.ndarray, list[str]]]
) -> None:
    if not numbers and not categories:
        raise InputError("No column is left to predict from.")
    for name, (_, names) in categories.items():
        if len(names) > MAX_CATEGORIES:
            raise InputError(
                f"The column {name!r} has {len(names):,} categories, and the limit is "
                f"{MAX_CATEGORIES:,}. List it in `data.drop`, or group its values."
            )
    width = len(numbers) + sum(len(names) for _, names in categories.values())
    limits.check_bytes(f"{rows:,} rows of {width:,} encoded features", 4 * rows * width)
