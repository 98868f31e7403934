"""Turns a table's columns into a matrix: when training, and again from the record of that."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn import impute, preprocessing

from federated_opt.core.errors import InputError, listing, log
from federated_opt.data.examples import Encoded
from federated_opt.data.tables import cells, column_names, dates
from federated_opt.experiment import settings

# One column of the matrix: a scaled number or `calendar` feature, or whether a cell `equals` a
# category or is missing.
Feature = Mapping[str, Any]
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}
_ROUNDING = 1e-9
_EXACT = 2**53  # Longer codes would be rounded to one value.


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Imputes, scales and one-hot encodes, from what the training rows show."""

    numbers: dict[str, np.ndarray]
    moments: dict[str, dates.Moments]
    categories: dict[str, tuple[np.ndarray, list[str]]]
    labels: np.ndarray
    standardize_label: bool
    positions: int = 0  # The number of columns, if they have no names.

    def __call__(self, train_rows: np.ndarray) -> Encoded:
        blocks: list[np.ndarray] = []
        features: list[dict[str, Any]] = []
        for name, values, parts in self._quantities(train_rows):
            for details, part in parts:
                column = part[:, None]
                imputer = impute.SimpleImputer(strategy="mean", keep_empty_features=True)
                scaled, scaling = _standardize(
                    imputer.fit(column[train_rows]).transform(column), train_rows
                )
                blocks.append(scaled)
                features.append({"column": name, **details, **scaling})
            if (absent := np.isnan(values[:, None]))[train_rows].any():
                blocks.append(absent)
                features.append({"column": name, "equals": None})
        for name, (codes, names) in self.categories.items():
            seen = np.unique(codes[train_rows])
            blocks.append(codes[:, None] == seen)
            features += [{"column": name, "equals": names[c] if c >= 0 else None} for c in seen]
        x = np.concatenate(blocks, axis=1, dtype=np.float32)
        record = {"features": features, **({"positions": self.positions} if self.positions else {})}
        seconds = {name: moments.seconds for name, moments in self.moments.items()}
        given = _cells({**self.numbers, **seconds}, self.categories)
        if not self.standardize_label:
            y = self.labels if self.labels.ndim == 1 else self.labels.astype(np.float32)
            return Encoded(x, y, record, cells=given)
        y, target = _standardize(self.labels, train_rows)
        return Encoded(x, y, {**record, "target": target}, cells=given)

    def _quantities(
        self, train_rows: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, list[tuple[dict[str, Any], np.ndarray]]]]:
        """Yields each column of numbers or moments, with the features that come of it."""
        for name, values in self.numbers.items():
            yield name, values, [({}, values)]
        for name, (seconds, day_first) in self.moments.items():
            parts = {part: function(seconds) for part, function in dates.FEATURES.items()}
            # Scaling would blow up a wave that differs by rounding alone, so that is left out too.
            varying = [p for p, v in parts.items() if pd.Series(v[train_rows]).std() > _ROUNDING]
            yield (
                name,
                seconds,
                [
                    ({"calendar": part, "day_first": day_first}, parts[part])
                    for part in varying or ["days"]
                ],
            )

    def as_recorded(self, record: Mapping[str, Any], labels: np.ndarray) -> Encoded:
        """Encodes the rows as an earlier run encoded its own."""
        features, own = record["features"], [*self.numbers, *self.moments, *self.categories]
        names = matching_names(list(dict.fromkeys(feature["column"] for feature in features)), own)
        if unused := [name for name in own if name not in names.values()]:
            log.warning(
                "Left out columns that `model.weights` has no use for: %s.", listing(unused)
            )
        numbers, categories = {}, {}
        for name, kind in _kinds(features).items():
            if (found := names[name]) not in getattr(self, kind):
                raise InputError(
                    f"`model.weights` takes the column {found!r} as {kind}; see `data.categorical`."
                )
            if kind == "categories":
                categories[name] = self.categories[found]
            else:
                numbers[name] = (
                    self.numbers[found] if kind == "numbers" else self.moments[found].seconds
                )
        x, target = _matrix(features, numbers, categories), record.get("target")
        given = _cells(numbers, categories)
        if labels.ndim == 1 or target is None:
            y = labels if labels.ndim == 1 else labels.astype(np.float32)
            return Encoded(
                x, y, {key: record[key] for key in record if key != "target"}, cells=given
            )
        y = (labels - target["mean"]) / target["scale"]
        return Encoded(x, y.astype(np.float32), dict(record), cells=given)


def _cells(
    numbers: Mapping[str, np.ndarray], categories: Mapping[str, tuple[np.ndarray, list[str]]]
) -> dict[str, np.ndarray]:
    """Returns `Encoded.cells`. A category is a number that its other spellings share."""
    found = dict(numbers)
    for column, (codes, names) in categories.items():
        keys = (repr(_by_value(str(cells.category_key(name)))).encode() for name in names)
        found[column] = np.array([*map(zlib.crc32, keys), np.nan], np.float32)[codes]
    return found


def _standardize(column: np.ndarray, train_rows: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    scaler = preprocessing.StandardScaler().fit(column[train_rows])
    record = {"mean": float(scaler.mean_[0]), "scale": float(scaler.scale_[0])}
    return scaler.transform(column).astype(np.float32), record


def _kinds(features: Sequence[Feature]) -> dict[str, str]:
    """Returns, for each column, the field of `Encoder` that it was in."""
    kinds: dict[str, str] = {}
    for feature in features:
        kind = (
            "moments" if "calendar" in feature else "numbers" if "mean" in feature else "categories"
        )
        kinds.setdefault(feature["column"], kind)
    return kinds


def matching_names(wanted: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Returns, for each column that a model was trained on, its name in another table."""
    matches = {name: column_names.matching(name, present) for name in wanted}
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
    texts = {n: cells.Column(frame[n], data) for n in frame if frame[n].dtype.kind not in "biuf"}
    decimal = cells.proven_decimal_mark(frame, texts, separator, data)
    numbers = {}
    for name in frame:
        values = (
            numbers_of(texts[name], decimal)
            if name in texts
            else frame[name].to_numpy(float, na_value=np.nan)
        )
        numbers[name] = cells.known_numbers(name, values, dataclasses.replace(data, reader=None))
    return numbers


def encode_again(
    frame: pd.DataFrame, separator: str, features: Sequence[Feature], data: settings.Data
) -> np.ndarray:
    """Encodes new rows as `Encoder` did the training rows, from its record."""
    kinds = _kinds(features)
    numbers = numbers_in(frame[[n for n in kinds if kinds[n] == "numbers"]], separator, data)
    for name, day_first in {
        f["column"]: f["day_first"] for f in features if "calendar" in f
    }.items():
        numbers[name] = seconds_in(cells.Column(frame[name], data), data.day_first, day_first)
    words = [name for name in frame if name not in numbers]
    categories = {name: cells.Column(frame[name], data).categories() for name in words}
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
            blocks += [_quantity(feature, numbers[name]) for feature in own]
        else:
            blocks += _indicators(name, *categories[name], [feature["equals"] for feature in own])
    return np.stack(blocks, axis=1, dtype=np.float32)


def _quantity(feature: Feature, values: np.ndarray) -> np.ndarray:
    if "equals" in feature:
        return np.isnan(values)
    if "calendar" in feature:
        values = dates.FEATURES[feature["calendar"]](values)
    return np.nan_to_num((values - feature["mean"]) / feature["scale"])


def seconds_in(
    column: cells.Column, day_first: bool | None, known: Mapping[str, bool]
) -> np.ndarray:
    """Reads a column in which a model takes dates or times."""
    if not (is_present := column.is_present()).any():
        return np.full(len(is_present), np.nan)
    if moments := dates.read(column, day_first, known):
        return moments.seconds
    raise InputError(
        f"The model takes dates or times in the column {column.name!r}, and it holds "
        f"{listing(filter(None, column.texts), most=5)}. Mend or empty those cells."
    )


def numbers_of(column: cells.Column, decimal: str | None) -> np.ndarray:
    """Reads a column in which a model takes numbers."""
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
    matches = matching_categories(names, known)
    if unseen := [name for name, match in zip(names, matches, strict=True) if match < 0]:
        log.warning(
            "The column %r has categories that training did not: %s. They count as none of the "
            "known ones.",
            column,
            listing(unseen, most=10),
        )
    positions = np.array([*matches, known.index(None) if None in known else -1])[codes]
    return [positions == index for index in range(len(known))]


def matching_categories(
    names: Sequence[str], known: Sequence[str | None], merges: bool = True
) -> list[int]:
    """Returns each name's place among the known ones, or -1. `merges` ignores their spelling."""
    matches: dict[str, int] = {}
    # Saving a table again turns the category 3 into 3.0 or True into 1, so values match too.
    keys: list[Any] = [_by_value, cells.category_key, str] if merges else [_by_value, str]
    for key in keys:
        places = {key(name): place for place, name in enumerate(known) if name is not None}
        matches.update({name: places[key(name)] for name in names if key(name) in places})
    return [matches.get(name, -1) for name in names]


def _by_value(name: str) -> float | str:
    if name.casefold() in _TRUTH_VALUES:
        return _TRUTH_VALUES[name.casefold()]
    try:
        value = float(name.replace(",", "."))
    except ValueError:
        return name
    return value if abs(value) < _EXACT else name
