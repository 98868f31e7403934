"""Numbers as people write them: with either decimal mark, grouped digits and signs of unit."""

import math
import re

_OTHER = {".": ",", ",": "."}
_UNITS = "$\u20ac\u00a3\u00a5%"
_UNIT = re.compile(rf"\s*([{_UNITS}])\s*")
_GROUPED = re.compile(r"(?<![\d.,'\u2019 ])\d{1,3}(?:[ '\u2019]\d{3})+(?![\d'\u2019])")
_ANY_DECORATION = re.compile(rf"[\s{_UNITS}'\u2019]")
_INFINITY = re.compile(r"(?i)[+-]?(inf|infinity|\u221e)")


def _pattern(decimal: str) -> re.Pattern[str]:
    point, group = re.escape(decimal), re.escape(_OTHER[decimal])
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?")


_NUMBER = {decimal: _pattern(decimal) for decimal in _OTHER}


def value(text: str, decimal: str, is_lenient: bool = False) -> float | None:
    """Returns the number that a text spells, if any. If `is_lenient`, `5'11` is 511."""
    bare = text if _NUMBER[decimal].fullmatch(text) else _bare(text, is_lenient)
    if not _NUMBER[decimal].fullmatch(bare):
        return math.inf if _INFINITY.fullmatch(bare) and not is_lenient else None
    number = float(bare.replace(_OTHER[decimal], "").replace(decimal, "."))
    return number / 100 if text.endswith("%") else number


def possible_marks(text: str, is_lenient: bool = False) -> set[str]:
    """Returns the decimal marks under which a text is a number."""
    return {mark for mark in _OTHER if value(text, mark, is_lenient) is not None}


def unit(text: str) -> str:
    """Returns a number's currency or percent sign, or nothing."""
    return match[1] if (match := _UNIT.search(text)) else ""


def with_decimal_point(text: str) -> str:
    """Rewrites a number that has a decimal comma, and leaves any other text as it is."""
    return text if value(text, ",") is None else text.replace(".", "").replace(",", ".")


def _bare(text: str, is_lenient: bool) -> str:
    """Strips signs of unit and the gaps between groups of digits, and normalizes a minus sign."""
    text = text.replace("\u2212", "-")
    if is_lenient:
        text = _ANY_DECORATION.sub("", text)
    else:
        # A spreadsheet puts an apostrophe before a number that it is to keep as text.
        text = re.sub(r"^'|(?<=^[+-]) ", "", _UNIT.sub("", text, count=1))
        text = _GROUPED.sub(lambda digits: re.sub(r"\D", "", digits[0]), text)
    return re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)  # As accounts write them: (5) and 5-
