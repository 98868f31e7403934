"""Describes a function, class or object that a program gave, as far as it decides a result.

The program's file is no measure of that: raising `rounds` edits it too. So this follows the
definition to the helpers, constants and modules that it uses.
"""

import argparse
import contextlib
import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from federated_opt.core import libraries
from federated_opt.experiment import data_values, variable_uses

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


class Definition:
    """What was found.

    Attributes:
        files: The files that hold the definitions.
        homes: The modules that hold them.
        modules: The user's modules that the definitions use as a whole.
        sources: The text of each function, and each constant, for people to read.
        data: The same for tables, paths and the like, which older folders have no record of.
    """

    def __init__(self, given: Any) -> None:
        self.files: dict[str, None] = {}
        self.homes: dict[str, None] = {}
        self.modules: dict[str, None] = {}
        self.sources: list[str] = []
        self.data: list[str] = []
        self._facts: list[str] = []
        self._data_facts: list[str] = []
        self._seen: dict[object, Any] = {}
        self._visit("given", given)

    def digest(self) -> str:
        """Returns a hash of the code that runs, which comments and layout do not change.

        If the code refers to any `data`, a plus sign and a hash of that follow.
        """
        parts = [self._facts, self._data_facts] if self.data else [self._facts]
        return "+".join(hashlib.sha256("\n".join(facts).encode()).hexdigest() for facts in parts)

    def _visit(self, name: str, value: Any) -> None:
        if not isinstance(value, (*_PLAIN, np.generic)):
            self._data(name, value)
        if isinstance(value, _PLAIN) or hasattr(value, "__array__"):
            return self._constant(name, value)
        is_method = isinstance(value, types.MethodType)
        key = (id(value.__func__), id(value.__self__)) if is_method else id(value)
        if key in self._seen:
            return None
        self._seen[key] = value  # Holding the value stops its id from being reused.
        if isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif is_method and isinstance(value.__func__, types.FunctionType):
            self._function(value.__func__, value.__self__)
        elif isinstance(value, type):
            self._class(value)
        else:
            for label, member in _members(value):
                self._visit(f"{name}.{label}", member)
        return None

    def _variable(self, name: str, value: Any, uses: list[variable_uses.Use]) -> None:
        """Follows only the entries that are read, since a program's settings hold `rounds` too."""
        # What the code itself changes, such as a list of its calls, is no setting.
        if isinstance(value, list | dict | set) and any(use.changes for use in uses):
            return
        parts = [use.part_of(value) for use in uses]
        if isinstance(value, types.ModuleType) or not all(parts):
            self._visit(name, value)
        else:
            for label, part in filter(None, parts):
                self._visit(f"{name}.{label}", part)

    def _data(self, name: str, value: Any) -> None:
        home = Path(next(iter(self.files), "/")).absolute().parent
        if (text := data_values.describe(value, home)) is not None:
            self._data_facts.append(text)
            self.data.append(f"# {name} = {text:.200}\n")

    def _constant(self, name: str, value: Any) -> None:
        if not isinstance(value, _PLAIN):
            if hasattr(value, "assign"):
                return  # A variable changes as the program runs, and a DataFrame is among `data`.
            array = value.__array__()
            content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            value = f"array {hashlib.sha256(content).hexdigest()}"
        self._facts.append(repr(value))
        self.sources.append(f"# {name} = {value!r:.200}\n")

    def _class(self, cls: type) -> None:
        for base in cls.__mro__:
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            if base.__module__ == "builtins" or (file and libraries.is_library(file)):
                self._facts.append(base.__name__)
                continue
            self.homes[base.__module__] = None
            self.sources.append(f"class {base.__name__}:\n")
            # Sorting makes the order of the methods irrelevant.
            for name, member in sorted(vars(base).items()):
                if name not in ("__module__", "__doc__", "_abc_impl") and _is_written(name, member):
                    self._facts.append(name)
                    self._visit(name, member)

    def _function(self, function: types.FunctionType, owner: Any = None) -> None:
        codes = list(_nested(function.__code__))
        if libraries.is_library(codes[0].co_filename):
            self._facts.append(function.__qualname__)
            self._visit("owner", owner)
            return self._visit("wrapped", getattr(function, "__wrapped__", None))
        self.files[codes[0].co_filename] = self.homes[function.__module__] = None
        with contextlib.suppress(OSError):  # A function typed at the prompt has no text.
            self.sources.append(inspect.getsource(function.__code__))
        instructions = [step for code in codes for step in dis.get_instructions(code)]
        self._facts += [f"{step.opname} {_argument(step)}" for step in instructions]

        def names(*operations: str) -> dict[str, None]:
            return {step.argval: None for step in instructions if step.opname in operations}

        self.modules.update(names("IMPORT_NAME"))
        used = {
            n: function.__globals__[n] for n in names("LOAD_GLOBAL") if n in function.__globals__
        }
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell may not be filled yet.
                used[name] = cell.cell_contents
        if owner is not None and codes[0].co_argcount:
            used[codes[0].co_varnames[0]] = owner
        rebound = names("STORE_GLOBAL", "STORE_DEREF")
        for name, value in used.items():
            if name not in rebound:
                self._variable(name, value, variable_uses.find(name, instructions))
        defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
        return self._visit("defaults", defaults) if any(defaults) else None


def _members(value: Any) -> list[tuple[Any, Any]]:
    """Returns what a container, a wrapped function or an object holds."""
    if isinstance(value, functools.partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, property):
        return [("function", value.fget)]
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, set | frozenset):
        return list(enumerate(sorted(value, key=repr)))
    if isinstance(value, Mapping):
        return [pair for key, item in value.items() for pair in (("key", key), (key, item))]
    wrapped = getattr(value, "__wrapped__", None)  # As in `staticmethod` and `tf.function`.
    if wrapped is not None:
        return [("function", wrapped)]
    module = sys.modules.get(type(value).__module__)
    is_library = libraries.is_library(getattr(module, "__file__", None) or ".")
    if is_library and hasattr(value, "get_config") and not hasattr(value, "weights"):
        with contextlib.suppress(Exception):  # Such as a Keras regularizer or schedule.
            return [("class", type(value)), ("config", repr(value.get_config()))]
    is_opaque = is_library and not isinstance(value, argparse.Namespace | types.SimpleNamespace)
    return [("class", type(value)), *({} if is_opaque else getattr(value, "__dict__", {})).items()]


def _is_written(name: str, member: Any) -> bool:
    """Tells what a class's author wrote from what Python and `dataclass` add."""
    if isinstance(member, types.FunctionType):
        return inspect.unwrap(member).__code__.co_filename != "<string>" or name[:2] != "__"
    return not name.startswith("__")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _argument(instruction: dis.Instruction) -> str:
    value = instruction.argval
    if isinstance(value, types.CodeType):
        return ""
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
