"""What the author of an optimizer writes: declarations, and the maths for one tensor."""

import copy
import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import tensorflow as tf
from typing_extensions import dataclass_transform

from federated_opt.core import hparams, masks

# Values by attribute: the slots of one tensor, or the coefficients of one step.
Namespace: TypeAlias = types.SimpleNamespace

_Part = TypeVar("_Part", bound="Part")


class Time(NamedTuple):
    """Two float64 counters.

    Attributes:
        step: The step being taken: 1, 2, ... Bias corrections use it.
        clock: What schedules follow, from 0: the steps already taken or, for clients that count
            rounds, the rounds already run.
    """

    step: tf.Tensor
    clock: tf.Tensor


@dataclass_transform(frozen_default=True)
class _Declarative:
    """Makes every subclass a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


class Part(_Declarative):
    """What rules and wrappers share.

    Fields made with `hparam` live in the state; other fields are options, fixed when the
    optimizer is built. In the methods below, `self.beta_1` and the like are scalar tensors that
    hold the current step's value.

    Attributes:
        name: The name in builders, configs and experiment files.
        elementwise: Whether each element's update ignores the others and the tensor's shape.
            Declaring it only makes tracing quicker.
        compilable: Set it to false if the maths uses an operation that XLA lacks.
    """

    name: ClassVar[str]
    elementwise: ClassVar[bool] = False
    compilable: ClassVar[bool] = True

    def slots(self) -> Sequence[str]:
        """Returns the names of the tensors kept for each weight. Options may decide them."""
        return ()

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of a slot for a weight of this shape."""
        return shape

    def start(self, weight: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """Returns the slots that do not start at zero, given the weight before the first step."""
        return {}

    def coefficients(self, time: Time) -> Mapping[str, tf.Tensor]:
        """Returns scalars that all tensors share. They are computed once a step, in float64."""
        return {}

    def evaluation_weight(self, weight: tf.Tensor, slots: Namespace) -> tf.Tensor:
        """Returns the weight to evaluate and deploy, if it is not the one being trained."""
        return weight

    @classmethod
    def declarations(cls) -> dict[str, hparams.Hparam]:
        """Returns the declared hyperparameters, in the order of the builder's arguments."""
        fields = sorted(dataclasses.fields(cls), key=lambda field: bool(field.kw_only))
        return {f.name: f.metadata["hparam"] for f in fields if "hparam" in f.metadata}


class Rule(Part):
    """An update rule. Subclass it, and pass the class to `register` to get a builder.

    Attributes:
        roles: Where the rule is meant to run.
        source: Where the rule was published.
        differences: How it differs from its namesakes in other libraries.
    """

    roles: ClassVar[tuple[str, ...]] = ("client", "server")
    source: ClassVar[str] = ""
    differences: ClassVar[str] = ""

    _: dataclasses.KW_ONLY
    clipnorm: hparams.Value = hparams.hparam(None, hparams.POSITIVE)
    clipvalue: hparams.Value = hparams.hparam(None, hparams.POSITIVE)
    global_clipnorm: hparams.Value = hparams.hparam(None, hparams.POSITIVE)
    weight_decay_mask: masks.Mask = dataclasses.field(default=None, metadata={"mask": True})

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        """Returns the new weight, and assigns new values to the attributes of `slots`.

        Args:
            weight: One dense tensor, float32 or float64.
            gradient: Its gradient: dense, clipped and of the same dtype.
            slots: This tensor's slots, by name.
            c: What `coefficients` returned, in the dtype of `weight`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")


class Wrapper(Part):
    """Work done around any rule, with its hyperparameters and slots in the same flat state.

    Attributes:
        per_round: Whether `start` runs again each round for a client that keeps its state.
    """

    per_round: ClassVar[bool] = False

    def skips(self, weights: Sequence[tf.Tensor]) -> Sequence[bool]:
        """Returns, for each weight, whether to leave it out of the step."""
        return [False] * len(weights)

    def before(self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace) -> tf.Tensor:
        """Returns the gradient that the rule should see."""
        return gradient

    def after(self, weight: tf.Tensor, slots: Namespace, c: Namespace) -> tf.Tensor:
        """Returns the final weight, given the rule's. It may assign to `slots`."""
        return weight


def bind(part: _Part, values: Mapping[str, Any]) -> _Part:
    """Returns a copy of `part` in which the fields named in `values` are replaced, unchecked."""
    bound = copy.copy(part)
    vars(bound).update({name: values[name] for name in vars(part) if name in values})
    return bound


def mask_fields(part: Part) -> list[str]:
    """Returns the names of the fields that hold a mask."""
    return [field.name for field in dataclasses.fields(part) if "mask" in field.metadata]
