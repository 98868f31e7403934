"""Decides whether a column of text holds numbers or categories, and never guesses silently."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError

_MISSING = ("na", "n/a", "nan", "null", "?", "#n/a", "<na>")
# Among words these may be a category, but not among numbers.
_MISSING_NUMBER = ("-", "--", "\u2013", "\u2014", ".", "none")
_DECORATION = re.compile(r"[\s$\u20ac\u00a3\u00a5%'\u2019]")
_OTHER = {".": ",", ",": "."}


def _number_pattern(decimal: str) -> re.Pattern[str]:
    point, group = re.escape(decimal), re.escape(_OTHER[decimal])
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?")


_NUMBER = {decimal: _number_pattern(decimal) for decimal in _OTHER}


class Column:
    """A column's distinct texts, so that each is examined once however many rows repeat it."""

    def __init__(
        self, cells: pd.Series, missing: Iterable[object], *, usual_missing: bool = True
    ) -> None:
        self.name, self._rows = str(cells.name), cells.index
        self._codes, distinct = pd.factorize(cells)
        absent = {
            "",
            *(str(m).strip().casefold() for m in missing),
            *(_MISSING if usual_missing else ()),
        }
        texts = [" ".join(unicodedata.normalize("NFKC", str(text)).split()) for text in distinct]
        self._texts = [None if text.casefold() in absent else text for text in texts]

    def is_present(self) -> np.ndarray:
        """Returns which rows have a value."""
        return self._per_row([text is not None for text in self._texts], False)

    def decimal_marks(self) -> set[str]:
        """Returns the marks that are, in some number here, certainly the decimal mark."""
        texts = [_bare(text) for text in self._texts[:5000] if text is not None]
        readings = [{mark for mark in _NUMBER if _NUMBER[mark].fullmatch(text)} for text in texts]
        if 2 * sum(map(bool, readings)) < len(readings):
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
        values, odd, ambiguous = np.full(len(self._texts), np.nan), [], []
        for index, text in enumerate(self._texts):
            if text is None or text.casefold() in _MISSING_NUMBER:
                continue
            bare, mark = text, decimal or "."
            if not (_NUMBER[mark].fullmatch(bare) or _NUMBER[mark].fullmatch(bare := _bare(text))):
                odd.append(index)
                continue
            if decimal is None and _NUMBER[","].fullmatch(bare) and re.search("[.,]", bare):
                ambiguous.append(index)
            number = float(bare.replace(_OTHER[mark], "").replace(mark, "."))
            values[index] = number / 100 if text.endswith("%") else number
        result = self._per_row(values, np.nan)
        if odd and self._holds_words(odd, values):
            return None
        if odd:
            otherwise = " Or list the column in `data.categorical` or `data.drop`."
            raise InputError(
                f"{self._cell(odd[0])} is not a number like the rest. Mend the cell, or list the "
                f"value in `data.missing`.{otherwise if may_be_left_out else ''}"
            )
        if ambiguous:
            raise InputError(
                f"{self._cell(ambiguous[0])} may have a decimal mark or a thousands separator. "
                'Set data.decimal = "." or ",".'
            )
        return result

    def categories(self) -> tuple[np.ndarray, list[str]]:
        """Returns each row's category, -1 where missing, and the names in order of appearance."""
        keys = [category_key(text) for text in self._texts]
        names: dict[str | None, str] = {}
        for key, text in zip(keys, self._texts, strict=True):
            if text is not None:
                names.setdefault(key, text)
        index = {key: number for number, key in enumerate(names)}
        return self._per_row([index.get(key, -1) for key in keys], -1), list(names.values())

    def _holds_words(self, odd: list[int], values: np.ndarray) -> bool:
        words = [
            i
            for i in odd
            if not any(p.fullmatch(_bare(str(self._texts[i]))) for p in _NUMBER.values())
        ]
        numbers = [*np.flatnonzero(~np.isnan(values)), *set(odd).difference(words)]
        # One word among many different numbers marks missing cells, however often it occurs.
        if len(words) == 1 and len(numbers) >= 3:
            return False
        return bool(np.isin(self._codes, words).sum() > np.isin(self._codes, numbers).sum())

    def _per_row(self, per_text: Iterable[object], empty: object) -> np.ndarray:
        return np.array([*per_text, empty])[self._codes]  # An empty cell has the code -1.

    def _cell(self, index: int) -> str:
        row = self._rows[np.argmax(self._codes == index)]
        return f"Row {row}, column {self.name!r}: {self._texts[index]!r:.60}"


def category_key(text: str | None) -> str | None:
    """Drops a final full stop and, except from a single letter, the letter case."""
    return text if text is None or len(text) == 1 else text.casefold().removesuffix(".")


def _bare(text: str) -> str:
    """Strips currency signs and digit grouping by spaces, and normalizes a minus sign."""
    text = _DECORATION.sub("", text).replace("\u2212", "-")
    return re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)  # As accounts write them: (5) and 5-
