"""Runs a list of checks, and reports every failure at once."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

_Subject = TypeVar("_Subject")


def run(name: str, subject: _Subject, checks: Iterable[Callable[[_Subject], None]]) -> None:
    """Raises `AssertionError` with the promise, from its docstring, of each check that fails."""
    failures: dict[str, str] = {}
    first_error = None
    for check in checks:
        try:
            check(subject)
        except Exception as error:
            first_error = first_error or error
            kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            found = " ".join(f"{kind}{error}".split())[:400]
            # One fault often breaks many checks in the same way.
            failures.setdefault(found, f"- {inspect.getdoc(check)} {found}")
    if failures:
        lines = [f"{name} does not meet the contract:", *failures.values()]
        raise AssertionError("\n".join(lines)) from first_error


def require(condition: object, found: str) -> None:
    """Like `assert`, which `python -O` would remove."""
    if not condition:
        raise AssertionError(found)


def require_close(one: Any, other: Any, tolerance: float) -> None:
    """Requires two structures to hold the same finite numbers, up to a relative tolerance."""
    for a, b in zip(tf.nest.flatten(one), tf.nest.flatten(other), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        require_finite((a, b))
        difference = np.abs(a - b).max(initial=0)
        is_close = difference <= tolerance * max(1, np.abs(b).max(initial=0))
        require(is_close, f"The results differ by {difference:.3g}.")


def require_finite(structure: Any) -> None:
    """Requires that no number is NaN or infinite."""
    arrays = [np.asarray(leaf, np.float64) for leaf in tf.nest.flatten(structure)]
    require(all(np.isfinite(array).all() for array in arrays), "A result is NaN or infinite.")
