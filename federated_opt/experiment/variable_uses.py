"""Reads from a function's bytecode how it uses a variable."""

import dis
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_CHANGING_METHODS = {"add", "append", "extend", "insert", "pop", "setdefault", "update"}
# What follows `x[key]` in an assignment, and in one such as `+=`.
_ASSIGNING_AN_ITEM = ("STORE_SUBSCR", "COPY", "DUP_TOP_TWO")


class Use(NamedTuple):
    """One mention of a variable. If neither of the first two is set, any of it may be read.

    Attributes:
        attribute: The attribute that is taken of it.
        key: The constant with which it is indexed.
        changes: Whether, as a container, it is changed.
    """

    attribute: str | None = None
    key: Any = None
    changes: bool = False

    def part_of(self, value: Any) -> tuple[Any, Any] | None:
        """Returns the name and the value of the one entry that is read, if that is known."""
        if self.key is not None and isinstance(value, Mapping) and self.key in value:
            return self.key, value[self.key]
        if self.attribute is None or isinstance(value, type):
            return None
        is_method = isinstance(getattr(type(value), self.attribute, None), types.FunctionType)
        if self.attribute in getattr(value, "__dict__", {}) or is_method:
            return self.attribute, getattr(value, self.attribute)
        return None


def find(name: str, instructions: Sequence[dis.Instruction]) -> list[Use]:
    """Returns each use of a variable."""
    uses = []
    for load, first, second in zip(
        instructions, instructions[1:], [*instructions[2:], None], strict=False
    ):
        names = load.argval if isinstance(load.argval, tuple) else (load.argval,)
        if (
            not load.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"))
            or name not in names
        ):
            continue
        then = second.opname if second else ""
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            uses.append(Use(attribute=first.argval, changes=first.argval in _CHANGING_METHODS))
        elif first.opname == "LOAD_CONST" and then == "BINARY_SUBSCR":
            uses.append(Use(key=first.argval))
        else:
            uses.append(Use(changes=then in _ASSIGNING_AN_ITEM))
    return uses
