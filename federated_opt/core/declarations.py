"""What rules, wrappers, algorithms and aggregators share: a name, hyperparameters and options."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from typing_extensions import dataclass_transform

from federated_opt.core import hparams

_Declared = TypeVar("_Declared", bound="Declared")


@dataclass_transform(frozen_default=True)
class _FrozenDataclass:
    """Makes every subclass a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


class Declared(_FrozenDataclass):
    """A class whose fields are its keywords.

    Fields made with `hparam` are numbers that can be scheduled, and swept without tracing again.
    In the class's methods they are scalar tensors that hold the current value. Other fields are
    options, which stay as they were given.

    Attributes:
        name: The name in configs and experiment files.
    """

    name: ClassVar[str]

    @classmethod
    def declarations(cls) -> dict[str, hparams.Hparam]:
        """Returns the declared hyperparameters, in the order of the class's arguments."""
        fields = sorted(dataclasses.fields(cls), key=lambda field: bool(field.kw_only))
        return {f.name: f.metadata["hparam"] for f in fields if "hparam" in f.metadata}


def is_built_in(declared: type) -> bool:
    """Returns whether a class is this package's own, as opposed to a user's."""
    return declared.__module__.startswith("federated_opt.")


def bind(declared: _Declared, values: Mapping[str, Any]) -> _Declared:
    """Returns a copy in which the fields named in `values` are replaced, unchecked."""
    bound = copy.copy(declared)
    vars(bound).update({name: values[name] for name in vars(declared) if name in values})
    return bound


def mask_fields(declared: Declared) -> list[str]:
    """Returns the names of the fields that hold a mask."""
    return [field.name for field in dataclasses.fields(declared) if "mask" in field.metadata]


def options_only(declared: _Declared) -> _Declared:
    """Returns a copy without hyperparameters and masks. Copies with the same maths are equal."""
    return bind(declared, dict.fromkeys([*declared.declarations(), *mask_fields(declared)]))


def whole_number_keywords(declared: type) -> set[str]:
    """Returns the fields of a declared class, or of a schedule, that take whole numbers only."""
    names = set()
    for field in dataclasses.fields(declared):
        is_declared_whole = "hparam" in field.metadata and field.metadata["hparam"].valid.integer
        if is_declared_whole or field.type in (int, int | None, "int", "int | None"):
            names.add(field.name)
    return names
