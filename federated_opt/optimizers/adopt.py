"""ADOPT."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class Adopt(Rule):
    """Adam that normalizes by the previous second moment, before it takes the momentum.

    The first step only sets `v = g**2`. After that:

        d = g / max(sqrt(v), epsilon)
        d = clip(d, -(t - 1)**0.25, (t - 1)**0.25)            (use_clipping only)
        m = beta_1 * m + (1 - beta_1) * d
        v = beta_2 * v + (1 - beta_2) * g**2
        w = w - learning_rate * m

    A client starts anew each round, so one that takes a single step never trains, unless it keeps
    its state.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        use_clipping: Whether to bound `d`, which steadies the early steps.

    References:
        Taniguchi et al., ADOPT: Modified Adam Can Converge with Any beta2 with the Optimal Rate,
        https://arxiv.org/abs/2411.02853

    Example:
        >>> server = fo.build_adopt(0.02)
    """

    name = "adopt"
    source = "`optax.contrib.adopt`"
    differences = "`pytorch-optimizer` clips at `t**0.25`."
    elementwise = True

    learning_rate: Value = hparam(
        client=(3e-4, 1e-1), server=(1e-3, 3e-1), role_defaults={"client": 3e-3, "server": 1e-2}
    )
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.9999, BELOW_ONE)
    epsilon: Value = hparam(1e-6)
    use_clipping: bool = True

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def idle_steps(self) -> int:
        return 1

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        moves = moments.after_first_step(time)
        return {
            "new_momentum": moves * (1 - self.beta_1),
            "beta_2": moves * self.beta_2,
            "limit": (time.step - 1) ** 0.25,
        }

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        scale = tf.maximum(tf.sqrt(slots.preconditioner), self.epsilon)
        direction = moments.divide(gradient, scale)
        if self.use_clipping:
            direction = tf.maximum(tf.minimum(direction, c.limit), -c.limit)
        slots.accumulator = self.beta_1 * slots.accumulator + c.new_momentum * direction
        slots.preconditioner = moments.decayed(slots.preconditioner, tf.square(gradient), c.beta_2)
        return weight - self.learning_rate * slots.accumulator


build_adopt = register(Adopt)
