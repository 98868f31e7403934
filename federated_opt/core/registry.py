"""Registers declared classes, and builds optimizers from their names and configs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from federated_opt.core import config as configs
from federated_opt.core import overrides, validation, wrapper_order
from federated_opt.core.declarations import is_built_in
from federated_opt.core.errors import InputError, errors_in, listing, unknown_name
from federated_opt.core.layers import Split
from federated_opt.core.round_part import RoundPart
from federated_opt.core.rule import RULES, Rule, overrides_method
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.core.wrapper import WRAPPERS, Wrapper

_Arguments = ParamSpec("_Arguments")
_RoundPart = TypeVar("_RoundPart", bound=RoundPart)

_SHARED_DOC = """

Every hyperparameter takes a number, a schedule or a function. Every builder also takes:
    clipvalue: Clips each element of the gradient to this magnitude.
    clipnorm: Clips each tensor's gradient to this norm.
    global_clipnorm: Clips all gradients together to this norm.
    weight_decay_mask: The tensors that decay, where the rule has weight decay: "matrices",
        "vectors", one boolean per tensor, or a function of a `tf.TensorSpec`.
"""


class _Wrap(Protocol[_Arguments]):
    def __call__(
        self, optimizer: RuleOptimizer, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> RuleOptimizer: ...


@overload
def register(declared: type[_RoundPart]) -> type[_RoundPart]: ...
@overload
def register(declared: Callable[_Arguments, Rule]) -> Callable[_Arguments, RuleOptimizer]: ...
@overload
def register(declared: Callable[_Arguments, Wrapper]) -> _Wrap[_Arguments]: ...
def register(declared: Any) -> Any:
    """Makes a subclass of `Rule`, `Wrapper`, `Algorithm` or `Aggregator` known by its `name`.

    Names ignore letter case. Your class replaces any that had its name, a built-in one included,
    which is then called `federated_opt:NAME`.

    Args:
        declared: The class. Its fields are its keywords.

    Returns:
        For a rule, its builder. For a wrapper, a function of an optimizer and the wrapper's
        keywords. Otherwise the class itself.

    Raises:
        InputError: If it is no such class, or a rule has no name of its own.
    """
    if not (isinstance(declared, type) and issubclass(declared, Rule | Wrapper | RoundPart)):
        raise InputError(
            "`register` takes a subclass of Rule, Wrapper, Algorithm or Aggregator, not "
            f"{declared!r}."
        )
    if issubclass(declared, RoundPart):
        declared.registry.add(declared)
        return declared
    if issubclass(declared, Wrapper):
        overrides.check(declared)
        WRAPPERS.add(declared)
        return _wrap_function(declared)
    RULES.add(declared)
    return _builder(declared)


def _builder(rule: type[Rule]) -> Callable[..., RuleOptimizer]:
    def build(*args: Any, **kwargs: Any) -> RuleOptimizer:
        _check_keywords(rule, kwargs)
        return RuleOptimizer(rule(*args, **kwargs))

    signature = inspect.signature(rule).replace(return_annotation=RuleOptimizer)
    build.__name__ = build.__qualname__ = f"build_{rule.name}"
    build.__module__ = rule.__module__
    build.__doc__ = (inspect.getdoc(rule) or "") + _SHARED_DOC
    vars(build).update(__signature__=signature, rule=rule)
    return build


def _wrap_function(wrapper: type[Wrapper]) -> Callable[..., RuleOptimizer]:
    def apply(optimizer: RuleOptimizer, *args: Any, **kwargs: Any) -> RuleOptimizer:
        _check_keywords(wrapper, kwargs)
        return wrap(optimizer, wrapper(*args, **kwargs))

    own, keywords = inspect.signature(apply), inspect.signature(wrapper).parameters
    signature = own.replace(parameters=[own.parameters["optimizer"], *keywords.values()])
    apply.__name__ = apply.__qualname__ = wrapper.name
    apply.__module__, apply.__doc__ = wrapper.__module__, inspect.getdoc(wrapper)
    vars(apply).update(__signature__=signature, wrapper=wrapper)
    return apply


def _check_keywords(part: type[Rule | Wrapper], given: Mapping[str, object]) -> None:
    keywords = inspect.signature(part).parameters
    for keyword in given.keys() - keywords.keys():
        raise TypeError(unknown_name(f"{part.name} keyword", keyword, keywords))


def wrap(optimizer: RuleOptimizer, wrapper: Wrapper) -> RuleOptimizer:
    """Returns `optimizer` with one more wrapper, around those that it has."""
    for given in (optimizer, *([wrapper.otherwise] if isinstance(wrapper, Split) else [])):
        if not isinstance(given, RuleOptimizer):
            hint = " Call the builder first." if hasattr(given, "rule") else ""
            raise TypeError(
                f"{wrapper.name} wraps an optimizer of federated_opt, not {given!r}.{hint}"
            )
    if any(other.name == wrapper.name for other in optimizer.wrappers):
        fix = "put the second in `otherwise`" if isinstance(wrapper, Split) else "apply it once"
        raise InputError(f"This optimizer already has {wrapper.name}; {fix}.")
    if wrapper.name in (*inspect.signature(type(optimizer.rule)).parameters, "optimizer"):
        raise InputError(f"{optimizer.rule.name} has a keyword `{wrapper.name}` of its own.")
    if wrapper.changes_weights or overrides_method(wrapper, Wrapper, "after"):
        for rule in optimizer.rules:
            if overrides_method(rule, Rule, "evaluation_weight"):
                raise InputError(
                    f"{rule.name} keeps its own average of the weights; drop {wrapper.name}."
                )
    return RuleOptimizer(optimizer.rule, [*optimizer.wrappers, wrapper])


def from_config(config: Mapping[str, Any]) -> RuleOptimizer:
    """Builds the optimizer that `get_config` described.

    Args:
        config: `optimizer` names the rule. Its keywords stand beside it, and each wrapper has a
            table of its own. `wrappers` may list their order, from the innermost on.

    Raises:
        InputError: For an unknown name or a value out of range.
    """
    return build_from(RULES.find(config.get("optimizer")), config)


def build_from(
    rule: type[Rule],
    config: Mapping[str, Any],
    find_wrapper: Callable[[Any], type[Wrapper]] = WRAPPERS.find,
    build_other: Callable[[Mapping[str, Any]], RuleOptimizer] = from_config,
) -> RuleOptimizer:
    """Like `from_config`, for a rule that is already chosen. `build_other` serves a partition."""
    # A rule's keyword wins over a wrapper of its name, so that a new wrapper breaks no config.
    own_keys = inspect.signature(rule).parameters
    rest = {key: value for key, value in config.items() if key not in own_keys}
    wrappers = _wrappers_in(rest, find_wrapper)
    taken = {"optimizer", wrapper_order.KEY, *WRAPPERS.all(), *(w.name for w in wrappers)}
    own = {key: value for key, value in config.items() if key in own_keys or key not in taken}
    optimizer = RuleOptimizer(configs.construct(rule, rule.name, own))
    for wrapper in wrappers:
        if (keywords := rest.get(wrapper.name, True)) is False:
            continue
        keywords = {} if keywords is True else keywords
        if not isinstance(keywords, Mapping):
            first = next(iter(inspect.signature(wrapper).parameters), None)
            form = f"a table, as in {wrapper.name}.{first} = ..." if first else "true or false."
            raise InputError(f"`{wrapper.name}` takes {form}")
        if issubclass(wrapper, Split) and "otherwise" in keywords:
            if not isinstance(other := keywords["otherwise"], Mapping):
                raise InputError('`otherwise` takes a table, as in otherwise.optimizer = "adamw".')
            with errors_in("partition.otherwise"):
                keywords = {**keywords, "otherwise": build_other(other)}
        optimizer = wrap(optimizer, configs.construct(wrapper, wrapper.name, keywords))
    return optimizer


def _wrappers_in(
    config: Mapping[str, object], find: Callable[[str], type[Wrapper]]
) -> list[type[Wrapper]]:
    """Returns the wrappers of a config, from the innermost on."""
    key = wrapper_order.KEY
    # Finding a listed wrapper may register it, so that comes first.
    listed = [find(name) for name in validation.check(key, config.get(key, []), list)]
    known = WRAPPERS.all()
    used = [known[name] for name in config if name in known and config[name] is not False]
    if key in config:
        for name in {wrapper.name for wrapper in used} - {wrapper.name for wrapper in listed}:
            raise InputError(f"`{key}` lacks {name}. List every wrapper, innermost first.")
        return listed
    if all(map(is_built_in, used)):
        return sorted(used, key=lambda wrapper: wrapper_order.USUAL.index(wrapper.name))
    if len(used) > 1:
        raise InputError(
            f"In which order do {listing(wrapper.name for wrapper in used)} apply? List them, "
            f"innermost first, as `{key} = [...]`."
        )
    return used
