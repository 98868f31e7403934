"""Reads experiment files, and applies `--set`. Loads no TensorFlow."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from federated_opt.core.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The path of a TOML file, its content as nested dictionaries, or `None` for the defaults.
ExperimentSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None

_MAX_BYTES = 1_000_000
_NAME_KEYS = ("data.source", "model.name", "client.optimizer", "server.optimizer")
# Below these tables, the keys are an experiment's own dotted keys.
_DEPTH_OF_DOTTED_KEYS = {"sweep.space": 2, "sweep.candidates": 3}


def load(source: ExperimentSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns the experiment as nested dictionaries, with overrides and absolute paths.

    A path in the file is relative to the file. A path in `overrides` is relative to the working
    directory, like any path on a command line.
    """
    tables: dict[str, Any] = {}
    folder = Path.cwd()
    if isinstance(source, Mapping):
        tables = _plain(source)
    elif source is not None:
        tables, folder = read_toml(Path(source)), Path(source).absolute().parent
    _anchor(tables, [folder])
    for name, value in (overrides or {}).items():
        set_key(tables, name, value)
    _anchor(tables, [Path.cwd(), folder])
    return tables


def read_toml(path: Path) -> dict[str, Any]:
    """Parses a TOML file, or says in one line why it cannot."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over 1 MB, too large for an experiment file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def parse_assignment(text: str) -> tuple[str, Any]:
    """Splits `KEY=VALUE`. The value is TOML, and text needs no quotes."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise InputError(f"--set takes KEY=VALUE, such as rounds=20, found {text!r}.")
    for spelling in (value, value.lower(), f"0{value}"):  # Also True, and .5
        try:
            return name, tomllib.loads(f"value = {spelling}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    return name, value


def set_key(tables: dict[str, Any], name: str, value: Any) -> None:
    """Sets a dotted key in place."""
    *parents, last = name.split(".")
    if depth := _DEPTH_OF_DOTTED_KEYS.get(".".join(parents[:2])):
        parents, last = parents[:depth], ".".join([*parents[depth:], last]).replace('"', "")
    table = tables
    for depth, parent in enumerate(parents, 1):
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise InputError(f"Cannot set `{name}`: `{'.'.join(parents[:depth])}` is not a table.")
    table[last] = _plain(value)


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every dotted key with its value."""
    for name, value in tables.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def changes(
    before: Mapping[str, Any], after: Mapping[str, Any], free: Collection[str]
) -> list[str]:
    """Describes each key that differs, leaving out those in `free`."""
    old, new = dict(flatten(before)), dict(flatten(after))
    return [
        f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}"
        for name in {**old, **new}
        if name not in free and old.get(name) != new.get(name)
    ]


def _plain(value: Any) -> Any:
    """Copies what was given in Python into the types that TOML would give."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers.


def _anchor(tables: dict[str, Any], folders: list[Path]) -> None:
    def resolve(name: str, value: Any) -> Any:
        if name == "data.path" and isinstance(value, str):
            paths = [folder / Path(value).expanduser() for folder in folders]
            return os.path.abspath(next((path for path in paths if path.exists()), paths[0]))
        if name in _NAME_KEYS and isinstance(value, str):
            return _resolve_name(value.strip(), folders)
        return value

    def walk(table: dict[str, Any], path: list[str]) -> None:
        depth = _DEPTH_OF_DOTTED_KEYS.get(".".join(path[:2]), 0)
        for last, value in table.items():
            name = ".".join([*path[depth:], str(last)])
            if isinstance(value, dict):
                walk(value, [*path, str(last)])
            elif isinstance(value, list):
                value[:] = [resolve(name, item) for item in value]
            else:
                table[last] = resolve(name, value)

    walk(tables, [])


def _resolve_name(name: str, folders: list[Path]) -> str:
    """Lower-cases a built-in name, and points `module:function` at a file in `folders`."""
    module, colon, function = name.rpartition(":")
    if not colon or module.lower() == "tff":
        return name.lower()
    file = module if module.endswith(".py") else module.replace(".", "/") + ".py"
    found = [folder / file for folder in folders if (folder / file).is_file()]
    return f"{os.path.abspath(found[0])}:{function}" if found else name
