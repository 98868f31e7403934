"""Describes a function, class or object that a program gave, as far as it decides a result.

The program's file is no measure of that: raising `rounds` edits it too. So this follows the
definition to the helpers, constants and modules that it uses.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from federated_opt.simulation.experiment import code_files

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CHANGING_METHODS = {"add", "append", "extend", "insert", "pop", "setdefault", "update"}


class Definition:
    """What was found.

    Attributes:
        files: The files that hold the definitions.
        homes: The modules that hold them.
        modules: The user's modules that the definitions use as a whole.
        sources: The text of each function, and each constant, for people to read.
    """

    def __init__(self, given: Any) -> None:
        self.files: dict[str, None] = {}
        self.homes: dict[str, None] = {}
        self.modules: dict[str, None] = {}
        self.sources: list[str] = []
        self._facts: list[str] = []
        self._seen: dict[int, Any] = {}
        self._visit("given", given, None)

    def digest(self) -> str:
        """Returns a hash of the code that runs, which comments and layout do not change."""
        return hashlib.sha256("\n".join(self._facts).encode()).hexdigest()

    def _visit(self, name: str, value: Any, words: set[str] | None) -> None:
        """Of a dictionary or an object, it follows only the entries named in `words`, if given."""
        if isinstance(value, _PLAIN) or hasattr(value, "__array__"):
            return self._constant(name, value)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value  # Holding the value stops its id from being reused.
        if isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        else:
            for label, member in _members(value, words):
                self._visit(f"{name}.{label}", member, words)
        return None

    def _constant(self, name: str, value: Any) -> None:
        if not isinstance(value, _PLAIN):
            if hasattr(value, "assign"):
                return  # A variable changes as the program runs.
            array = value.__array__()
            content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            value = f"array {hashlib.sha256(content).hexdigest()}"
        self._facts.append(repr(value))
        self.sources.append(f"# {name} = {value!r:.200}\n")

    def _class(self, cls: type) -> None:
        for base in cls.__mro__:
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            if base.__module__ == "builtins" or (file and code_files.is_library(file)):
                self._facts.append(base.__name__)
                continue
            self.homes[base.__module__] = None
            self.sources.append(f"class {base.__name__}:\n")
            # Sorting makes the order of the methods irrelevant.
            for name, member in sorted(vars(base).items()):
                if name not in ("__module__", "__doc__", "_abc_impl") and _is_written(name, member):
                    self._facts.append(name)
                    self._visit(name, member, None)

    def _function(self, function: types.FunctionType) -> None:
        codes = list(_nested(function.__code__))
        if code_files.is_library(codes[0].co_filename):
            self._facts.append(function.__qualname__)
            return self._visit("wrapped", getattr(function, "__wrapped__", None), None)
        self.files[codes[0].co_filename] = self.homes[function.__module__] = None
        with contextlib.suppress(OSError):  # A function typed at the prompt has no text.
            self.sources.append(inspect.getsource(function.__code__))
        instructions = [step for code in codes for step in dis.get_instructions(code)]
        self._facts += [f"{step.opname} {_argument(step)}" for step in instructions]

        def names(*operations: str) -> dict[str, None]:
            return {step.argval: None for step in instructions if step.opname in operations}

        self.modules.update(names("IMPORT_NAME"))
        words = {str(step.argval) for step in instructions}
        used = {
            n: function.__globals__[n] for n in names("LOAD_GLOBAL") if n in function.__globals__
        }
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell may not be filled yet.
                used[name] = cell.cell_contents
        # What the function itself changes, such as a count of its calls, is no setting.
        rebound = names("STORE_GLOBAL", "STORE_DEREF")
        changes_containers = bool(words & _CHANGING_METHODS or names("STORE_SUBSCR"))
        for name, value in used.items():
            if name not in rebound and not (changes_containers and isinstance(value, list | dict)):
                self._visit(name, value, words)
        defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
        return self._visit("defaults", defaults, None) if any(defaults) else None


def _members(value: Any, words: set[str] | None) -> list[tuple[Any, Any]]:
    """Returns what a container, a wrapped function or an object holds."""
    if isinstance(value, functools.partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [("function", value.__func__), ("class", type(value.__self__))]
    if isinstance(value, property):
        return [("function", value.fget)]
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        named = [(key, item) for key, item in value.items() if key in (words or ())]
        return named or list(value.items())
    attributes = getattr(value, "__dict__", {})
    wrapped = getattr(value, "__wrapped__", None)  # As in `staticmethod` and `tf.function`.
    if wrapped is not None:
        return [("function", wrapped)]
    module = sys.modules.get(type(value).__module__)
    is_library = code_files.is_library(getattr(module, "__file__", None) or ".")
    if is_library and hasattr(value, "get_config") and not hasattr(value, "weights"):
        with contextlib.suppress(Exception):  # Such as a Keras regularizer or schedule.
            return [("class", type(value)), ("config", repr(value.get_config()))]
    wanted = attributes.keys() if words is None and not is_library else words or ()
    return [("class", type(value)), *((k, v) for k, v in attributes.items() if k in wanted)]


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
