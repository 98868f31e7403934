"""AdamP and SGDP."""

import tensorflow as tf

from federated_opt.toolkit import (
    BELOW_ONE,
    FRACTION,
    Namespace,
    Rule,
    Time,
    Value,
    hparam,
    moments,
    projection,
    register,
)


class AdamP(Rule):
    """Adam that does not inflate scale-invariant weights, such as those before a normalization.

        d = (beta_1 * m + (1 - beta_1) * g if nesterov else m) / (sqrt(v / c2) + epsilon)
        d, r = project(d)
        w = w * (1 - learning_rate * weight_decay * r) - learning_rate * d / c1

    `m`, `v`, `c1` and `c2` are Adam's. If in every channel `|cos(g, w)| < delta / sqrt(k)`, for
    channels of `k` elements, `project` removes from each the part of `d` along `w`, and
    `r = wd_ratio`. Failing that, it tries the whole tensor as one channel. Otherwise, and for
    vectors, it returns `(d, 1)`.

    `channel_axis=-1` suits Keras kernels, and 0 PyTorch's layout. Tune it as you would AdamW.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.
        delta: How near to orthogonal gradient and weight must be for the projection.
        wd_ratio: Scales the weight decay of a tensor that is projected.
        nesterov: Whether to step along the momentum as it will be one step later.
        channel_axis: The axis that counts a kernel's output channels.

    References:
        Heo et al., AdamP: Slowing Down the Slowdown for Momentum Optimizers on Scale-invariant
        Weights, https://arxiv.org/abs/2006.08217

    Example:
        >>> client = fo.build_adamp(1e-3, weight_decay=1e-2, nesterov=True)
    """

    name = "adamp"
    source = "`adamp.AdamP` (Heo et al.)"
    differences = "The source has channels on axis 0 only."

    learning_rate: Value = hparam(1e-3, client=(1e-4, 1e-1), server=(1e-3, 3e-1))
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-8, server=(1e-8, 1e-2))
    weight_decay: Value = hparam(0.0, client=(1e-4, 1e-1), server=(1e-4, 1e-1))
    delta: Value = hparam(0.1)
    wd_ratio: Value = hparam(0.1)
    nesterov: bool = False
    channel_axis: int = -1

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return moments.bias_corrected(time, self.beta_1, self.beta_2, self.epsilon)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        moments.update_moments(slots, gradient, self.beta_1, self.beta_2)
        momentum = slots.accumulator
        if self.nesterov:
            momentum = moments.decayed(momentum, gradient, self.beta_1)
        direction = moments.divide(momentum, tf.sqrt(slots.preconditioner) + c.offset)
        direction, ratio = projection.project(direction, weight, gradient, self)
        shrink = 1 - self.learning_rate * self.weight_decay * ratio
        return shrink * weight - self.learning_rate * c.correction * direction


class SGDP(Rule):
    """Momentum SGD with the projection of `build_adamp`.

        m = momentum * m + (1 - dampening) * g
        d, r = project(g + momentum * m if nesterov else m)
        m = d                                                 (unless nesterov)
        w = w * (1 - learning_rate * weight_decay * r / (1 - momentum)) - learning_rate * d

    Args:
        learning_rate: Scales each step.
        momentum: The share of `m` that each step keeps.
        dampening: The share of each gradient that `m` leaves out.
        weight_decay: Shrinks the weights by this times the rate, over `1 - momentum`.
        nesterov: Whether to step along the momentum as it will be one step later.
        epsilon: Keeps the projection's norms away from zero.
        delta: How near to orthogonal gradient and weight must be for the projection.
        wd_ratio: Scales the weight decay of a tensor that is projected.
        channel_axis: The axis that counts a kernel's output channels.

    References:
        Heo et al., AdamP: Slowing Down the Slowdown for Momentum Optimizers on Scale-invariant
        Weights, https://arxiv.org/abs/2006.08217

    Example:
        >>> client = fo.build_sgdp(0.05, momentum=0.9, nesterov=True)
    """

    name = "sgdp"
    source = "`adamp.SGDP` (Heo et al.)"
    differences = "The source has channels on axis 0 only."

    learning_rate: Value = hparam(
        client=(5e-3, 0.5), server=(0.1, 10.0), role_defaults={"client": 0.05, "server": 1.0}
    )
    momentum: Value = hparam(0.0, BELOW_ONE, server=(0.0, 0.95))
    dampening: Value = hparam(0.0, FRACTION)
    weight_decay: Value = hparam(0.0)
    nesterov: bool = False
    epsilon: Value = hparam(1e-8)
    delta: Value = hparam(0.1)
    wd_ratio: Value = hparam(0.1)
    channel_axis: int = -1

    def slots(self) -> tuple[str, ...]:
        return ("accumulator",)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.accumulator = self.momentum * slots.accumulator + (1 - self.dampening) * gradient
        ahead = gradient + self.momentum * slots.accumulator if self.nesterov else slots.accumulator
        direction, ratio = projection.project(ahead, weight, gradient, self)
        if not self.nesterov:
            slots.accumulator = direction
        shrink = 1 - self.learning_rate * self.weight_decay * ratio / (1 - self.momentum)
        return shrink * weight - self.learning_rate * direction


build_adamp = register(AdamP)
build_sgdp = register(SGDP)
