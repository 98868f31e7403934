"""How a config holds wrappers: a table each, and their order if it is not the usual one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from federated_opt.core import config, validation, wrapper_order
from federated_opt.core.declarations import is_built_in
from federated_opt.core.errors import InputError, listing
from federated_opt.core.layers import Split
from federated_opt.core.wrapper import WRAPPERS, Wrapper


def describe(wrappers: Sequence[Wrapper]) -> dict[str, Any]:
    """Returns the wrappers' part of a config."""
    tables = {wrapper.name: _table(wrapper) for wrapper in wrappers}
    names = [WRAPPERS.name_of(type(wrapper)) for wrapper in wrappers]
    are_built_in = all(is_built_in(type(wrapper)) for wrapper in wrappers)
    if not are_built_in or names != [name for name in wrapper_order.USUAL if name in names]:
        tables[wrapper_order.KEY] = names
    return tables


def _table(wrapper: Wrapper) -> Any:
    if isinstance(wrapper, Split):
        mask = config.plain("mask", wrapper.mask)
        return {"mask": mask, "otherwise": wrapper.otherwise.get_config()}
    # An empty table would be lost among dotted keys.
    return config.describe(wrapper) or True


def read(
    table: Mapping[str, Any], find: Callable[[Any], type[Wrapper]]
) -> tuple[dict[type[Wrapper], Mapping[str, Any]], dict[str, Any]]:
    """Returns the wrappers with their keywords, from the innermost on, and the other keys."""
    if wrapper_order.KEY in table:
        chosen = [
            find(name)
            for name in validation.check(wrapper_order.KEY, table[wrapper_order.KEY], list)
        ]
    else:
        chosen = _in_usual_order(table)
    known = {*WRAPPERS.all(), *(wrapper.name for wrapper in chosen)}
    names = [wrapper.name for wrapper in chosen]
    for name in table:
        if name in known and name not in names and table[name] is not False:
            raise InputError(
                f"`{wrapper_order.KEY}` lacks {name}. List every wrapper, innermost first."
            )
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"`{wrapper_order.KEY}` has {repeated[0]} twice; apply it once.")
    keywords = {w: _keywords(w, table) for w in chosen if table.get(w.name) is not False}
    return keywords, {k: v for k, v in table.items() if k != wrapper_order.KEY and k not in known}


def _in_usual_order(table: Mapping[str, Any]) -> list[type[Wrapper]]:
    known = WRAPPERS.all()
    chosen = [known[name] for name in table if name in known and table[name] is not False]
    if len(chosen) <= 1:
        return chosen
    if not all(map(is_built_in, chosen)):
        raise InputError(
            f"In which order do {listing(wrapper.name for wrapper in chosen)} apply? List them, "
            f"innermost first, as `{wrapper_order.KEY} = [...]`."
        )
    return sorted(chosen, key=lambda wrapper: wrapper_order.USUAL.index(wrapper.name))


def _keywords(wrapper: type[Wrapper], table: Mapping[str, Any]) -> Mapping[str, Any]:
    keywords = table.get(wrapper.name, True)
    if keywords is True:
        return {}
    if not isinstance(keywords, Mapping):
        first = next(iter(inspect.signature(wrapper).parameters), None)
        form = f"a table, as in {wrapper.name}.{first} = ..." if first else "true or false."
        raise InputError(f"`{wrapper.name}` takes {form}")
    return keywords
