"""What the author of a wrapper writes: work around each tensor's update, or the whole step."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import tensorflow as tf

from federated_opt.core.names import Registry
from federated_opt.core.rule import Namespace, OptimizerPart, Time


class _Inner(Protocol):
    def __call__(
        self,
        gradients: Sequence[tf.Tensor],
        *,
        factors: Mapping[str, Sequence[Any]] | None = None,
        only_if: tf.Tensor | None = None,
        steps_taken: tf.Tensor | None = None,
        keep_state: bool = True,
    ) -> list[tf.Tensor]: ...


@dataclasses.dataclass(frozen=True)
class WrappedStep:
    """One step, as `Wrapper.around` sees it. Weights without a gradient are left out.

    Attributes:
        weights: The tensors, in float32 or float64.
        gradients: One for each of `weights`.
        slots: The wrapper's slots for each of `weights`. Assign to their attributes.
        model_slots: The wrapper's scalars, likewise.
        time: The counters.
        specs: Those of all weights, with a gradient or not, for choosing among them.
        names: Where each of `specs` stands in the structure of the weights; see `toolkit.names`.
        positions: Where each of `weights` stands in `specs`.
        inner_hparams: The names of the wrapped rule's hyperparameters.
        inner: `inner(gradients, *, factors=None, only_if=None, steps_taken=None, keep_state=True)`
            lets the wrapped optimizer step on the given gradients, and returns the new weights.
            `factors` multiplies hyperparameters of the rule, by a number for each of `weights`.
            Nothing changes unless `only_if` is true. `steps_taken` replaces the count that bias
            corrections and schedules follow. `keep_state=False` discards the new slots.
    """

    weights: Sequence[tf.Tensor]
    gradients: Sequence[tf.Tensor]
    slots: Sequence[Namespace]
    model_slots: Namespace
    time: Time
    specs: Sequence[tf.TensorSpec]
    names: Sequence[str]
    positions: Sequence[int]
    inner_hparams: Collection[str]
    inner: _Inner


class Wrapper(OptimizerPart):
    """Work around any optimizer. Subclass it, and pass the class to `register` to get a function.

    Its hyperparameters and slots join the optimizer's flat state. A gradient passes through
    `before` from the outermost wrapper inwards, and the new weight through `after` outwards.

    Attributes:
        per_round: Whether `start` runs again each round for a client that keeps its state.
        precedes_clipping: Whether the rule's clipping applies to what this wrapper passes on.
            Otherwise the wrapper sees clipped gradients.
        changes_weights: Whether `around` alters the weights that the wrapped optimizer returns.
    """

    per_round: ClassVar[bool] = False
    precedes_clipping: ClassVar[bool] = False
    changes_weights: ClassVar[bool] = False

    def skips(self, weights: Sequence[tf.Tensor]) -> Sequence[bool]:
        """Returns, for each weight, whether to leave it out of the step."""
        return [False] * len(weights)

    def before(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        """Returns the gradient to pass on. The arguments are those of `Rule.update`."""
        return gradient

    def after(
        self, weight: tf.Tensor, new_weight: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        """Returns the final weight, given the old one and the wrapped optimizer's new one."""
        return new_weight

    def around(self, step: WrappedStep) -> Sequence[tf.Tensor]:
        """Returns the new weights, for a wrapper that needs all tensors or steers the step."""
        return step.inner(step.gradients)

    def steps_per_update(self) -> Any:
        """Returns in how many of its own steps the wrapped optimizer takes one."""
        return 1


WRAPPERS = Registry[Wrapper]("wrapper")
