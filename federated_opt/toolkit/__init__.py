"""Everything that the built-in rules and wrappers import, so that a copy of one works as it is."""

from federated_opt.core import masks
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import (
    BELOW_ONE,
    COUNT,
    FRACTION,
    NONNEGATIVE,
    POSITIVE,
    Value,
    hparam,
)
from federated_opt.core.registry import register
from federated_opt.core.rule import ModelTensor, Namespace, Rule, Time
from federated_opt.core.structures import names
from federated_opt.core.validation import Range
from federated_opt.core.wrapper import WrappedStep, Wrapper
from federated_opt.schedules import CYCLE_LENGTH, one_cycle_factors
from federated_opt.toolkit import moments, projection

__all__ = [
    "BELOW_ONE",
    "COUNT",
    "CYCLE_LENGTH",
    "FRACTION",
    "NONNEGATIVE",
    "POSITIVE",
    "InputError",
    "ModelTensor",
    "Namespace",
    "Range",
    "Rule",
    "Time",
    "Value",
    "WrappedStep",
    "Wrapper",
    "hparam",
    "masks",
    "moments",
    "names",
    "one_cycle_factors",
    "projection",
    "register",
]
