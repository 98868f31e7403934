"""Reads from a function's source which parts of an outer variable it depends on."""

import ast
import types
from collections.abc import Mapping, Sequence
from typing import Any

_CHANGING_METHODS = {"add", "append", "extend", "insert", "pop", "setdefault", "update"}


def parts_read(name: str, value: Any, functions: Sequence[ast.AST]) -> dict[str, Any]:
    """Returns, by label, the entries that are read, or else the whole value.

    A program's settings hold `rounds` too, so the entries that the code never reads must not count.
    Nor is a container a setting if the code itself changes it, as it does a list of its calls.
    """
    uses = [
        (node, child)
        for function in functions
        for node in ast.walk(function)
        for child in ast.iter_child_nodes(node)
        if isinstance(child, ast.Name) and child.id == name
    ]
    if isinstance(value, list | dict | set) and any(_changes(*use) for use in uses):
        return {}
    parts = [_part(node, value) for node, _ in uses]
    if not parts or not all(parts) or isinstance(value, types.ModuleType | type):
        return {name: value}
    return {f"{name}.{label}": part for label, part in filter(None, parts)}


def _changes(node: ast.AST, variable: ast.Name) -> bool:
    if isinstance(node, ast.Subscript):
        return node.value is variable and not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS


def _part(node: ast.AST, value: Any) -> tuple[Any, Any] | None:
    """Returns the name and the value of the one entry that an expression reads, if that shows."""
    if isinstance(node, ast.Subscript) and isinstance(key := node.slice, ast.Constant):
        is_entry = isinstance(value, Mapping) and key.value in value
        return (key.value, value[key.value]) if is_entry else None
    if isinstance(node, ast.Attribute):
        is_method = isinstance(getattr(type(value), node.attr, None), types.FunctionType)
        if is_method or node.attr in getattr(value, "__dict__", {}):
            return node.attr, getattr(value, node.attr)
    return None
