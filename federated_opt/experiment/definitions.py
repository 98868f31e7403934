"""Finds the source of a function, class or object that a program gave.

The program's whole file would be no measure, since raising `rounds` edits it too. So only the
definition counts, with the functions, classes, constants and modules that it names.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from federated_opt.core.libraries import is_library

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


class Definition:
    """What was found.

    Attributes:
        files: The files that hold the functions.
        homes: The modules that hold the functions and classes.
        modules: The modules that they use.
        sources: The text of each function, without comments or layout, and each constant.
        unchecked: The names of what they use that has no such text.
    """

    def __init__(self, given: object) -> None:
        self.files: dict[str, None] = {}
        self.homes: dict[str, None] = {}
        self.modules: dict[str, None] = {}
        self.sources: list[str] = []
        self.unchecked: dict[str, None] = {}
        self._seen: set[object] = set()
        if isinstance(given, dict):  # It holds the keywords that a config cannot describe.
            for key, value in given.items():
                self._visit(f"given.{key}", value)
        else:
            self._visit("given", given)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self.sources.append(f"# {name} = {value!r}\n")
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit(f"{name}.{index}", item)
        elif isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, functools.partial):
            parts = [("function", value.func), *enumerate(value.args), *value.keywords.items()]
            for label, part in parts:
                self._visit(f"{name}.{label}", part)
        elif isinstance(value, types.MethodType):
            self._visit(name, value.__func__)
            self.unchecked[f"{name}.__self__"] = None
        elif wrapped := getattr(value, "fget", None) or getattr(value, "__wrapped__", None):
            self._visit(name, wrapped)  # It is a property, a static method or a `tf.function`.
        elif hasattr(value, "__array__") and not hasattr(value, "assign"):  # Variables change.
            array = value.__array__()
            content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            self._visit(name, f"array {hashlib.sha256(content).hexdigest()}")
        elif not inspect.isbuiltin(value):
            # A list, a dictionary or an object may hold `rounds`, or change as the program runs.
            self.unchecked[name] = self.homes[type(value).__module__] = None
            if callable(value):
                self._class(type(value))

    def _class(self, cls: type) -> None:
        for base in cls.__mro__:
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            if base in self._seen or base.__module__ == "builtins" or (file and is_library(file)):
                continue
            self._seen.add(base)
            self.homes[base.__module__] = None
            parents = ", ".join(parent.__name__ for parent in base.__bases__)
            self.sources.append(f"# class {base.__name__}({parents})\n")
            # Sorting makes the order of the methods irrelevant.
            for name, member in sorted(vars(base).items()):
                if _is_written(name, member):
                    self._visit(name, member)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if function in self._seen:
            return
        self._seen.add(function)
        if is_library(code.co_filename):
            if hasattr(function, "__wrapped__"):
                self._visit("wrapped", function.__wrapped__)
            return
        self.files[code.co_filename] = self.homes[function.__module__ or "__main__"] = None
        if not (definitions := _definitions_of(code)):
            self.unchecked[function.__name__] = None
        self.sources += [ast.unparse(definition) + "\n" for definition in definitions]

        self.modules.update(dict.fromkeys(_names(code, "IMPORT_NAME")))
        for name, value in _values_read(function).items():
            self._visit(name, value)
        self._visit("defaults.0", function.__defaults__ or ())
        for name, value in (function.__kwdefaults__ or {}).items():
            self._visit(f"defaults.1.{name}", value)


def _definitions_of(code: types.CodeType) -> list[ast.FunctionDef | ast.Lambda]:
    """Returns the function, or the lambdas, on the code's first line. At a prompt there is none."""
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return []
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]


def _values_read(function: types.FunctionType) -> dict[str, object]:
    """Returns the outer variables that a function reads. One that it assigns to is no setting."""
    code, scope = function.__code__, function.__globals__
    values = {name: scope[name] for name in _names(code, "LOAD_GLOBAL") if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell may not be filled yet.
            values[name] = cell.cell_contents
    for name in _names(code, "STORE_GLOBAL", "STORE_DEREF"):
        values.pop(name, None)
    return values


def _names(code: types.CodeType, *operations: str) -> Iterator[str]:
    """Yields the names that these operations act on, in nested functions too."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant, *operations)


def _is_written(name: str, member: Any) -> bool:
    """Tells what a class's author wrote from what Python and `dataclass` add."""
    if isinstance(member, types.FunctionType):
        return inspect.unwrap(member).__code__.co_filename != "<string>" or name[:2] != "__"
    return not name.startswith(("__", "_abc_"))
