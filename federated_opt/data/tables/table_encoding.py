"""Turns a table's columns into a matrix, by a record that is fitted on the training rows."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn import impute, preprocessing

from federated_opt.core.errors import InputError, listing, log
from federated_opt.data.examples import Encoded
from federated_opt.data.tables import cells, column_names, dates, table_features
from federated_opt.data.tables.cells import CATEGORIES, MOMENTS, NUMBERS, Values
from federated_opt.data.tables.table_features import Columns
from federated_opt.experiment import settings

# One column of the matrix: a scaled number or `calendar` feature, or whether a cell `equals` a
# category or is missing.
Feature = Mapping[str, Any]
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Imputes, scales and one-hot encodes, from what the training rows show."""

    columns: Columns
    labels: np.ndarray
    standardize_label: bool
    positions: int  # The number of columns, if they have no names.

    def __call__(self, train_rows: np.ndarray) -> Encoded:
        fitted = [pair for item in self.columns.items() for pair in _fit(*item, train_rows)]
        record: dict[str, Any] = {"features": [feature for feature, _ in fitted]}
        if self.positions:
            record["positions"] = self.positions
        if self.standardize_label:
            record["target"] = _scaling(self.labels[train_rows])
        x = _matrix([{**feature, "fill": fill} for feature, fill in fitted], self.columns)
        return _encoded(x, self.labels, record, self.columns)

    def as_recorded(self, record: Mapping[str, Any], labels: np.ndarray) -> Encoded:
        """Encodes the rows as an earlier run encoded its own."""
        known, columns = _recorded_columns(record["features"]), {}
        names = column_names.find_all(list(known), list(self.columns))
        if unused := [name for name in self.columns if name not in names.values()]:
            log.warning("Left out columns that `model.weights` does not use: %s.", listing(unused))
        for name, like in known.items():
            columns[name] = own = self.columns[names[name]]
            if own.kind != like.kind:
                raise InputError(
                    f"`model.weights` takes the column {names[name]!r} as {like.kind}; see "
                    "`data.categorical`."
                )
            if own.kind == CATEGORIES:
                columns[name] = cells.among(like.names, own)
        _note_new_categories(columns, known)
        record = {k: v for k, v in record.items() if k != "target" or labels.ndim > 1}
        return _encoded(_matrix(record["features"], columns), labels, record, columns)


def encode_again(
    frame: pd.DataFrame, separator: str, features: list[Feature], data: settings.Data
) -> np.ndarray:
    """Encodes new rows by the recorded features of the training rows."""
    known = _recorded_columns(features)
    columns = table_features.read_like(known, frame, separator, data)
    _note_new_categories(columns, known)
    return _matrix(features, columns)


def _fit(name: str, values: Values, rows: np.ndarray) -> Iterator[tuple[Feature, float | None]]:
    """Yields a column's features, each with the number that fills its missing cells."""
    train = values.rows[rows]
    if values.kind == CATEGORIES:
        for code in np.unique(train):
            yield {"column": name, "equals": values.names[code] if code >= 0 else None}, None
        return
    features: list[Feature] = [{"column": name}]
    if values.kind == MOMENTS:
        # Scaling would blow up a wave that differs by rounding alone, so that is left out too.
        parts = [p for p, of in dates.FEATURES.items() if pd.Series(of(train)).std() > _ROUNDING]
        features = [
            {"column": name, "calendar": part, "day_first": values.day_first}
            for part in parts or ["days"]
        ]
    for feature in features:
        imputer = impute.SimpleImputer(strategy="mean", keep_empty_features=True)
        filled = imputer.fit_transform(_quantity(feature, train)[:, None])
        yield {**feature, **_scaling(filled)}, imputer.statistics_[0]
    if np.isnan(train).any():
        yield {"column": name, "equals": None}, None


def _scaling(column: np.ndarray) -> dict[str, float]:
    scaler = preprocessing.StandardScaler().fit(column)
    return {"mean": float(scaler.mean_[0]), "scale": float(scaler.scale_[0])}


def _quantity(feature: Feature, rows: np.ndarray) -> np.ndarray:
    return dates.FEATURES[feature["calendar"]](rows) if "calendar" in feature else rows


def _matrix(features: list[Feature], columns: Columns) -> np.ndarray:
    def encoded(feature: Feature) -> np.ndarray:
        kind, rows, names, _ = columns[feature["column"]]
        if kind == CATEGORIES:
            return rows == (-1 if feature["equals"] is None else names.index(feature["equals"]))
        if "equals" in feature:
            return np.isnan(rows)
        # The fill equals the mean up to rounding. Stored fingerprints of data depend on its bits.
        fill, rows = feature.get("fill", feature["mean"]), _quantity(feature, rows)
        scaled = (np.where(np.isnan(rows), fill, rows) - feature["mean"]) / feature["scale"]
        return scaled.astype(np.float32)

    return np.stack(list(map(encoded, features)), axis=1, dtype=np.float32)


def _encoded(x: np.ndarray, y: np.ndarray, record: dict[str, Any], columns: Columns) -> Encoded:
    if "target" in record:
        y = (y - record["target"]["mean"]) / record["target"]["scale"]
    given = {name: _recognizable(values) for name, values in columns.items()}
    return Encoded(x, y if y.ndim == 1 else y.astype(np.float32), record, cells=given)


def _recognizable(values: Values) -> np.ndarray:
    """Returns a column of `Encoded.cells`, where all spellings of a category are one number."""
    if values.kind != CATEGORIES:
        return values.rows
    keys = (repr(cells.by_value(cells.category_key(name))).encode() for name in values.names)
    return np.array([*map(zlib.crc32, keys), np.nan], np.float32)[values.rows]


def _recorded_columns(features: list[Feature]) -> Columns:
    """Returns the columns that the features were fitted on, without their rows."""
    columns = {}
    for name, group in itertools.groupby(features, lambda feature: feature["column"]):
        first, *_ = own = list(group)
        kind = MOMENTS if "calendar" in first else NUMBERS if "mean" in first else CATEGORIES
        names = [feature["equals"] for feature in own if feature.get("equals") is not None]
        columns[name] = Values(kind, np.zeros(0), names, first.get("day_first", {}))
    return columns


def _note_new_categories(columns: Columns, known: Columns) -> None:
    for name, values in columns.items():
        if new := values.names[len(known[name].names) :]:
            log.warning(
                "The column %r has categories that training did not: %s. They count as none of "
                "the known ones.",
                name,
                listing(new, most=10),
            )
