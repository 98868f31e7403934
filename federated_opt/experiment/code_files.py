"""Finds the files that a user's module consists of: its own, and those it imports."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from federated_opt.core.libraries import is_library

_NEVER_THE_USERS = {*sys.stdlib_module_names, "federated_opt", "__main__"}
_IMPORT_FUNCTIONS = ("import_module", "__import__")


class Source(NamedTuple):
    """A module's file and its text. A package without an `__init__.py` has an empty one."""

    path: Path
    text: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


Modules = dict[str, Source]  # By the name under which they are imported.


def of_file(name: str, source: Source) -> Modules:
    """Returns a file with the user's modules that it imports.

    The file is the module `name`, unless it imports from the package around it.
    """
    if (root := _root_of_package(source)) is not None:
        modules: Modules = {}
        _add([".".join(source.path.relative_to(root).with_suffix("").parts)], root, modules)
        if source in modules.values():
            return modules
    modules = {name: source}
    _add(_imports(name, source), source.path.parent, modules)
    return modules


def _root_of_package(source: Source) -> Path | None:
    """Returns the folder above the package that a file needs, if it needs one."""
    folders = source.path.parents
    depth = max((getattr(node, "level", 0) for node in _nodes(source)), default=0)
    for top, _, rest in (name.partition(".") for name in _imports("", source)):
        for level, folder in enumerate(folders, 1):
            is_there = (folder / "__init__.py").exists() or (
                rest and _in_folder(folder, rest.partition(".")[0])
            )
            if folder.name == top and is_there and not _in_folder(folders[0], top):
                depth = max(depth, level)
                break
    while 0 < depth < len(folders) - 1 and (folders[depth] / "__init__.py").exists():
        depth += 1
    return folders[depth] if 0 < depth < len(folders) else None


def of_modules(names: Iterable[str]) -> Modules:
    """Returns those of these modules that are the user's, with the others that they import."""
    modules: Modules = {}
    _add(names, None, modules)
    return modules


def _add(names: Iterable[str], folder: Path | None, modules: Modules) -> None:
    for name in names:
        for found, path in _locate(name, folder):
            if found not in modules:
                modules[found] = Source(path, path.read_bytes() if path.exists() else b"")
                _add(_imports(found, modules[found]), folder, modules)


def _imports(name: str, source: Source) -> Iterator[str]:
    """Yields every name that may be a module that the source imports, inside functions too."""
    package = name if source.is_package else name.rpartition(".")[0]
    depth = package.count(".") + 1 if package else 0
    for node in _nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_IMPORT_FUNCTIONS):
            yield from (str(a.value) for a in node.args[:1] if isinstance(a, ast.Constant))


def _nodes(source: Source) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(source.text))
    except (SyntaxError, ValueError):
        return ()  # Importing the module reports it.


def _locate(name: str, folder: Path | None) -> Iterator[tuple[str, Path]]:
    """Yields the file of each package on the way to a user's module, and then the module's."""
    top, *below = name.split(".")
    path = _locate_top_level(top, folder)
    while path is not None:
        yield top, path
        if not below or path.name != "__init__.py":
            return
        part = below.pop(0)
        top, path = f"{top}.{part}", _in_folder(path.parent, part)


def _locate_top_level(name: str, folder: Path | None) -> Path | None:
    if name in _NEVER_THE_USERS or not name.isidentifier():
        return None
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:
        return None  # It was made by hand, and has no file.
    usual = None
    if spec is not None and spec.has_location:
        usual = Path(str(spec.origin))
    elif spec is not None and spec.submodule_search_locations:
        usual = Path(next(iter(spec.submodule_search_locations)), "__init__.py")
    if usual is not None and (is_library(usual) or usual.suffix != ".py"):
        return None
    # A neighbour wins over its namesake in another project, unless the program imported that.
    beside = _in_folder(folder, name) if folder else None
    is_left_over = getattr(spec and spec.loader, "is_snapshot", False)
    if beside is None or (name in sys.modules and not is_left_over):
        return usual
    # A folder without `__init__.py` may only hold data, and in Python it yields to any module.
    is_code = beside.exists() or (is_left_over and any(beside.parent.glob("*.py")))
    return beside if is_code or usual is None else usual


def _in_folder(folder: Path, name: str) -> Path | None:
    package, module = folder / name / "__init__.py", folder / f"{name}.py"
    if module.is_file() and not package.is_file():
        return module
    return package if package.parent.is_dir() else None
