"""Loads the function that `module:function` names. This runs the user's code.

During a run or a sweep, the user's modules come from a snapshot of their text. So an edit made
meanwhile changes nothing, the next run sees it, and Ray's workers can be given the same text.
"""

import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import linecache
import re
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from federated_opt.core import libraries
from federated_opt.core.errors import InputError, check_names
from federated_opt.experiment import code_files
from federated_opt.experiment.code_files import Modules, Source

Snapshots = dict[str, Modules]  # By what stands before the colon of `module:function`.


class UserCodeExitError(RuntimeError):
    """The user's code called `sys.exit`, which must not pass for a finished run."""


class _SnapshotLoader(importlib.machinery.SourceFileLoader):
    """Runs the snapshot's text, never the file or its cached bytecode."""

    is_snapshot = True

    def get_code(self, fullname: str) -> types.CodeType | None:
        source = _IMPORTER.serving.get(fullname)
        if source is None:
            return super().get_code(fullname)
        # AutoGraph and tracebacks read a function's text through `linecache`.
        lines = importlib.util.decode_source(source.text).splitlines(keepends=True)
        linecache.cache[self.path] = len(source.text), None, lines, self.path
        return compile(source.text, self.path, "exec", dont_inherit=True)


class _Importer:
    """The entry of `sys.meta_path` that serves snapshots.

    Attributes:
        runs: The number of runs and sweeps under way.
        snapshots: What they have loaded.
        serving: The modules that an import gets from a snapshot now.
        imported: The text of the user's modules in `sys.modules`, which outlast a run.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.runs = 0
        self.snapshots: Snapshots = {}
        self.serving: Modules = {}
        self.imported: Modules = {}

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self.serving:
            return None
        path = str(self.serving[name].path)
        return importlib.util.spec_from_file_location(
            name, path, loader=_SnapshotLoader(name, path)
        )

    def serve(self, modules: Modules) -> None:
        """Makes imports give these modules. If one has changed, all are imported afresh."""
        if any(self.imported.get(name, source) != source for name, source in modules.items()):
            for name in self.imported:
                sys.modules.pop(name, None)
            self.imported.clear()
        self.imported.update(modules)
        self.serving.update(modules)


_IMPORTER = _Importer()


@contextlib.contextmanager
def frozen(snapshots: Mapping[str, Modules] | None = None) -> Iterator[None]:
    """Keeps the user's files as they are when first loaded, or as `snapshots` has them."""
    with _IMPORTER.lock:
        if not _IMPORTER.runs:
            importlib.invalidate_caches()
            sys.meta_path.insert(0, _IMPORTER)
        _IMPORTER.runs += 1
        for where, modules in (snapshots or {}).items():
            _IMPORTER.snapshots[where] = modules
            _IMPORTER.serve(modules)
    try:
        yield
    finally:
        with _IMPORTER.lock:
            _IMPORTER.runs -= 1
            if not _IMPORTER.runs:
                sys.meta_path.remove(_IMPORTER)
                for source in _IMPORTER.serving.values():
                    linecache.cache.pop(str(source.path), None)
                _IMPORTER.snapshots, _IMPORTER.serving = {}, {}


@contextlib.contextmanager
def exit_is_failure() -> Iterator[None]:
    """Turns `sys.exit` into an error that says where it was called, unless a signal led to it."""
    try:
        yield
    except SystemExit as stop:
        frames = list(traceback.walk_tb(stop.__traceback__))
        handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
        if any(frame.f_code in handlers for frame, _ in frames):
            raise
        own = [entry for entry in frames if not libraries.is_library(entry[0].f_code.co_filename)]
        frame, line = (own or frames)[-1]
        argument = "" if stop.code is None else repr(stop.code)
        raise UserCodeExitError(
            f"{frame.f_code.co_filename}, line {line}, called sys.exit({argument}) before the "
            'work was done. Remove the call, or put it under `if __name__ == "__main__":`.'
        ) from stop


def is_reference(name: object) -> bool:
    """Returns whether a name in an experiment stands for the user's `module:function`."""
    where, colon, _ = str(name).rpartition(":")
    return bool(colon) and where.lower() not in ("tff", "federated_opt") and where[:1] != "<"


def load(reference: str) -> Callable[..., Any]:
    """Returns the function named by `package.module:function` or `/path/file.py:function`."""
    where, _, name = reference.rpartition(":")
    with frozen(), _IMPORTER.lock, exit_is_failure():
        try:
            module = _import(where)
        except Exception as error:
            raise InputError(f"Cannot load {reference}: {type(error).__name__}: {error}") from error
    functions = [key for key, value in vars(module).items() if callable(value)]
    check_names(f"function of {where}", [name], functions)
    return getattr(module, name)


def snapshot_of(where: str) -> Modules:
    """Returns the user's modules that a module's name, or a file's path, stands for."""
    if where not in _IMPORTER.snapshots:
        _IMPORTER.snapshots[where] = _read(where)
    return _IMPORTER.snapshots[where]


def snapshots() -> Snapshots:
    """Returns every snapshot of the current run or sweep."""
    return dict(_IMPORTER.snapshots)


def _import(where: str) -> types.ModuleType:
    is_new = where not in _IMPORTER.snapshots
    modules = snapshot_of(where)
    _IMPORTER.serve(modules)
    if where.endswith(".py") and (folder := str(Path(where).parent)) not in sys.path:
        sys.path.append(folder)  # The file may import a neighbour by a name that it computes.
    by_path = {str(source.path): name for name, source in reversed(modules.items())}
    module = importlib.import_module(by_path.get(where, where))
    if is_new:
        # The module may have extended `sys.path`, and imported what could not be found before.
        modules.update({**_read(where), **modules})
        _IMPORTER.serve(modules)
    return module


def _read(where: str) -> Modules:
    if where.endswith(".py"):
        return code_files.of_file(
            _module_name(where), Source(Path(where), Path(where).read_bytes())
        )
    return code_files.of_modules([where])


def _module_name(where: str) -> str:
    """A file gets a name of its own, since it may be called like another module."""
    stem = re.sub(r"\W", "_", Path(where).stem)
    return f"{stem}_{hashlib.sha256(where.encode()).hexdigest()[:12]}"
