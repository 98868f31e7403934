"""Reads dates and times, and turns them into calendar features."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from federated_opt.core.errors import InputError
from federated_opt.simulation.data.cells import Column

_DAY = 86_400
_YEAR = 365.2425 * _DAY
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_DAY_AND_MONTH = r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?!\d)"
_DATES = (
    r"\d{4}[./-]\d\d?[./-]\d\d?",
    r"(?:19|20)\d\d[/-](?:0[1-9]|1[0-2])",
    _DAY_AND_MONTH,
    rf"(?:\d\d?(?:st|nd|rd|th|\.)?[ /-]?)?{_MONTH}[ ,/-]*\d{{4}}",
    rf"\d\d?[ /-]?{_MONTH}[ /-]?\d\d",
    rf"{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}",
)
_MOMENT = re.compile(rf"(?i){_WEEKDAY}(?:{'|'.join(_DATES)})(?:(?:t|,? ){_TIME})?|{_TIME}")
# The clock's time where the row was recorded is what counts, so a time zone is dropped.
_ZONE = re.compile(r"(?i)(?<=:\d\d)(\.\d+)?(?: ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?))+$")


def _wave(function: np.ufunc, period: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda seconds: function(2 * np.pi * (seconds % period) / period)


def _midnights(seconds: np.ndarray) -> np.ndarray:
    return seconds // _DAY * _DAY


# Each feature as a function of the seconds since 1970. The names are stored in run folders.
FEATURES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "days": lambda seconds: seconds // _DAY,
    "year_sin": lambda seconds: _wave(np.sin, _YEAR)(_midnights(seconds)),
    "year_cos": lambda seconds: _wave(np.cos, _YEAR)(_midnights(seconds)),
    "week_sin": lambda seconds: _wave(np.sin, 7 * _DAY)(_midnights(seconds)),
    "week_cos": lambda seconds: _wave(np.cos, 7 * _DAY)(_midnights(seconds)),
    # The first day of 1970 was a Thursday.
    "weekend": lambda seconds: (seconds // _DAY + 3) % 7 // 5,
    "day_sin": _wave(np.sin, _DAY),
    "day_cos": _wave(np.cos, _DAY),
}


class Moments(NamedTuple):
    """A column of dates or times.

    Attributes:
        seconds: Since 1970, with NaN where missing. A time alone lies on that year's first day.
        day_first: Whether the day stands before the month, if the spelling leaves that open.
    """

    seconds: np.ndarray
    day_first: bool | None


def read(column: Column, day_first: bool | None, otherwise: bool | None = None) -> Moments | None:
    """Returns the moments in a column, or `None` if most of its texts are none.

    Args:
        column: The cells.
        day_first: What `data.day_first` says.
        otherwise: What to assume where neither that nor the cells decide.

    Raises:
        InputError: For a cell that is no date among dates, or if day and month could be swapped.
    """
    sample = [_ZONE.sub(r"\1", text) for text in column.texts[:200] if text is not None]
    if 2 * sum(bool(_MOMENT.fullmatch(text)) for text in sample) <= len(sample):
        return None
    texts = pd.Series(column.texts, dtype=object).dropna().str.replace(_ZONE, r"\1", regex=True)
    texts = texts.where([bool(_MOMENT.fullmatch(text)) for text in texts], "")
    is_open = any(re.match(_WEEKDAY + _DAY_AND_MONTH, text, re.I) for text in texts)
    orders: list[bool | None] = [day_first if is_open else None]
    if is_open and day_first is None:
        orders = [True, False]
    readings = {order: _seconds(texts, order) for order in orders}
    order = max(readings, key=lambda order: (readings[order].count(), order == otherwise))
    seconds = readings[order]
    if 2 * seconds.count() <= len(seconds) and day_first is None:
        return None
    if seconds.isna().any():
        raise InputError(
            f"{column.cell(seconds.isna().idxmax())} is not a date like the rest. Mend the cell, "
            "or list the value in `data.missing`."
        )
    for other in readings.values():
        if other.notna().all() and (differs := other != seconds).any() and otherwise is None:
            raise InputError(
                f"{column.cell(differs.idxmax())} may begin with the day or with the month. Set "
                "data.day_first = true or false or, if it is no date, list the column in "
                "`data.categorical`."
            )
    is_proven = len(readings) == 1 or not readings[True].equals(readings[False])
    every_text = seconds.reindex(range(len(column.texts)))
    return Moments(column.per_row(every_text, np.nan), order if is_proven else None)


def _seconds(texts: pd.Series, day_first: bool | None) -> pd.Series:
    """Parses texts, with NaN where that fails. pandas itself would swap a day and month to fit."""

    def year_first(date: re.Match[str]) -> str:
        day, month = (date[1], date[3]) if day_first else (date[3], date[1])
        century = "" if len(date[4]) == 4 else "20" if date[4] < "69" else "19"
        return f"{century}{date[4]}-{month:0>2}-{day:0>2}" if 0 < int(month) <= 12 else "no date"

    if day_first is not None:
        texts = texts.str.replace(rf"(?i)^{_WEEKDAY}{_DAY_AND_MONTH}", year_first, regex=True)
    texts = texts.str.replace(r"^(?=\d\d?:)", "1970-01-01 ", regex=True)
    moments = pd.to_datetime(texts, format="mixed", errors="coerce").dt.as_unit("us")
    return (moments - pd.Timestamp(0).as_unit("us")).dt.total_seconds()
