"""Registers declared classes, and builds optimizers from their names and configs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from federated_opt.core import config as configs
from federated_opt.core import overrides, wrapper_config, wrapper_order
from federated_opt.core.declarations import is_built_in
from federated_opt.core.errors import InputError, errors_in, unknown_name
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
    signature = inspect.signature(rule).replace(return_annotation=RuleOptimizer)

    def build(*args: Any, **kwargs: Any) -> RuleOptimizer:
        for keyword in kwargs.keys() - signature.parameters.keys():
            raise TypeError(unknown_name(f"{rule.name} keyword", keyword, signature.parameters))
        return RuleOptimizer(rule(*args, **kwargs))

    build.__name__ = build.__qualname__ = f"build_{rule.name}"
    build.__module__ = rule.__module__
    build.__doc__ = (inspect.getdoc(rule) or "") + _SHARED_DOC
    vars(build).update(__signature__=signature, rule=rule)
    return build


def _wrap_function(wrapper: type[Wrapper]) -> Callable[..., RuleOptimizer]:
    keywords = inspect.signature(wrapper).parameters

    def apply(optimizer: RuleOptimizer, *args: Any, **kwargs: Any) -> RuleOptimizer:
        for keyword in kwargs.keys() - keywords.keys():
            raise TypeError(unknown_name(f"{wrapper.name} keyword", keyword, keywords))
        return wrap(optimizer, wrapper(*args, **kwargs))

    own = inspect.signature(apply)
    signature = own.replace(parameters=[own.parameters["optimizer"], *keywords.values()])
    apply.__name__ = apply.__qualname__ = wrapper.name
    apply.__module__, apply.__doc__ = wrapper.__module__, inspect.getdoc(wrapper)
    vars(apply).update(__signature__=signature, wrapper=wrapper)
    return apply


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
        for part in optimizer.parts:
            if isinstance(part, Rule) and overrides_method(part, Rule, "evaluation_weight"):
                raise InputError(
                    f"{part.name} keeps its own average of the weights; drop {wrapper.name}."
                )
    wrappers = list(optimizer.wrappers)
    place = len(wrappers)
    while place and 0 <= _fixed_rank(wrapper) < _fixed_rank(wrappers[place - 1]):
        place -= 1
    wrappers.insert(place, wrapper)
    return RuleOptimizer(optimizer.rule, wrappers)


def _fixed_rank(wrapper: Wrapper) -> int:
    """Returns a wrapper's place among those that have a fixed order, or -1 for any other."""
    is_fixed = is_built_in(type(wrapper)) and wrapper.name in wrapper_order.FIXED
    return wrapper_order.FIXED.index(wrapper.name) if is_fixed else -1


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
    own = {key: value for key, value in config.items() if key in own_keys}
    rest = {key: value for key, value in config.items() if key not in ("optimizer", *own)}
    wrappers, unknown = wrapper_config.read(rest, find_wrapper)
    optimizer = RuleOptimizer(configs.construct(rule, rule.name, {**own, **unknown}))
    for wrapper, keywords in wrappers.items():
        if issubclass(wrapper, Split) and "otherwise" in keywords:
            if not isinstance(other := keywords["otherwise"], Mapping):
                raise InputError('`otherwise` takes a table, as in otherwise.optimizer = "adamw".')
            with errors_in("partition.otherwise"):
                keywords = {**keywords, "otherwise": build_other(other)}
        optimizer = wrap(optimizer, configs.construct(wrapper, wrapper.name, keywords))
    return optimizer
