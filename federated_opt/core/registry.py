"""Registers declared classes, and builds optimizers from their names and configs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

from federated_opt.core import config as configs
from federated_opt.core.errors import InputError, unknown_name
from federated_opt.core.round_part import RoundPart
from federated_opt.core.rule import RULES, OptimizerPart, Rule, Wrapper
from federated_opt.core.rule_optimizer import RuleOptimizer

_Arguments = ParamSpec("_Arguments")
_RoundPart = TypeVar("_RoundPart", bound=RoundPart)

# In the order in which they apply, whichever order the user wraps in.
WRAPPERS: dict[str, type[Wrapper]] = {}

_SHARED_DOC = """

Every hyperparameter takes a number, a schedule or a function. Every builder also takes:
    clipvalue: Clips each element of the gradient to this magnitude.
    clipnorm: Clips each tensor's gradient to this norm.
    global_clipnorm: Clips all gradients together to this norm.
    weight_decay_mask: The tensors that decay, where the rule has weight decay: "matrices",
        "vectors", one boolean per tensor, or a function of a `tf.TensorSpec`.
"""


@overload
def register(declared: type[_RoundPart]) -> type[_RoundPart]: ...
@overload
def register(declared: Callable[_Arguments, Rule]) -> Callable[_Arguments, RuleOptimizer]: ...
def register(declared: Any) -> Any:
    """Makes a subclass of `Rule`, `Algorithm` or `Aggregator` known by its `name`.

    Names ignore letter case. Your class replaces any that had its name, a built-in one included,
    which is then called `federated_opt:NAME`.

    Args:
        declared: The class. Its fields are its keywords.

    Returns:
        For a rule, its builder. Otherwise the class itself.

    Raises:
        InputError: If it is no such class, or a rule has no name of its own.
    """
    if not (isinstance(declared, type) and issubclass(declared, Rule | RoundPart)):
        raise InputError(
            f"`register` takes a subclass of Rule, Algorithm or Aggregator, not {declared!r}."
        )
    if issubclass(declared, RoundPart):
        declared.registry.add(declared)
        return declared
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


def wrap(optimizer: RuleOptimizer, wrapper: Wrapper) -> RuleOptimizer:
    """Returns `optimizer` with one more wrapper."""
    if not isinstance(optimizer, RuleOptimizer):
        raise TypeError(f"{wrapper.name} wraps an optimizer of federated_opt, not {optimizer!r}.")
    rule, wrappers = optimizer.rule, optimizer.wrappers
    if any(other.name == wrapper.name for other in wrappers):
        raise InputError(f"This optimizer already has {wrapper.name}; apply it once.")
    has_own_average = type(rule).evaluation_weight is not OptimizerPart.evaluation_weight
    if has_own_average and type(wrapper).after is not Wrapper.after:
        raise InputError(f"{rule.name} keeps its own average of the weights; drop {wrapper.name}.")
    order = list(WRAPPERS)
    return RuleOptimizer(rule, sorted([*wrappers, wrapper], key=lambda w: order.index(w.name)))


def from_config(config: Mapping[str, Any]) -> RuleOptimizer:
    """Builds the optimizer that `get_config` described.

    Args:
        config: `optimizer` names the rule. Its keywords stand beside it, and each wrapper has a
            table of its own.

    Raises:
        InputError: For an unknown name or a value out of range.
    """
    return build_from(RULES.find(config.get("optimizer")), config)


def build_from(rule: type[Rule], config: Mapping[str, Any]) -> RuleOptimizer:
    """Like `from_config`, for a rule that is already chosen."""
    keywords = {k: v for k, v in config.items() if k != "optimizer" and k not in WRAPPERS}
    optimizer = RuleOptimizer(configs.construct(rule, rule.name, keywords))
    for name, wrapper in WRAPPERS.items():
        if name in config:
            if not isinstance(config[name], Mapping):
                keyword = next(iter(inspect.signature(wrapper).parameters))
                raise InputError(f"`{name}` takes a table, as in {name}.{keyword} = ...")
            optimizer = wrap(optimizer, configs.construct(wrapper, name, config[name]))
    return optimizer
