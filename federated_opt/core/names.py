"""Finds declared classes by name. A user's class wins over a built-in one of the same name."""

from typing import Generic, TypeVar

from federated_opt.core.declarations import Declared, is_built_in
from federated_opt.core.errors import InputError, unknown_name

_Declared = TypeVar("_Declared", bound=Declared)

# With this in front, a name means the built-in class even where a user's has taken it.
BUILT_IN_PREFIX = "federated_opt:"


class Registry(Generic[_Declared]):
    """The classes of one kind. Names ignore letter case, and a later class replaces an earlier.

    Attributes:
        built_in: This package's classes, by lower-case name.
        own: The classes that the user's program has registered, likewise.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.built_in: dict[str, type[_Declared]] = {}
        self.own: dict[str, type[_Declared]] = {}

    def add(self, declared: type[_Declared]) -> None:
        """Makes a class known by its `name`."""
        name = vars(declared).get("name")
        if not isinstance(name, str) or not name.strip():
            raise InputError(f'{declared.__name__} needs a class attribute such as name = "mine".')
        classes = self.built_in if is_built_in(declared) else self.own
        classes[_fold(name)] = declared

    def all(self) -> dict[str, type[_Declared]]:
        """Returns the class that each name stands for, in alphabetical order."""
        winners = {**self.built_in, **self.own}
        return {winners[key].name: winners[key] for key in sorted(winners)}

    def get(self, name: object) -> type[_Declared] | None:
        """Returns the class that a name stands for, if there is one."""
        key = _fold(str(name))
        return self.own.get(key) or self.built_in.get(key.removeprefix(BUILT_IN_PREFIX))

    def find(self, name: object) -> type[_Declared]:
        """Like `get`, but refuses an unknown name."""
        if (found := self.get(name)) is None:
            raise InputError(unknown_name(self._kind, name, self.all()))
        return found

    def name_of(self, declared: type[_Declared]) -> str:
        """Returns the name under which `find` gives this class."""
        is_shadowed = is_built_in(declared) and _fold(declared.name) in self.own
        return BUILT_IN_PREFIX + declared.name if is_shadowed else declared.name


def _fold(name: str) -> str:
    return name.strip().lower()
