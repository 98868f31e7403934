"""Muon."""

import math

import tensorflow as tf

from federated_opt.toolkit import (
    BELOW_ONE,
    Namespace,
    Range,
    Rule,
    Time,
    Value,
    hparam,
    moments,
    register,
)

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def _orthogonalize(matrix: tf.Tensor, iterations: int) -> tf.Tensor:
    """Pushes every singular value towards 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(_orthogonalize(tf.transpose(matrix), iterations))
    a, b, c = _NEWTON_SCHULZ
    x = matrix / tf.maximum(moments.norm(matrix), 1e-7)
    for _ in range(iterations):
        gram = tf.matmul(x, x, transpose_b=True)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(Rule):
    """Orthogonalized momentum for matrices, and AdamW for every other tensor.

    For a matrix of shape `(inputs, outputs)`:

        m = momentum * m + (1 - momentum) * g
        o = newton_schulz(momentum * m + (1 - momentum) * g if nesterov else m, ns_steps)
        w = w * (1 - learning_rate * weight_decay)
            - learning_rate * sqrt(max(1, outputs / inputs)) * o

    Biases and convolution kernels take `build_adamw` steps with `beta_1`, `beta_2`, `epsilon` and
    a rate of `learning_rate * adamw_ratio`. Embeddings count as matrices. The iteration costs
    several matrix products, so Muon is much cheaper on the server than on clients.

    Args:
        learning_rate: Scales each step.
        momentum: The share of `m` that each step keeps.
        nesterov: Whether to step along the momentum as it will be one step later.
        weight_decay: Shrinks the weights by this times the rate.
        ns_steps: The number of Newton-Schulz iterations.
        adamw_ratio: The rate of the other tensors, as a multiple of the matrices'.
        beta_1: AdamW's, for the other tensors.
        beta_2: The same.
        epsilon: The same.

    References:
        Jordan et al., Muon: An optimizer for hidden layers in neural networks,
        https://kellerjordan.github.io/posts/muon/

    Example:
        >>> server = fo.build_muon(0.05, momentum=0.9, adamw_ratio=0.1)
    """

    name = "muon"
    source = "`torch.optim.Muon`, with `torch.optim.AdamW`"
    differences = (
        "PyTorch iterates in bfloat16, takes matrices only and defaults the decay to 0.1. Optax "
        "bias-corrects the Nesterov term and uses NAdam for the rest. Keras picks tensors by name."
    )

    learning_rate: Value = hparam(1e-3, client=(1e-3, 1e-1), server=(3e-3, 5e-1))
    momentum: Value = hparam(0.95, BELOW_ONE)
    nesterov: bool = True
    weight_decay: Value = hparam(0.0)
    ns_steps: int = 5
    adamw_ratio: Value = hparam(1.0)
    beta_1: Value = hparam(0.9, BELOW_ONE)
    beta_2: Value = hparam(0.999, BELOW_ONE)
    epsilon: Value = hparam(1e-8)

    def __post_init__(self) -> None:
        Range(1, 100, integer=True).check("ns_steps", self.ns_steps)

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return () if name == "preconditioner" and len(shape) == 2 else shape

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return moments.bias_corrected(time, self.beta_1, self.beta_2, self.epsilon)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        if weight.shape.rank == 2:
            rate = self.learning_rate
            ahead = slots.accumulator = moments.decayed(slots.accumulator, gradient, self.momentum)
            if self.nesterov:
                ahead = moments.decayed(ahead, gradient, self.momentum)
            inputs, outputs = weight.shape
            scale = math.sqrt(max(1, outputs / max(inputs, 1)))
            direction = scale * _orthogonalize(ahead, self.ns_steps)
        else:
            rate = self.learning_rate * self.adamw_ratio
            moments.update_moments(slots, gradient, self.beta_1, self.beta_2)
            denominator = tf.sqrt(slots.preconditioner) + c.offset
            direction = c.correction * moments.divide(slots.accumulator, denominator)
        return (1 - rate * self.weight_decay) * weight - rate * direction


build_muon = register(Muon)
