"""The `csv` source: a table's columns as labels, clients and features."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from sklearn import impute, preprocessing

from federated_opt.core.errors import InputError, listing, log
from federated_opt.simulation.data import cells, csv_file, examples
from federated_opt.simulation.data.examples import Encoded, Examples
from federated_opt.simulation.experiment import settings

MAX_CATEGORIES = 1_000
_FEW = 50  # Up to this many different values can pass for classes or categories unasked.


@dataclasses.dataclass(frozen=True)
class _Encoder:
    """Imputes, scales and one-hot encodes, from what the training rows show."""

    numbers: dict[str, np.ndarray]
    categories: dict[str, tuple[np.ndarray, list[str]]]
    labels: np.ndarray

    def __call__(self, train_rows: np.ndarray) -> Encoded:
        blocks: list[np.ndarray] = []
        features: list[dict[str, Any]] = []
        for name, values in self.numbers.items():
            column, absent = values[:, None], np.isnan(values[:, None])
            imputer = impute.SimpleImputer(strategy="mean", keep_empty_features=True)
            scaled, record = _standardize(
                imputer.fit(column[train_rows]).transform(column), train_rows
            )
            blocks.append(scaled)
            features.append({"column": name, **record})
            if absent[train_rows].any():
                blocks.append(absent)
                features.append({"column": name, "equals": None})
        for name, (codes, names) in self.categories.items():
            seen = np.unique(codes[train_rows])
            blocks.append(codes[:, None] == seen)
            features += [{"column": name, "equals": names[c] if c >= 0 else None} for c in seen]
        x = np.concatenate(blocks, axis=1, dtype=np.float32)
        if self.labels.ndim == 1:
            return Encoded(x, self.labels, {"features": features})
        y, target = _standardize(self.labels, train_rows)
        return Encoded(x, y, {"features": features, "target": target}, target["scale"])


def _standardize(column: np.ndarray, train_rows: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    scaler = preprocessing.StandardScaler().fit(column[train_rows])
    record = {"mean": float(scaler.mean_[0]), "scale": float(scaler.scale_[0])}
    return scaler.transform(column).astype(np.float32), record


def load_csv(data: settings.Data) -> Examples:
    """Loads a table with a label column and, optionally, a client column."""
    frame, separator, label, client = csv_file.read(data)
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
    decimal = data.decimal or _decimal_mark(frame, columns, separator)

    def numbers_in(name: str) -> np.ndarray | None:
        if name in categorical:
            return None
        values = columns[name].numbers(decimal) if name in columns else frame[name].to_numpy(float)
        if values is not None and np.isinf(values).any():
            row = frame.index[np.argmax(np.isinf(values))]
            raise InputError(f"Row {row}, column {name!r} is infinite. Mend the cell or empty it.")
        return values

    labels, classes = _labels(columns[label], numbers_in(label), data)
    features = {name: numbers_in(name) for name in frame if name not in (label, client)}
    numbers = {k: v for k, v in features.items() if v is not None and not np.isnan(v).all()}
    words = {name: columns[name].categories() for name, v in features.items() if v is None}
    categories = {k: v for k, v in words.items() if k in categorical or not _is_identifier(*v)}
    if unused := [name for name in features if name not in numbers and name not in categories]:
        log.warning("Left out columns that are empty or look like IDs: %s.", listing(unused))
    if guessed := [f"{k} ({len(v[1])})" for k, v in categories.items() if k not in categorical]:
        log.warning("Read as categories: %s.", listing(guessed))
    _check_size(len(frame), numbers, categories)
    return Examples(labels, classes, _Encoder(numbers, categories, labels), clients, client_names)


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


def _decimal_mark(
    frame: pd.DataFrame, columns: dict[str, cells.Column], separator: str
) -> str | None:
    """Returns the decimal mark that the numbers prove, or else the one the separator implies."""
    marks = set().union(*(column.decimal_marks() for column in columns.values()))
    if any((frame[name] % 1 > 0).any() for name in frame.select_dtypes("float")):
        marks.add(".")
    if len(marks) == 1:
        return marks.pop()
    return "." if marks or separator == "," else None


def _labels(
    column: cells.Column, values: np.ndarray | None, data: settings.Data
) -> tuple[np.ndarray, list[str] | None]:
    what = f"The label {column.name!r}"
    if values is None:
        if data.task == "regression" or data.threshold is not None:
            raise InputError(
                f"{what} holds words, but regression and `data.threshold` need numbers."
            )
        codes, names = column.categories()
        examples.check_classes(what, len(names))
        order = sorted(range(len(names)), key=lambda code: names[code].casefold())
        return np.argsort(order).astype(np.int32)[codes], [names[code] for code in order]
    if np.isnan(values).any():
        raise InputError(
            f'{what} has cells such as "-" among its numbers; list them in `data.missing`.'
        )
    if data.threshold is not None:
        if data.task == "regression":
            raise InputError("`data.threshold` makes two classes; remove it for regression.")
        above = values > data.threshold
        examples.check_classes(f"{what}, cut at {data.threshold:g},", len(np.unique(above)))
        return above.astype(np.int32), [f"up to {data.threshold:g}", f"above {data.threshold:g}"]
    distinct, codes = np.unique(values, return_inverse=True)
    if data.task == "regression" or (data.task is None and (distinct % 1).any()):
        return values[:, None], None
    if data.task is None and len(distinct) > _FEW:
        raise InputError(
            f'{what} has {len(distinct):,} different whole numbers. Set data.task = "regression" '
            'or "classification".'
        )
    examples.check_classes(what, len(distinct))
    return codes.astype(np.int32), [f"{value:.15g}" for value in distinct]


def _is_identifier(codes: np.ndarray, names: list[str]) -> bool:
    return len(names) > max(_FEW, np.count_nonzero(codes >= 0) / 2)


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
    examples.check_bytes(f"{rows:,} rows of {width:,} encoded features", 4 * rows * width)
