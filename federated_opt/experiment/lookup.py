"""Finds the rule, algorithm or aggregator that a table of an experiment names."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import federated_opt.optimizers
import federated_opt.schedules  # noqa: F401  Both register what experiment files can name.
from federated_opt.core import wrapper_order
from federated_opt.core.declarations import Declared, is_built_in
from federated_opt.core.errors import InputError, log, unknown_name
from federated_opt.core.names import Registry
from federated_opt.core.rule import RULES, Rule
from federated_opt.core.wrapper import WRAPPERS, Wrapper
from federated_opt.experiment import names, settings, user_code
from federated_opt.experiment.given import BASES, Given, name_for
from federated_opt.learning import tff_aggregator

# These methods are settings of an optimizer here.
_NOT_NAMES = {
    "fedprox": "client.proximal.mu = 0.01",
    "fedavgm": "server.momentum = 0.9",
    "fedopt": 'server.optimizer = "fed_adam", or any other optimizer',
}


def find(table: str, name: Any, given: Given) -> type[Any]:
    """Returns the class that a name stands for in one of `settings.NAMING_TABLES`."""
    kind = f"{table} optimizer" if table in settings.ROLES else table
    if table in BASES and (part := getattr(given, table)) is not None:
        if name != name_for(part):
            raise InputError(f"`{table}.name` cannot be swept while `{table}=` is given.")
        return type(part)
    if names.mark_of(name) == "python":
        argument = kind.replace(" ", "_")
        raise InputError(f"This experiment's {kind} came from Python; pass `{argument}=` again.")
    if user_code.is_reference(name):
        return _load(table, name)

    known = registry_of(table)
    if (found := _registered(known, kind, name)) is not None:
        return found
    if setting := _right_setting(table, str(name)):
        raise InputError(f"There is no {kind} {name!r}. In its place, write {setting}.")
    others = [] if table in settings.ROLES else ["module:Class"]
    raise InputError(unknown_name(kind, name, [*known.all(), *others]))


def find_wrapper(name: Any) -> type[Wrapper]:
    """Returns the class that an entry of `wrappers` stands for."""
    if not user_code.is_reference(name):
        return _registered(WRAPPERS, "wrapper", name) or WRAPPERS.find(name)
    wrapper = getattr(user_code.load(name), "wrapper", None)
    if wrapper is None:
        raise InputError(f"{name} must be what `fo.register` returned for a wrapper.")
    if wrapper.name != names.short(name):
        raise InputError(
            f"{name} must be called by the wrapper's `name`. In its file, write "
            f"`{wrapper.name} = fo.register({wrapper.__name__})`."
        )
    WRAPPERS.add(wrapper)  # Another file may have taken the name since this one was imported.
    return wrapper


def _registered(known: Registry, kind: str, name: Any) -> type[Any] | None:
    found = known.get(names.unmarked(name))
    if names.mark_of(name) == "own" and (found is None or is_built_in(found)):
        raise InputError(
            f"This experiment ran a program's own {kind} called {names.unmarked(name)!r}. "
            "Register it first, or name it by its module."
        )
    return found


def registry_of(table: str) -> Registry:
    """Returns the classes that a table, or "wrapper", can name."""
    if table == "wrapper":
        return WRAPPERS
    return RULES if table in settings.ROLES else BASES[table].registry


def recorded_name(table: str, name: str, declared: type[Declared]) -> str:
    """Like `marked`, for a name that the user wrote and may have meant otherwise."""
    if user_code.is_reference(name) or names.mark_of(name):
        return name
    recorded = marked(table, name, declared)
    if recorded != name:
        log.warning(
            "In [%s], %r is your own class. The built-in one is called 'federated_opt:%s'.",
            table,
            name,
            name,
        )
    return recorded


def marked(table: str, name: str, declared: type[Declared]) -> str:
    """Returns the name, with a mark if it stands for a user's namesake of a built-in class."""
    takes_a_built_in_name = name.lower() in registry_of(table).built_in
    return names.own(name) if takes_a_built_in_name and not is_built_in(declared) else name


def keywords(table: str, declared: type[Declared]) -> list[str]:
    """Returns every key that a table may hold when it names this class."""
    layout = settings.NAMING_TABLES[table]
    wrappers = (*WRAPPERS.all(), wrapper_order.KEY) if table in settings.ROLES else ()
    parameters = inspect.signature(declared).parameters
    return [layout.name_key, *parameters, *wrappers, *layout.own_keys()]


def _right_setting(table: str, name: str) -> str | None:
    """Returns how to write a well-known method that this table has under no such name."""

    def fold(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    if fold(name) in _NOT_NAMES:
        return _NOT_NAMES[fold(name)]
    if fold(name) in map(fold, registry_of(table).all()):
        return None  # It is only misspelt.
    for other in ("server", *settings.ROUND_TABLES):
        layout = settings.NAMING_TABLES[other]
        for known in registry_of(other).built_in:
            if fold(known) == fold(name):
                return f'{layout.prefix}{layout.name_key} = "{known}"'
    return None


def _load(table: str, reference: str) -> type[Any]:
    loaded = user_code.load(reference)
    found = getattr(loaded, "rule", loaded)
    base = BASES.get(table, Rule)
    if table == "aggregator" and inspect.isfunction(loaded):
        found = _aggregator_from(loaded)
    if not (isinstance(found, type) and issubclass(found, base)):
        wanted = f"a subclass of `fo.{base.__name__}`"
        if table == "aggregator":
            wanted += ", or a function without arguments that returns a TFF aggregation factory"
        if base is Rule:
            wanted = f"a builder that `federated_opt.register` returned, or {wanted}"
        raise InputError(f"In [{table}], {reference} must be {wanted}.")
    if not hasattr(found, "name"):
        raise InputError(f'{found.__name__} needs a class attribute such as name = "mine".')
    return found


@functools.lru_cache(maxsize=64)
def _aggregator_from(make_factory: Callable[..., Any]) -> type[Any] | None:
    try:
        inspect.signature(make_factory).bind()
    except TypeError:
        return None
    factory = make_factory()
    return tff_aggregator.class_for(factory) if tff_aggregator.is_factory(factory) else None
