"""A learning rate for each tensor."""

from typing import Any

import tensorflow as tf

from federated_opt.toolkit import NONNEGATIVE, InputError, WrappedStep, Wrapper, names, register


class _Factors(tuple[Any, ...]):
    """A number per tensor, and their places in the structure that they came in."""

    names: list[str]


class ScaleRate(Wrapper):
    """Multiplies `learning_rate` by a factor for each tensor.

    A tensor steps as if the optimizer had been built with its rate, so decoupled weight decay
    shrinks with the factor. A schedule or `set_hparams` moves all rates together. To keep a
    tensor as it is under any rule, use `freeze` and not a factor of 0.

    Args:
        optimizer: Any optimizer of this package.
        factors: A number per tensor, in a list or in the structure of the weights, or a function
            from a `tf.TensorSpec` to a number.

    Example:
        >>> slow_first_layer = fo.scale_rate(fo.build_adamw(1e-3), [0.1, 0.1, 1, 1])
    """

    name = "scale_rate"

    factors: Any

    def __post_init__(self) -> None:
        if callable(self.factors) or isinstance(self.factors, _Factors):
            return
        factors = self.factors.tolist() if hasattr(self.factors, "tolist") else self.factors
        if not tf.nest.is_nested(factors):
            raise InputError(
                "`factors` must be a number per tensor or a function of a `tf.TensorSpec`, found "
                f"{factors!r}."
            )
        vars(self)["factors"] = _Factors(map(_checked, tf.nest.flatten(factors)))
        self.factors.names = names(factors)

    def around(self, step: WrappedStep) -> list[tf.Tensor]:
        factors = self.factors
        if callable(factors):
            factors = [_checked(factors(spec)) for spec in step.specs]
        if len(factors) != len(step.specs):
            raise InputError(
                f"`factors` has {len(factors)} entries but there are {len(step.specs)} weight "
                "tensors. Give one number per trainable tensor. Inside a partition, only that "
                "side's count."
            )
        given = getattr(factors, "names", [])
        if given not in ([], names(list(factors)), step.names):
            raise InputError(
                f"`factors` has the entries {given}, but the weights have {step.names}. Give it "
                "their structure, or make it a list."
            )
        own = [factors[position] for position in step.positions]
        return step.inner(step.gradients, factors={"learning_rate": own})


def _checked(factor: Any) -> Any:
    return NONNEGATIVE.check("factors", factor)


scale_rate = register(ScaleRate)
