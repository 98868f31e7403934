"""NovoGrad."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class NovoGrad(Rule):
    """Momentum on gradients that are normalized by one second moment for each tensor.

        v = norm(g)**2 if t == 1 else beta_2 * v + (1 - beta_2) * norm(g)**2
        m = beta_1 * m + g / (sqrt(v) + epsilon) + weight_decay * w
        w = w - learning_rate * m

    The rate is the length of a whole tensor's first step, so good values are higher than Adam's.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Adds this multiple of the weights to the normalized gradient.

    References:
        Ginsburg et al., Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training
        of Deep Networks, https://arxiv.org/abs/1905.11286

    Example:
        >>> server = fo.build_novograd(0.1)
    """

    name = "novograd"
    source = "`optax.novograd`"
    differences = "`pytorch-optimizer` defaults the betas to 0.95 and 0.98."

    learning_rate: Value = hparam(
        client=(1e-3, 1.0), server=(1e-3, 1.0), role_defaults={"client": 3e-2, "server": 3e-2}
    )
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.25, BELOW_ONE)
    epsilon: Value = hparam(1e-6)
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return () if name == "preconditioner" else shape

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return {"beta_2": self.beta_2 * moments.after_first_step(time)}

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        squared_norm = tf.reduce_sum(tf.square(gradient))
        slots.preconditioner = moments.decayed(slots.preconditioner, squared_norm, c.beta_2)
        direction = moments.divide(gradient, tf.sqrt(slots.preconditioner) + self.epsilon)
        slots.accumulator = self.beta_1 * slots.accumulator + direction + self.weight_decay * weight
        return weight - self.learning_rate * slots.accumulator


build_novograd = register(NovoGrad)
