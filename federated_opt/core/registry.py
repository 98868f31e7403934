"""Rules and wrappers by name: builders, configs and experiment files all start here."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, cast

from federated_opt.core import config as configs
from federated_opt.core import rule_optimizer
from federated_opt.core.errors import InputError, check_names, unknown_name
from federated_opt.core.rule import Part, Rule, Wrapper

_Arguments = ParamSpec("_Arguments")

RULES: dict[str, type[Rule]] = {}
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


def register(
    rule: Callable[_Arguments, Rule],
) -> Callable[_Arguments, rule_optimizer.RuleOptimizer]:
    """Makes a `Rule` subclass known by its `name`, and returns its builder.

    Args:
        rule: The class. Its fields are the builder's arguments.

    Raises:
        InputError: If the class has no name of its own, or another rule has taken it.
    """
    rule_class = cast(type[Rule], rule)
    if "name" not in vars(rule_class):
        raise InputError(f'{rule_class.__name__} needs a class attribute such as name = "mine".')
    known = RULES.get(rule_class.name, rule_class)
    # Defining the same class again, as a notebook does, replaces it.
    if (known.__module__, known.__name__) != (rule_class.__module__, rule_class.__name__):
        raise InputError(f"The name {rule_class.name!r} belongs to {known}; choose another.")
    RULES[rule_class.name] = rule_class
    signature = inspect.signature(rule).replace(return_annotation=rule_optimizer.RuleOptimizer)

    def build(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> rule_optimizer.RuleOptimizer:
        for keyword in kwargs.keys() - signature.parameters.keys():
            raise TypeError(
                unknown_name(f"{rule_class.name} keyword", keyword, signature.parameters)
            )
        return rule_optimizer.RuleOptimizer(rule(*args, **kwargs))

    build.__name__ = build.__qualname__ = f"build_{rule_class.name}"
    build.__module__ = rule_class.__module__
    build.__doc__ = (inspect.getdoc(rule) or "") + _SHARED_DOC
    vars(build).update(__signature__=signature, rule=rule_class)
    return build


def wrap(optimizer: rule_optimizer.RuleOptimizer, wrapper: Wrapper) -> rule_optimizer.RuleOptimizer:
    """Returns `optimizer` with one more wrapper."""
    if not isinstance(optimizer, rule_optimizer.RuleOptimizer):
        raise TypeError(f"{wrapper.name} wraps an optimizer of federated_opt, not {optimizer!r}.")
    rule, wrappers = rule_optimizer.parts_of(optimizer)
    if any(other.name == wrapper.name for other in wrappers):
        raise InputError(f"This optimizer already has {wrapper.name}; apply it once.")
    has_own_average = type(rule).evaluation_weight is not Part.evaluation_weight
    if has_own_average and type(wrapper).after is not Wrapper.after:
        raise InputError(f"{rule.name} keeps its own average of the weights; drop {wrapper.name}.")
    order = list(WRAPPERS)
    return rule_optimizer.RuleOptimizer(
        rule, sorted([*wrappers, wrapper], key=lambda w: order.index(w.name))
    )


def from_config(config: Mapping[str, Any]) -> rule_optimizer.RuleOptimizer:
    """Builds the optimizer that `get_config` described.

    Args:
        config: `optimizer` names the rule. Its keywords stand beside it, and each wrapper has a
            table of its own.

    Raises:
        InputError: For an unknown name or a value out of range.
    """
    check_names("optimizer", [config.get("optimizer")], RULES)
    return build_from(RULES[config["optimizer"]], config)


def build_from(rule: type[Rule], config: Mapping[str, Any]) -> rule_optimizer.RuleOptimizer:
    """Like `from_config`, for a rule that is already chosen."""
    keywords = {k: v for k, v in config.items() if k != "optimizer" and k not in WRAPPERS}
    optimizer = rule_optimizer.RuleOptimizer(configs.construct(rule, rule.name, keywords))
    for name, wrapper in WRAPPERS.items():
        if name in config:
            if not isinstance(config[name], Mapping):
                keyword = next(iter(inspect.signature(wrapper).parameters))
                raise InputError(f"`{name}` takes a table, as in {name}.{keyword} = ...")
            optimizer = wrap(optimizer, configs.construct(wrapper, name, config[name]))
    return optimizer
