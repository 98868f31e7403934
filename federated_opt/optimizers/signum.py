"""Signum."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Value, hparam, moments, register


class Signum(Rule):
    """Steps by the sign of the momentum. With `momentum=0` it is signSGD.

        m = momentum * m + (1 - momentum) * g
        w = w - learning_rate * sign(m)

    Every element moves by the full rate, so keep it low, and decay it.

    Args:
        learning_rate: How far each element moves in a step.
        momentum: The share of `m` that each step keeps.

    References:
        Bernstein et al., signSGD: Compressed Optimisation for Non-Convex Problems,
        https://arxiv.org/abs/1802.04434

    Example:
        >>> server = fo.build_signum(fo.schedules.Cosine(0.01, decay_steps=200))
    """

    name = "signum"
    source = "`optax.signum`"
    differences = "Optax calls `momentum` `beta`."
    elementwise = True

    learning_rate: Value = hparam(
        client=(1e-4, 3e-2), server=(3e-4, 1e-1), role_defaults={"client": 1e-3, "server": 3e-3}
    )
    momentum: Value = hparam(0.9, BELOW_ONE)

    def slots(self) -> tuple[str, ...]:
        return ("accumulator",)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.accumulator = moments.decayed(slots.accumulator, gradient, self.momentum)
        return weight - self.learning_rate * tf.sign(slots.accumulator)


build_signum = register(Signum)
