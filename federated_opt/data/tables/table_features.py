"""Sorts a table's columns into numbers, moments and categories, and leaves out the useless ones."""

import dataclasses

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError, listing, log
from federated_opt.data import limits
from federated_opt.data.tables import cells, dates, identifiers, table_encoding
from federated_opt.experiment import settings

MAX_CATEGORIES = 1_000


class Features:
    """The columns that have been added, by what they hold."""

    def __init__(self, categorical: set[str], kept: set[str], data: settings.Data) -> None:
        self.categorical, self._kept, self._data = categorical, kept, data
        self.numbers: dict[str, np.ndarray] = {}
        self.moments: dict[str, dates.Moments] = {}
        self.categories: dict[str, tuple[np.ndarray, list[str]]] = {}
        self._empty: list[str] = []
        self._ids: list[str] = []
        self._suspects: list[str] = []
        self._counters: dict[str, np.ndarray] = {}

    def add(
        self, given: pd.Series, column: cells.Column | None, decimal: str | None, files: np.ndarray
    ) -> None:
        """Takes a column and, unless pandas has read it as numbers, its texts."""
        name, data = str(given.name), self._data
        if column is None:
            self._add_numbers(name, given.to_numpy(float, na_value=np.nan), files)
        elif name in self.categorical:
            self._add_words(column)
        elif not data.is_first_reader and (moments := dates.read(column, data.day_first, {})):
            self.moments[name] = moments
        elif (values := column.numbers(decimal)) is not None:
            self._add_numbers(name, values, files)
        elif name not in self._kept and identifiers.are_words_ids(*column.categories()):
            self._ids.append(name)
        else:
            self._add_words(column)

    def finish(self, rows: int) -> None:
        """Says what became of the columns, and refuses too few or too many features."""
        if not (self.numbers or self.moments or self.categories):
            # With nothing else to predict from, a column that counts up must be meant.
            self.numbers, self._suspects = self._counters, list(self._counters)
            self._ids = [name for name in self._ids if name not in self._counters]
        if self._empty:
            log.warning("Left out columns that are empty: %s.", listing(self._empty))
        if self._ids:
            log.warning(
                "Left out columns that look like IDs: %s. See `data.keep`.", listing(self._ids)
            )
        if self.moments:
            log.warning("Read as dates or times: %s.", listing(self.moments))
        sizes = {name: len(names) for name, (_, names) in self.categories.items()}
        if guessed := [f"{n} ({size})" for n, size in sizes.items() if n not in self.categorical]:
            log.warning("Read as categories: %s.", listing(guessed))
        orders = {
            order for moments in self.moments.values() for order in moments.day_first.values()
        }
        if self._data.day_first not in (None, *orders):
            log.warning("`data.day_first` is not used: no date is written in that order.")
        if self._suspects:
            log.warning(
                "Used as measurements, though they could be IDs: %s. See `data.drop`.",
                listing(self._suspects),
            )

        width = len(self.numbers) + len(dates.FEATURES) * len(self.moments) + sum(sizes.values())
        if not width:
            raise InputError("No column is left to predict from; see `data.keep` and `data.drop`.")
        for name, size in sizes.items():
            if size > MAX_CATEGORIES:
                raise InputError(
                    f"The column {name!r} has {size:,} categories, and the limit is "
                    f"{MAX_CATEGORIES:,}. List it in `data.drop`, or group its values."
                )
        limits.check_bytes(f"{rows:,} rows of {width:,} encoded features", 4 * rows * width)

    def extend(self, frame: pd.DataFrame, separator: str, decimal: str | None) -> None:
        """Appends held-out rows, whose cells are read as the training rows' were."""
        data = dataclasses.replace(self._data, decimal=decimal)
        for name, values in table_encoding.numbers_in(
            frame[[*self.numbers]], separator, data
        ).items():
            self.numbers[name] = np.concatenate([self.numbers[name], values])
        for name, (seconds, orders) in self.moments.items():
            more = table_encoding.seconds_in(
                cells.Column(frame[name], data), data.day_first, orders
            )
            self.moments[name] = dates.Moments(np.concatenate([seconds, more]), orders)
        for name, (codes, names) in self.categories.items():
            more = codes_among(cells.Column(frame[name], data), names, data)
            self.categories[name] = np.concatenate([codes, more]), names

    def _add_numbers(self, name: str, values: np.ndarray, files: np.ndarray) -> None:
        values = cells.known_numbers(name, values, self._data)
        may_go = name not in self._kept and not self._data.is_first_reader
        if np.isnan(values).all() and name not in self._kept:
            self._empty.append(name)
        elif may_go and identifiers.are_numbers_ids(name, values, files):
            self._ids.append(name)
            self._counters.update({} if identifiers.is_named_as_one(name) else {name: values})
        else:
            self.numbers[name] = values
            if may_go and identifiers.could_be_ids(values):
                self._suspects.append(name)

    def _add_words(self, column: cells.Column) -> None:
        column.note_merged_spellings()
        self.categories[column.name] = column.categories()


def codes_among(column: cells.Column, names: list[str], data: settings.Data) -> np.ndarray:
    """Returns each row's place in `names`, or -1 where missing. New names are appended."""
    codes, own = column.categories()
    places = table_encoding.matching_categories(own, names, data.merge_spellings is not False)
    for index, name in enumerate(own):
        if places[index] < 0:
            places[index] = len(names)
            names.append(name)
    return np.array([*places, -1])[codes]
