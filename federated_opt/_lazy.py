"""Lets a package load its public names on first use, so `fedopt --help` needs no TensorFlow."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

# The command sets this where it can do without TFF, which takes seconds to import.
defers_tff = False


def exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a module `__getattr__` that finds each name in its submodule of `package`."""

    def lookup(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return lookup
