"""AdEMAMix."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Time, Value, hparam, moments, register


class AdEMAMix(Rule):
    """AdamW with a second, very slow momentum added to the first.

        s = beta_3 * s + (1 - beta_3) * g
        w = w - learning_rate * ((m / c1 + alpha * s) / (sqrt(v / c2) + epsilon) + weight_decay * w)

    `m`, `v`, `c1` and `c2` are Adam's. `s` fills over `1 / (1 - beta_3)` steps, and until then
    this is nearly AdamW: for a few hundred rounds, lower `beta_3`. The paper warms `alpha` and
    `beta_3` up, which schedules can do here.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        beta_3: The share of `s` that each step keeps.
        alpha: The weight of the slow momentum.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.

    References:
        Pagliardini et al., The AdEMAMix Optimizer: Better, Faster, Older,
        https://arxiv.org/abs/2409.03137

    Example:
        >>> server = fo.build_ademamix(0.01, beta_3=0.99)
    """

    name = "ademamix"
    source = "`optax.contrib.ademamix`"
    elementwise = True

    learning_rate: Value = hparam(
        client=(1e-4, 1e-1), server=(1e-3, 3e-1), role_defaults={"client": 1e-3, "server": 1e-2}
    )
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    beta_3: Value = hparam(0.9999, BELOW_ONE)
    alpha: Value = hparam(5.0)
    epsilon: Value = hparam(1e-8, server=(1e-8, 1e-2))
    weight_decay: Value = hparam(0.0)

    def slots(self) -> tuple[str, ...]:
        return (*moments.moment_slots(), "slow_accumulator")

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        root_c2 = tf.sqrt(1 - self.beta_2**time.step)
        rate = self.learning_rate * root_c2
        return {
            "of_fast": rate / (1 - self.beta_1**time.step),
            "of_slow": rate * self.alpha,
            "offset": self.epsilon * root_c2,
            "shrink": 1 - self.learning_rate * self.weight_decay,
        }

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        moments.update_moments(slots, gradient, self.beta_1, self.beta_2)
        slots.slow_accumulator = moments.decayed(slots.slow_accumulator, gradient, self.beta_3)
        mixed = c.of_fast * slots.accumulator + c.of_slow * slots.slow_accumulator
        return c.shrink * weight - moments.divide(mixed, tf.sqrt(slots.preconditioner) + c.offset)


build_ademamix = register(AdEMAMix)
