"""The order of wrappers in a config and in a state. Loads no TensorFlow."""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")

# The key of a config that lists its wrappers, from the innermost on.
KEY = "wrappers"
_SORTED_IN_STATE = ("freeze", "proximal", "lookahead", "average_weights")
# The order in a config that lacks `KEY`.
USUAL = ("partition", "scale_rate", "cautious", *_SORTED_IN_STATE, "accumulate")


def as_in_state(wrappers: Iterable[_T], name_of: Callable[[_T], str]) -> list[_T]:
    """Sorts neighbours among `_SORTED_IN_STATE`, since TFF loads a saved state by position."""
    ranks = {name: rank for rank, name in enumerate(_SORTED_IN_STATE)}
    runs = itertools.groupby(wrappers, lambda wrapper: name_of(wrapper) in ranks)
    return [w for _, run in runs for w in sorted(run, key=lambda w: ranks.get(name_of(w), 0))]
