"""Decides whether a column of text holds numbers or categories, and never guesses silently."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError, listing, log
from federated_opt.data.tables import column_names, number_texts
from federated_opt.experiment import settings

_MISSING = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>")
# Among words these may be a category, but not among numbers.
_MISSING_NUMBER = ("-", "--", "\u2013", "\u2014", ".", "none")
# NFKC would make digits of these superscripts, subscripts and fractions.
_ALL_BUT_SMALL_DIGITS = re.compile(r"[^\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f]+")
_IP_ADDRESS = re.compile(r"([12]?\d?\d\.){3}[12]?\d?\d")
_MANY_CODES = 10


class Column:
    """A column's distinct texts, so that each is examined once however many rows repeat it.

    Attributes:
        texts: Those texts, with `None` for any that marks a missing cell.
    """

    def __init__(self, cells: pd.Series, data: settings.Data, usual_missing: bool = True) -> None:
        self.name, self._rows, self._data = str(cells.name), cells.index, data
        try:
            self._codes, distinct = pd.factorize(cells)
        except TypeError as error:
            raise InputError(
                f"The column {self.name!r} has lists or tables in its cells. Spread them over "
                "columns, or list it in `data.drop`."
            ) from error
        absent = {"", *(str(m).strip().casefold() for m in data.missing or ())}
        absent.update(_MISSING if usual_missing else ())
        marks = missing_numbers(data)
        texts = [" ".join(_normalized(str(text), data).split()) for text in distinct]
        self.texts = [
            None if text.casefold() in absent or (marks and _sure_value(text) in marks) else text
            for text in texts
        ]
        # Some addresses read as billions with points between the thousands.
        present = [text for text in self.texts if text is not None]
        self._are_addresses = bool(present) and all(map(_IP_ADDRESS.fullmatch, present))

    def is_present(self) -> np.ndarray:
        """Returns which rows have a value."""
        return self.per_row([text is not None for text in self.texts], False)

    def is_infinite(self) -> np.ndarray:
        """Returns which rows spell infinity, in a column that has finite numbers too."""
        values = [_sure_value(text or "") for text in self.texts]
        has_numbers = any(value not in (None, np.inf) for value in values)
        return self.per_row([has_numbers and value == np.inf for value in values], False)

    def decimal_marks(self) -> set[str]:
        """Returns the marks that are, in some number here, certainly the decimal mark."""
        readings = [self._readings(text) for text in self.texts[:5000] if text is not None]
        if 2 * sum(map(bool, readings)) < len(readings) or self._are_addresses:
            return set()
        return set().union(*(marks for marks in readings if len(marks) == 1))

    def numbers(self, decimal: str | None, may_be_left_out: bool = True) -> np.ndarray | None:
        """Returns the values, with NaN where missing, or `None` if this is a column of words.

        Args:
            decimal: The file's decimal mark, if it is known.
            may_be_left_out: Whether a message may advise treating the column otherwise.

        Raises:
            InputError: For words among numbers, or a number that can be read in two ways.
        """
        if self._are_addresses:
            return None
        values, odd, ambiguous = np.full(len(self.texts), np.nan), [], []
        for index, text in enumerate(self.texts):
            if text is None or text.casefold() in _MISSING_NUMBER:
                continue
            value = number_texts.value(text, decimal or ".", self._data.is_first_reader)
            if value is None:
                odd.append(index)
                continue
            if decimal is None and re.search("[.,]", text) and len(self._readings(text)) > 1:
                ambiguous.append(index)
            values[index] = value
        if odd and self._holds_words(odd, values):
            return None
        otherwise = " Or list the column in `data.categorical` or `data.drop`." * may_be_left_out
        if odd and self._readings(str(self.texts[odd[0]])):
            raise InputError(
                f"{self.cell(odd[0])} does not have the table's decimal mark, {decimal or '.'!r}. "
                "Write all numbers with one mark, and see `data.decimal`."
            )
        if odd:
            raise InputError(
                f"{self.cell(odd[0])} is not a number like the rest. Mend the cell, or list the "
                f"value in `data.missing`.{otherwise}"
            )
        if ambiguous:
            raise InputError(
                f"{self.cell(ambiguous[0])} may have a decimal mark or a thousands separator. "
                'Set data.decimal = "." or ",".'
            )
        if not self._data.is_first_reader:
            self._check_units(values, otherwise)
        return self.per_row(values, np.nan)

    def categories(self) -> tuple[np.ndarray, list[str]]:
        """Returns each row's category, -1 where missing, and the names in order of appearance."""
        keys = self._keys()
        names: dict[str | None, str] = {}
        for key, text in zip(keys, self.texts, strict=True):
            if text is not None:
                names.setdefault(key, text)
        index = {key: number for number, key in enumerate(names)}
        return self.per_row([index.get(key, -1) for key in keys], -1), list(names.values())

    def note_merged_spellings(self) -> None:
        """Says which spellings `categories` takes for one."""
        spellings: dict[str | None, dict[Any, None]] = collections.defaultdict(dict)
        for key, text in zip(self._keys(), self.texts, strict=True):
            spellings[key][text] = None
        if merged := [" = ".join(texts) for texts in spellings.values() if len(texts) > 1]:
            log.warning(
                "In the column %r, these count as one: %s. To keep them apart, set "
                "data.merge_spellings = false.",
                self.name,
                listing(merged, most=5),
            )

    def per_row(self, per_text: Iterable[object], empty: object) -> np.ndarray:
        """Spreads a value for each of `texts` over the rows."""
        return np.array([*per_text, empty])[self._codes]  # An empty cell has the code -1.

    def cell(self, index: int) -> str:
        """Says where one of `texts` first stands."""
        row = self._rows[np.argmax(self._codes == index)]
        return f"Row {row_name(row)}, column {self.name!r}: {self.texts[index]!r:.60}"

    def _keys(self) -> list[str | None]:
        merges = self._data.merge_spellings is not False
        return list(map(category_key, self.texts)) if merges else self.texts

    def _readings(self, text: str) -> set[str]:
        return number_texts.possible_marks(text, self._data.is_first_reader)

    def _holds_words(self, odd: list[int], values: np.ndarray) -> bool:
        words = [i for i in odd if not self._readings(str(self.texts[i]))]
        numbers = [*np.flatnonzero(~np.isnan(values)), *set(odd).difference(words)]
        # One word among many different numbers marks missing cells, however often it occurs.
        if len(words) == 1 and len(numbers) >= 3:
            return False
        # Ticket numbers and diagnoses are codes, of which some have no letters.
        codes = sum(bool(re.match(r"[^\W\d].*\d", str(self.texts[i]))) for i in words)
        if codes >= _MANY_CODES:
            return True
        return bool(np.isin(self._codes, words).sum() > np.isin(self._codes, numbers).sum())

    def _check_units(self, values: np.ndarray, otherwise: str) -> None:
        """Says what the numbers lose when they lose their signs of unit and their leading zeros."""
        texts = [str(self.texts[i]) for i in np.flatnonzero(np.isfinite(values) & (values != 0))]
        units = set(map(number_texts.unit, texts))
        if len(units - {""}) > 1:
            raise InputError(
                f"The column {self.name!r} mixes the units {listing(sorted(units - {''}))}. "
                f"Convert its cells to one.{otherwise}"
            )
        if units == {"%", ""}:
            log.warning("In the column %r, 50%% is read as 0.5, and 50 as 50.", self.name)
        if otherwise and (code := next(filter(is_code, texts), None)):
            log.warning(
                "The column %r is read as numbers, though %s looks like a code. If it is one, "
                "list the column in `data.categorical`.",
                self.name,
                code,
            )


def text_columns(frame: pd.DataFrame, data: settings.Data) -> dict[str, Column]:
    """Returns the columns that pandas has not read as numbers."""
    return {
        name: Column(frame[name], data) for name in frame if frame[name].dtype.kind not in "iuf"
    }


def decimal_mark(frame: pd.DataFrame, columns: Mapping[str, Column], separator: str) -> str | None:
    """Returns the decimal mark that the numbers prove, or else the one the separator implies."""
    marks = set().union(*(column.decimal_marks() for column in columns.values()))
    with np.errstate(invalid="ignore"):
        if any((frame[name] % 1 > 0).any() for name in frame.select_dtypes("float")):
            marks.add(".")
    if len(marks) == 1:
        return marks.pop()
    return "." if marks or separator == "," else None


def proven_decimal_mark(
    frame: pd.DataFrame, columns: Mapping[str, Column], separator: str, data: settings.Data
) -> str | None:
    """The same for a file that `data.decimal` may not be meant for, so that proof comes first."""
    return (
        decimal_mark(frame, columns, "") or data.decimal or decimal_mark(frame, columns, separator)
    )


def with_decimal_points(frame: pd.DataFrame, separator: str, data: settings.Data) -> pd.DataFrame:
    """Rewrites a table's numbers, so that it can join one that has decimal points."""
    columns = text_columns(frame, data)
    for name in column_names.matching(str(data.client), list(frame)):
        columns.pop(name, None)
    decimal = proven_decimal_mark(frame, columns, separator, data)
    for name, column in columns.items():
        if decimal is None:
            column.numbers(None)  # It asks, if a number can be read in two ways.
        elif decimal == ",":
            texts = [text and number_texts.with_decimal_point(text) for text in column.texts]
            frame[name] = column.per_row(texts, None)
    return frame


def known_numbers(name: str, values: np.ndarray, data: settings.Data) -> np.ndarray:
    """Puts NaN in place of infinity, and of the numbers in `data.missing`."""
    if count := np.count_nonzero(np.isinf(values)):
        log.warning("The column %r is infinite in %d rows, which count as missing.", name, count)
    return np.where(np.isinf(values) | np.isin(values, missing_numbers(data)), np.nan, values)


def missing_numbers(data: settings.Data) -> list[float]:
    """Returns the numbers in `data.missing`."""
    marks = () if data.is_first_reader else data.missing or ()
    values = (_sure_value(mark) if isinstance(mark, str) else mark for mark in marks)
    return [float(value) for value in values if isinstance(value, int | float)]


def category_key(text: str | None) -> str | None:
    """Drops a final full stop and, except from a single letter, the letter case."""
    return text if text is None or len(text) == 1 else text.casefold().removesuffix(".")


def is_blank(text: str) -> bool:
    """Returns whether a cell is missing, in a column of numbers."""
    return text.casefold() in (*_MISSING, *_MISSING_NUMBER)


def is_code(text: str) -> bool:
    """Returns whether a cell is a whole number with a leading zero, as a postcode may be."""
    return len(text) > 2 and text.startswith("0") and text.isdecimal() and int(text) > 0


def row_name(row: object) -> str:
    """Spells an entry of a table's index."""
    return f"{row[1]} of {row[0]}" if isinstance(row, tuple) else str(row)


def _sure_value(text: str) -> float | None:
    """Returns the number in a text, unless it depends on the decimal mark."""
    values = {number_texts.value(text, mark) for mark in ".,"} - {None}
    return values.pop() if len(values) == 1 else None


def _normalized(text: str, data: settings.Data) -> str:
    if text.isascii() or data.is_first_reader:
        return unicodedata.normalize("NFKC", text)
    return _ALL_BUT_SMALL_DIGITS.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
