"""Compares the user's code with what a folder of format 1, 2 or 3 knows of it.

Format 1 has no record. Formats 2 and 3 hashed the bytecode of a definition that a program gave, so
the folder's copy of its text is compared in place of that hash.
"""

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from federated_opt.core.errors import log

DATA_HEADING = "\n# The data that this code refers to:\n"
# An empty line ends a source if a constant, a class, a function or a lambda follows.
_END_OF_SOURCE = re.compile(r"\n\n(?=# \S+ = |class |[ \t]*(@|def )|.*\blambda\b)|\Z")


class _Code(Protocol):
    @property
    def digest(self) -> str: ...
    @property
    def text(self) -> bytes: ...


def digests(
    copies: Path, stored: Mapping[str, str] | None, code: Mapping[str, _Code]
) -> Mapping[str, str]:
    """Returns a folder's digests, in which unchanged code has the digest of the newest format."""
    if stored is None:
        if code:
            log.warning(
                "%s has no record of your code, so it is taken to be unchanged. From now on, an "
                "edit is noticed.",
                copies.parent,
            )
        return {name: file.digest for name, file in code.items()}
    older = [name for name in stored if name.endswith(".txt") and " " not in stored[name]]
    upgraded = dict(stored)
    for name in code.keys() & older:
        if (copies / name).is_file() and is_copy_of(copies / name, code[name]):
            upgraded[name] = code[name].digest
    return upgraded


def is_copy_of(copy: Path, code: _Code) -> bool:
    """Returns whether a folder's copy, in any format, holds this code."""
    if copy.suffix != ".txt":
        return copy.read_bytes() == code.text
    old, _, old_data = copy.read_text(encoding="utf-8").partition(DATA_HEADING)
    new, _, new_data = code.text.decode().partition(DATA_HEADING)
    functions = {ast.unparse(node) for node in ast.parse(new).body}
    # Format 2 has no record of data, and format 3 cut its long lines.
    has_its_data = all(line in new_data for line in old_data.splitlines())
    is_alike = has_its_data and _outline(new) == _outline(old)
    return is_alike and functions <= set(_functions(old))


def _outline(text: str) -> set[str]:
    """Returns the constants of a copy, and the names of its functions."""
    constants = re.findall(r"^# ([^\s=]+)(?<!\.key) = (.*)\n(?=\n|\Z)", text, re.MULTILINE)
    names = re.findall(r"^[ \t]*def \w+", text, re.MULTILINE)
    return {f"{name} = {value:.200}" for name, value in constants} | set(map(str.strip, names))


def _functions(text: str) -> Iterator[str]:
    """Yields what may be a function or lambda of an older copy, without comments or layout."""
    ends = [match.start() for match in _END_OF_SOURCE.finditer(text)]
    for match in re.finditer(r"^[ \t]*(@|def )", text, re.MULTILINE):
        header = "if True:\n" if match[0][0].isspace() else ""  # A method is indented.
        for end in ends:
            with contextlib.suppress(SyntaxError, ValueError):
                (node,) = ast.parse(header + text[match.start() : end]).body
                yield ast.unparse(node.body[0] if isinstance(node, ast.If) else node)
    for match in re.finditer(r"\blambda\b", text):
        rest = text[match.start() :].partition("\n\n")[0]
        for end in range(len(rest), 0, -1):  # The longest text that is a lambda is the whole one.
            with contextlib.suppress(SyntaxError):
                found = ast.parse(f"({rest[:end]}\n)", mode="eval").body
                if isinstance(found, ast.Lambda):
                    yield ast.unparse(found)
                    break
