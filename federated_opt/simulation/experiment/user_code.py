"""Loads the function that `module:function` names. This runs the user's code."""

import hashlib
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from federated_opt.core.errors import InputError, check_names

# The text of every file loaded, by path. Workers on other machines receive a copy.
SOURCES: dict[str, bytes] = {}


def load(reference: str) -> Callable[..., Any]:
    """Returns the function named by `package.module:function` or `/path/file.py:function`."""
    where, _, name = reference.rpartition(":")
    try:
        module = _load_file(where) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise InputError(f"Cannot load {reference}: {type(error).__name__}: {error}") from error
    functions = [key for key, value in vars(module).items() if callable(value)]
    check_names(f"function of {where}", [name], functions)
    return getattr(module, name)


def _load_file(path: str) -> types.ModuleType:
    if path not in SOURCES or Path(path).exists():
        SOURCES[path] = Path(path).read_bytes()
    name = f"{Path(path).stem}_{hashlib.sha256(path.encode() + SOURCES[path]).hexdigest()[:12]}"
    if name not in sys.modules:
        if (folder := str(Path(path).parent)) not in sys.path:
            sys.path.append(folder)  # So that the file can import its neighbours.
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = path
        try:
            exec(compile(SOURCES[path], path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
