"""Cautious optimizers."""

import tensorflow as tf

from federated_opt.toolkit import WrappedStep, Wrapper, register

_SMALLEST_SHARE = 1e-3


class Cautious(Wrapper):
    """Moves only the elements whose step agrees in sign with their gradient, and those further.

        keep = (u * g > 0)
        w = w - u * keep / max(mean(keep), 1e-3)

    `u` is the wrapped optimizer's step for one tensor, with `weight_decay` at 0. What the decay
    adds to the real step applies to every element. The slots advance as without this wrapper.

    Args:
        optimizer: Any optimizer of this package.

    References:
        Liang et al., Cautious Optimizers: Improving Training with One Line of Code,
        https://arxiv.org/abs/2411.16085

    Example:
        >>> client = fo.cautious(fo.build_adamw(1e-3))
    """

    name = "cautious"
    changes_weights = True

    def around(self, step: WrappedStep) -> list[tf.Tensor]:
        without_decay = None
        if "weight_decay" in step.inner_hparams:
            no_decay = {"weight_decay": [0] * len(step.weights)}
            without_decay = step.inner(step.gradients, factors=no_decay, keep_state=False)
        stepped = step.inner(step.gradients)

        weights = []
        for weight, gradient, new, undecayed in zip(
            step.weights, step.gradients, stepped, without_decay or stepped, strict=True
        ):
            update = weight - undecayed
            # The product of two tiny numbers could underflow, which that of their signs cannot.
            keep = tf.cast(tf.sign(update) * tf.sign(gradient) > 0, weight.dtype)
            share = tf.maximum(tf.reduce_mean(keep), _SMALLEST_SHARE)
            weights.append(weight - update * keep / share + (new - undecayed))
        return weights


cautious = register(Cautious)
