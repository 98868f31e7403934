"""Turns the stored key `data.reader` into options for reading a table."""

from typing import NamedTuple


class Reading(NamedTuple):
    """How a table's cells are read.

    Attributes:
        detects_header: Whether a file may lack a header. Otherwise its first row holds names.
        finds_dates: Whether dates become calendar features. Otherwise they are words.
        finds_codes: Whether numbers may be IDs, or classes that differ in their trailing zeros.
        has_strict_numbers: Whether `5'11`, superscripts and mixed units are no numbers.
        matches_missing_numbers: Whether `-999` in `data.missing` also matches the text `-999,0`.
    """

    detects_header: bool = True
    finds_dates: bool = True
    finds_codes: bool = True
    has_strict_numbers: bool = True
    matches_missing_numbers: bool = True


def reading(reader: int | None) -> Reading:
    """Returns the options of a reader. The first, which began folders of format 1, had none."""
    return Reading(False, False, False, False, False) if reader == 1 else Reading()
