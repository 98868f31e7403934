"""Tells the user's code from everyone else's."""

import sysconfig
from pathlib import Path

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def is_library(path: str | Path) -> bool:
    """Returns whether a file is part of Python, of an installed package or of this one."""
    path = Path(path)
    roots = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
    return bool(_LIBRARY_FOLDERS & set(path.parts)) or any(map(path.is_relative_to, roots))
