"""Refuses a misnamed method, which would leave the base class's maths under the user's name."""

import difflib
import types
from collections.abc import Iterator

from federated_opt.core.declarations import is_built_in
from federated_opt.core.errors import InputError, listing


def check(declared: type) -> None:
    """Refuses a public name that overrides nothing, and that the class itself never uses."""
    own = [cls for cls in declared.__mro__[:-1] if not is_built_in(cls)]
    base = next(cls for cls in declared.__mro__ if is_built_in(cls))
    known = [name for name in dir(base) if not name.startswith("_")]
    members = {name: member for cls in own for name, member in vars(cls).items()}
    used = {name for member in members.values() for name in _names_used(member)}
    fields = getattr(declared, "__dataclass_fields__", ())
    for name, member in members.items():
        if name.startswith("_") or name in {*known, *used, *fields}:
            continue
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        if nearest or isinstance(member, types.FunctionType):
            methods = [n for n in known if isinstance(getattr(base, n), types.FunctionType)]
            advice = (
                f"Did you mean `{nearest[0]}`?"
                if nearest
                else f"Override any of: {listing(methods)}."
            )
            raise InputError(
                f"Nothing uses `{declared.__name__}.{name}`. {advice} If it is a helper, start its "
                "name with an underscore."
            )


def _names_used(member: object) -> Iterator[str]:
    function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
    code = getattr(function, "__code__", function)
    if isinstance(code, types.CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_used(constant)
