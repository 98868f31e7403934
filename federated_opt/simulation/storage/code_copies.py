"""Keeps a copy of the user's code in a folder, and notices when the code has been edited."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from federated_opt.core.errors import listing, log
from federated_opt.experiment.code_record import CodeRecord
from federated_opt.migrations import older_code
from federated_opt.simulation.storage import files

FOLDER = "user_code"


def write(folder: Path, code: CodeRecord) -> None:
    """Writes the copies, and tells the user what they leave out."""
    for name, file in code.items():
        path = folder / FOLDER / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as copy:
            copy.write(file.text)
        if file.unchecked:
            log.warning(
                "In %s, an edit to %s will not stop a resume. Only source code, numbers, text, "
                "tuples and arrays are compared; to have all checked, name it as `module:name`.",
                file.origin,
                listing(f"`{name}`" for name in file.unchecked),
            )


def warn_of_edits(folder: Path, code: CodeRecord) -> None:
    """Tells someone who repeats a folder's experiment that its results came from other code."""
    for name, file in code.items():
        copy = folder / FOLDER / name
        if copy.is_file() and not older_code.is_copy_of(copy, file):
            log.warning(
                "This run will not repeat the results in %s: %s has changed (the earlier version "
                "is %s).",
                folder,
                file.origin,
                copy,
            )


def fingerprint(folder: Path) -> str:
    """Returns a hash that is equal for folders that hold the same copies."""
    copies = sorted(path for path in (folder / FOLDER).rglob("*") if path.is_file())
    texts = [path.read_bytes() for path in copies if path.suffix != ".pyc"]
    return hashlib.sha256(b"".join(texts)).hexdigest()


def digests(code: CodeRecord) -> dict[str, str]:
    """Returns what a folder stores, to compare with later."""
    return {name: file.digest for name, file in code.items()}


def edits(
    folder: Path, stored: Mapping[str, str] | None, code: CodeRecord, may_grow: bool = False
) -> list[str]:
    """Describes each difference between the code and the digests that the folder has stored.

    Args:
        folder: The run or sweep folder.
        stored: Its digests, if it has any.
        code: The code as it is now.
        may_grow: Whether code may have joined, as it does with a grid's new values.
    """
    stored = older_code.digests(folder / FOLDER, stored, code)
    edited = [
        f"{file.origin} has changed (the earlier version is {folder / FOLDER / name})"
        for name, file in code.items()
        if stored.get(name, file.digest) != file.digest
    ]
    joined = [f"it did not use {code[name].origin}" for name in code if name not in stored]
    left = [f"it used the code in {folder / FOLDER / name}" for name in stored if name not in code]
    # An edit to the imports explains the others.
    return edited or (left if may_grow else joined + left)
