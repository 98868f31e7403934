"""The user's code on which the results of a run or a sweep depend."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from federated_opt.experiment import user_code
from federated_opt.experiment.code_files import Modules
from federated_opt.experiment.definitions import Definition


class CodeFile(NamedTuple):
    """One file, or one definition from a program.

    Attributes:
        origin: What a message calls it.
        digest: A hash that changes with the code.
        text: A copy to keep.
        unchecked: The names of what the code uses, but `text` does not hold.
    """

    origin: str
    digest: str
    text: bytes
    unchecked: tuple[str, ...] = ()


# By a relative path that does not depend on where the project is.
CodeRecord = dict[str, CodeFile]


def collect(references: Iterable[str], objects: Mapping[str, Any]) -> CodeRecord:
    """Records the files that `module:function` names, and what a program gave, by its purpose.

    It must be called under `user_code.frozen`, which then also holds what Ray's workers need.
    """
    record: CodeRecord = {}
    objects = dict(objects)
    for reference in dict.fromkeys(references):
        function = user_code.load(reference)
        where, _, name = reference.rpartition(":")
        if modules := user_code.snapshot_of(where):
            _add_modules(record, modules)
        else:  # It is the main program, or an installed package.
            objects[f"{where}.{name}"] = getattr(function, "rule", function)
            if where != "__main__" and (file := getattr(sys.modules[where], "__file__", None)):
                record[f"{where}.py"] = _code_file(file, Path(file).read_bytes())
    for purpose, given in objects.items():
        definition = Definition(given)
        if definition.files:
            origin = f"the code of the {purpose} in {' or '.join(definition.files)}"
            text = "\n".join(definition.sources).encode()
            digest = f"source {hashlib.sha256(text).hexdigest()}"
            name = "".join(c if c.isalnum() else "_" for c in purpose.lower())
            record[f"from_python/{name}.txt"] = CodeFile(
                origin, digest, text, (*definition.unchecked,)
            )
        for module in definition.modules:
            _add_modules(record, user_code.snapshot_of(module))
        for module in definition.homes:  # Ray's workers must be able to import them.
            user_code.snapshot_of(module)
    return record


def _add_modules(record: CodeRecord, modules: Modules) -> None:
    for module, source in modules.items():
        if not source.text and source.is_package:
            continue
        packages = module.split(".")[: None if source.is_package else -1]
        name = "/".join([*packages, source.path.name])
        file = _code_file(str(source.path), source.text)
        # Two projects' files of one name are told apart by their folders.
        while record.setdefault(name, file).origin != file.origin:
            name = f"{source.path.parent.name}/{name}"


def _code_file(path: str, text: bytes) -> CodeFile:
    return CodeFile(path, hashlib.sha256(text).hexdigest(), text)
