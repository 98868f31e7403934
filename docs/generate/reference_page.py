"""Writes reference.md from the docstrings of every public name."""

import functools
import inspect
import re
from types import ModuleType
from typing import Any

import docstrings

import federated_opt as fo

_INTRODUCTION = """\
# Reference

<!-- Generated. Edit the docstrings, and run `make docs`. -->

This page lists every public name, as it is spelt after `import federated_opt as fo`. The keys of
experiment files are in [Experiments](experiments.md), and `fedopt --help` lists the commands.
"""
_MODULES = {
    "fo": fo,
    "fo.schedules": fo.schedules,
    "fo.simulation": fo.simulation,
    "fo.sweep": fo.sweep,
    "fo.learning": fo.learning,
    "fo.algorithms": fo.algorithms,
    "fo.aggregators": fo.aggregators,
    "fo.testing": fo.testing,
    "fo.toolkit": fo.toolkit,
    "fo.toolkit.masks": fo.toolkit.masks,
    "fo.toolkit.moments": fo.toolkit.moments,
    "fo.toolkit.projection": fo.toolkit.projection,
}
# These are other libraries' objects, so their docstrings say nothing of their use here.
_BORROWED = {
    "fo.Optimizer": "TFF's `Optimizer` or, without TFF, a base class with the same four methods.",
    "fo.toolkit.Namespace": "The type of `slots` and of the coefficients, which are attributes.",
    "fo.toolkit.Value": "The type of a hyperparameter: a number or a schedule, and then a tensor.",
    "fo.toolkit.moments.divide": "A division that gives 0 where the denominator is 0.",
}
# The other methods of these classes serve the simulator, and may change.
_ONLY_METHODS = {
    fo.RuleOptimizer: (
        "initialize", "next", "get_hparams", "set_hparams", "evaluation_weights", "get_config",
    ),
    fo.aggregators.DP: ("calibrated", "privacy"),
}  # fmt: skip
_BASES = (fo.Rule, fo.Wrapper, fo.Algorithm, fo.Aggregator)


def page() -> str:
    """Returns reference.md."""
    contents = ", ".join(f"[`{title}`](#{title.replace('.', '')})" for title in _MODULES)
    parts, seen = [_INTRODUCTION, f"{contents}\n"], {}
    for title, module in _MODULES.items():
        parts.append(f"## {title}\n\n{module.__doc__.strip()}\n")
        one_liners, entries = [], []
        for name in _public_names(title, module):
            item, path = getattr(module, name), f"{title}.{name}"
            first_path = seen.setdefault(id(item), path)
            if first_path != path:
                one_liners.append(f"- `{path}` is `{first_path}`.\n")
            elif line := _one_line(path, item):
                one_liners.append(f"- {line}\n")
            elif not inspect.ismodule(item):
                entries.append(_entry(path, item))
        parts += filter(None, ["".join(one_liners), *entries])
    return "\n".join(parts)


def _public_names(title: str, module: ModuleType) -> list[str]:
    if hasattr(module, "__all__"):
        return module.__all__
    defined = [
        name
        for name, item in vars(module).items()
        if inspect.isfunction(item) and item.__module__ == module.__name__
    ]
    borrowed = [name for name in vars(module) if f"{title}.{name}" in _BORROWED]
    return [name for name in (*borrowed, *defined) if not name.startswith("_")]


def _one_line(path: str, item: Any) -> str | None:
    """Describes what needs no entry of its own, or has one on another page."""
    if path in _BORROWED:
        return f"`{path}`: {_BORROWED[path]}"
    if isinstance(item, fo.Range):
        return f"`{path}`: The `fo.Range` {item}{', of whole numbers' * item.integer}."
    if item in _ONLY_METHODS:
        return None
    if path.startswith("fo.build_"):
        link = f"optimizers.md#{path.removeprefix('fo.build_')}"
    elif inspect.isclass(item) and issubclass(item, _BASES) and item not in _BASES:
        link = f"algorithms.md#{item.name}"
    else:
        return None
    return f"[`{path}`]({link}): {item.__doc__.splitlines()[0]}"


def _entry(path: str, item: Any) -> str:
    lines = [f"### {path}\n"]
    # Users call these classes. The others they extend, or receive.
    is_built = item is fo.Range or path.startswith(("fo.schedules.", "fo.aggregators."))
    if inspect.isfunction(item) or (is_built and not inspect.isabstract(item)):
        lines.append(f"`{_call(path, item)}`\n")
    lines.append(docstrings.as_markdown(inspect.cleandoc(item.__doc__)))
    if inspect.isclass(item):
        lines += [_method(name, member) for name, member in _methods(item).items()]
    return "\n".join(lines)


def _methods(cls: type) -> dict[str, Any]:
    """Returns the documented methods and properties. A class to extend has inherited ones too."""
    owners = cls.__mro__[-2::-1] if cls in _BASES else [cls]
    return {
        name: member
        for owner in owners
        for name, member in vars(owner).items()
        if (inspect.isfunction(member) or isinstance(member, property | functools.cached_property))
        and member.__doc__
        and not name.startswith("_")
        and name in _ONLY_METHODS.get(cls, [name])
    }


def _method(name: str, member: Any) -> str:
    title = _call(name, member) if inspect.isfunction(member) else name
    return f"**`{title}`** {docstrings.as_markdown(inspect.cleandoc(member.__doc__))}"


def _call(name: str, function: Any) -> str:
    """Returns the signature without `self` and without types."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"<[^>]*>|Range\(.*?\)", "...", str(inspect.Signature(parameters)))
