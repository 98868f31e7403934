"""The progress bar of runs and sweeps."""

import sys

import tqdm


def make(total: int, done: int, unit: str, visible: bool) -> tqdm.tqdm:
    """Returns a bar that redraws only rarely when it goes to a log instead of a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm.tqdm(
        total=total, initial=done, unit=unit, disable=not visible, mininterval=interval
    )
