"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

from collections.abc import Callable

import tensorflow as tf

from federated_opt.rounds.task import Gradient

_FIRST_SCALE = 2.0**15  # As in Keras.


def is_needed(model: tf.keras.Model) -> bool:
    """Returns whether the model, or any layer in it, has the policy `mixed_float16`."""
    is_mixed = model.dtype_policy.name == "mixed_float16"
    return is_mixed or any(map(is_needed, getattr(model, "layers", ())))


class LossScale:
    """A factor on the loss, which halves when the gradient overflows.

    Keras then skips the batch. Here it is repeated, since a client may have only one.
    """

    def __init__(self) -> None:
        self.variable = tf.Variable(_FIRST_SCALE, trainable=False, name="loss_scale")

    def reset(self) -> None:
        """Starts anew, for another client."""
        self.variable.assign(_FIRST_SCALE)

    def without_overflow(
        self, loss: tf.Tensor, gradient: Gradient, repeat: Callable[[], tuple[tf.Tensor, Gradient]]
    ) -> Gradient:
        """Returns the gradient, after as many repeats of its pass as make it finite."""

        def has_overflowed(*parts: tf.Tensor) -> tf.Tensor:
            is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in parts])
            return ~is_finite & tf.math.is_finite(loss) & (self.variable > 1)

        def with_half_the_scale(*_: tf.Tensor) -> list[tf.Tensor]:
            self.variable.assign(self.variable / 2)
            return [part for part in repeat()[1] if part is not None]

        first = [part for part in gradient if part is not None]
        parts = iter(tf.nest.flatten(tf.while_loop(has_overflowed, with_half_the_scale, first)))
        return tuple(None if part is None else next(parts) for part in gradient)
