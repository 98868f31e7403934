"""Turns a table's columns into a matrix: when training, and again from the record of that."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn import impute, preprocessing

from federated_opt.core.errors import InputError, listing, log
from federated_opt.simulation.data import cells, csv_file
from federated_opt.simulation.data.examples import Encoded
from federated_opt.simulation.experiment import settings

# One column of the matrix: a scaled number, or whether a cell `equals` a category or is missing.
Feature = Mapping[str, Any]
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Imputes, scales and one-hot encodes, from what the training rows show."""

    numbers: dict[str, np.ndarray]
    categories: dict[str, tuple[np.ndarray, list[str]]]
    labels: np.ndarray
    standardize_label: bool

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
        if not self.standardize_label:
            y = self.labels if self.labels.ndim == 1 else self.labels.astype(np.float32)
            return Encoded(x, y, {"features": features})
        y, target = _standardize(self.labels, train_rows)
        return Encoded(x, y, {"features": features, "target": target})

    def as_recorded(self, record: Mapping[str, Any], labels: np.ndarray) -> Encoded:
        """Encodes the rows as an earlier run encoded its own."""
        features, own = record["features"], [*self.numbers, *self.categories]
        names = matching_names(list(dict.fromkeys(feature["column"] for feature in features)), own)
        if unused := [name for name in own if name not in names.values()]:
            log.warning(
                "Left out columns that `model.weights` has no use for: %s.", listing(unused)
            )
        numeric = {feature["column"] for feature in features if "mean" in feature}
        for name, found in names.items():
            if (name in numeric) != (found in self.numbers):
                kind = "numbers" if name in numeric else "categories"
                raise InputError(
                    f"`model.weights` takes the column {found!r} as {kind}; see `data.categorical`."
                )
        numbers = {name: self.numbers[names[name]] for name in numeric}
        categories = {n: self.categories[found] for n, found in names.items() if n not in numeric}
        x, target = _matrix(features, numbers, categories), record.get("target")
        if labels.ndim == 1 or target is None:
            return Encoded(
                x, labels if labels.ndim == 1 else labels.astype(np.float32), {"features": features}
            )
        y = (labels - target["mean"]) / target["scale"]
        return Encoded(x, y.astype(np.float32), dict(record))


def _standardize(column: np.ndarray, train_rows: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    scaler = preprocessing.StandardScaler().fit(column[train_rows])
    record = {"mean": float(scaler.mean_[0]), "scale": float(scaler.scale_[0])}
    return scaler.transform(column).astype(np.float32), record


def as_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns a user's DataFrame with text for names, and its rows counted from 0."""
    names = pd.Index([" ".join(str(name).split()) for name in frame.columns])
    if not names.is_unique:
        raise InputError(f"Two columns are named {names[names.duplicated()][0]!r}; rename one.")
    if frame.empty:
        raise InputError("The DataFrame has no rows.")
    return frame.set_axis(names, axis=1).reset_index(drop=True)


def decimal_mark(
    frame: pd.DataFrame, columns: dict[str, cells.Column], separator: str
) -> str | None:
    """Returns the decimal mark that the numbers prove, or else the one the separator implies."""
    marks = set().union(*(column.decimal_marks() for column in columns.values()))
    if any((frame[name] % 1 > 0).any() for name in frame.select_dtypes("float")):
        marks.add(".")
    if len(marks) == 1:
        return marks.pop()
    return "." if marks or separator == "," else None


def check_finite(frame: pd.DataFrame, name: str, values: np.ndarray) -> None:
    """Refuses infinity among the numbers that were read from a column."""
    if np.isinf(values).any():
        row = frame.index[np.argmax(np.isinf(values))]
        raise InputError(f"Row {row}, column {name!r} is infinite. Mend the cell or empty it.")


def matching_names(wanted: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Returns, for each column that a model was trained on, its name in another table."""
    matches = {name: csv_file.matching_columns(name, present) for name in wanted}
    if absent := [name for name, found in matches.items() if not found]:
        raise InputError(
            f"The model needs columns that are not there: {listing(absent)}. The input has "
            f"{listing(present)}."
        )
    for name, found in matches.items():
        if len(found) > 1:
            raise InputError(f"The columns {found} could each be {name!r}; rename one.")
    return {name: found[0] for name, found in matches.items()}


def numbers_in(frame: pd.DataFrame, separator: str, data: settings.Data) -> dict[str, np.ndarray]:
    """Reads columns in which a model takes numbers, with NaN for a missing cell."""
    missing = data.missing or ()
    texts = {n: cells.Column(frame[n], missing) for n in frame if frame[n].dtype.kind not in "biuf"}
    # `data.decimal` was set for the training file, so what this one proves comes first.
    decimal = (
        decimal_mark(frame, texts, "") or data.decimal or decimal_mark(frame, texts, separator)
    )
    marks = [value for mark in missing if isinstance(value := _by_value(str(mark)), float)]
    numbers = {}
    for name in frame:
        values = (
            _numbers(texts[name], decimal)
            if name in texts
            else frame[name].to_numpy(float, na_value=np.nan)
        )
        check_finite(frame, name, values)
        numbers[name] = np.where(np.isin(values, marks), np.nan, values)
    return numbers


def encode_again(
    frame: pd.DataFrame, separator: str, features: Sequence[Feature], data: settings.Data
) -> np.ndarray:
    """Encodes new rows as `Encoder` did the training rows, from its record."""
    numbers = numbers_in(frame[[f["column"] for f in features if "mean" in f]], separator, data)
    words = [name for name in frame if name not in numbers]
    categories = {n: cells.Column(frame[n], data.missing or ()).categories() for n in words}
    return _matrix(features, numbers, categories)


def _matrix(
    features: Sequence[Feature],
    numbers: Mapping[str, np.ndarray],
    categories: Mapping[str, tuple[np.ndarray, list[str]]],
) -> np.ndarray:
    blocks = []
    for name, group in itertools.groupby(features, lambda feature: feature["column"]):
        own = list(group)
        if name in numbers:
            blocks.append(np.nan_to_num((numbers[name] - own[0]["mean"]) / own[0]["scale"]))
            blocks += [np.isnan(numbers[name]) for _ in own[1:]]
        else:
            blocks += _indicators(name, *categories[name], [feature["equals"] for feature in own])
    return np.stack(blocks, axis=1, dtype=np.float32)


def _numbers(column: cells.Column, decimal: str | None) -> np.ndarray:
    if (values := column.numbers(decimal, may_be_left_out=False)) is not None:
        return values
    codes, words = column.categories()
    if all(word.casefold() in _TRUTH_VALUES for word in words):
        return np.array([*(_TRUTH_VALUES[word.casefold()] for word in words), np.nan])[codes]
    raise InputError(
        f"The model takes numbers in the column {column.name!r}, and it holds "
        f"{listing(words, most=5)}. Mend or empty those cells."
    )


def _indicators(
    column: str, codes: np.ndarray, names: list[str], known: Sequence[str | None]
) -> list[np.ndarray]:
    """Returns, for each known category or `None` for a missing cell, which rows have it."""
    # Saving a table again turns the category 3 into 3.0 or True into 1, so values match too.
    by_key = {_by_value(name): i for i, name in enumerate(known) if name is not None}
    by_key.update({cells.category_key(name): i for i, name in enumerate(known)})
    matches = [by_key.get(cells.category_key(n), by_key.get(_by_value(n), -1)) for n in names]
    if unseen := [name for name, match in zip(names, matches, strict=True) if match < 0]:
        log.warning(
            "The column %r has categories that training did not: %s. They count as none of the "
            "known ones.",
            column,
            listing(unseen, most=10),
        )
    positions = np.array([*matches, by_key.get(None, -1)])[codes]
    return [positions == index for index in range(len(known))]


def _by_value(name: str) -> float | str | None:
    if name.casefold() in _TRUTH_VALUES:
        return _TRUTH_VALUES[name.casefold()]
    try:
        return float(name.replace(",", "."))
    except ValueError:
        return cells.category_key(name)
