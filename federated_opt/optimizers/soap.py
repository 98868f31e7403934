"""SOAP."""

import tensorflow as tf

from federated_opt.toolkit import (
    BELOW_ONE,
    COUNT,
    Namespace,
    Range,
    Rule,
    Time,
    Value,
    hparam,
    moments,
    register,
)

# A square matrix for some axes of a tensor.
_ByAxis = dict[int, tf.Tensor]


class Soap(Rule):
    """AdamW in the eigenbasis of Shampoo's preconditioner.

    In a tensor of rank 2 or more, each axis `i` has a covariance `C_i` and a basis `Q_i`. `G_i` is
    `g` with a row for each index of that axis, and `rotate` applies every `Q_i.T`. The first step
    only sets `C_i`, and `Q_i` to its eigenvectors. After that, with `n = t - 1`:

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * rotate(g)**2
        d = sqrt(1 - beta_2**n) / (1 - beta_1**n) * unrotate(rotate(m) / (sqrt(v) + epsilon))
        w = (w - learning_rate * d) * (1 - learning_rate * weight_decay)
        C_i = beta_2 * C_i + (1 - beta_2) * G_i @ G_i.T
        Q_i = the Q of qr(C_i @ Q_i)                          (every precondition_frequency steps)

    Before that last line, the columns of `Q_i` are sorted by their variance, and `v` with them.

    An axis of length `k` adds `2 * k**2` numbers to the state. A client starts anew each round,
    so it pays for the eigenvectors each time, and one that takes a single step never trains.
    Rounding steers it where eigenvalues repeat, as in a matrix that is far from square, or where
    the first two gradients are equal. Two libraries, engines or machines then train equally well,
    but to different weights.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` and of the covariances that each step keeps.
        epsilon: Keeps the denominator away from zero.
        weight_decay: Shrinks the weights by this times the rate.
        precondition_frequency: The number of steps between two renewals of the bases.
        max_precondition_dimension: The longest axis that is rotated.

    References:
        Vyas et al., SOAP: Improving and Stabilizing Shampoo using Adam,
        https://arxiv.org/abs/2409.11321

    Example:
        >>> server = fo.build_soap(0.03, precondition_frequency=5)
    """

    name = "soap"
    source = "The authors' `soap.py`"
    differences = "The source can also merge axes and rotate vectors; by default it does neither."
    compilable = False

    learning_rate: Value = hparam(3e-3, client=(3e-4, 3e-1), server=(1e-3, 1.0))
    beta_1: Value = hparam(0.95, BELOW_ONE)
    beta_2: Value = hparam(0.95, BELOW_ONE)
    epsilon: Value = hparam(1e-8)
    weight_decay: Value = hparam(0.01)
    precondition_frequency: Value = hparam(10, COUNT)
    max_precondition_dimension: int = 10_000

    def __post_init__(self) -> None:
        Range(integer=True).check("max_precondition_dimension", self.max_precondition_dimension)

    def slots(self) -> tuple[str, ...]:
        return (*moments.moment_slots(), "covariances", "bases")

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if name in moments.moment_slots():
            return shape
        # A slot is one tensor for each weight, so it holds the axes' matrices end to end.
        return (sum(length**2 for length in self._lengths(shape).values()),)

    def idle_steps(self) -> int:
        return 1

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        moves, n = moments.after_first_step(time), time.step - 1
        correction = moments.divide(tf.sqrt(1 - self.beta_2**n), 1 - self.beta_1**n)
        return {
            "moves": moves,
            "refreshes": tf.cast(tf.equal(n % self.precondition_frequency, 0), tf.float64),
            "step_size": self.learning_rate * correction,
            "shrink": 1 - moves * self.learning_rate * self.weight_decay,
        }

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        lengths = self._lengths(tuple(weight.shape))
        bases = _unpack(slots.bases, lengths)
        slots.accumulator = moments.decayed(slots.accumulator, c.moves * gradient, self.beta_1)
        squared = c.moves * tf.square(_rotate(gradient, bases))
        slots.preconditioner = moments.decayed(slots.preconditioner, squared, self.beta_2)
        direction = moments.divide(
            _rotate(slots.accumulator, bases), tf.sqrt(slots.preconditioner) + self.epsilon
        )
        direction = _rotate(direction, {axis: tf.transpose(q) for axis, q in bases.items()})
        if lengths:
            grams = {axis: _gram(gradient, axis) for axis in lengths}
            slots.covariances = moments.decayed(slots.covariances, _pack(grams), self.beta_2)
            _renew_bases_if_due(slots, lengths, c)
        return c.shrink * (weight - c.step_size * direction)

    def _lengths(self, shape: tuple[int, ...]) -> dict[int, int]:
        """Returns the length of each axis that is rotated."""
        if len(shape) < 2 or 0 in shape:
            return {}
        return {axis: n for axis, n in enumerate(shape) if n <= self.max_precondition_dimension}


def _renew_bases_if_due(slots: Namespace, lengths: dict[int, int], c: Namespace) -> None:
    def covariances() -> _ByAxis:
        # The solver raises on NaN, but a run that diverges must end in the usual way.
        stored = slots.covariances
        return _unpack(tf.where(tf.math.is_finite(stored), stored, tf.zeros_like(stored)), lengths)

    def first() -> tuple[tf.Tensor, tf.Tensor]:
        bases = {axis: tf.linalg.eigh(matrix)[1] for axis, matrix in covariances().items()}
        return _pack({axis: tf.reverse(q, [1]) for axis, q in bases.items()}), slots.preconditioner

    def refreshed() -> tuple[tf.Tensor, tf.Tensor]:
        bases, second_moment = _unpack(slots.bases, lengths), slots.preconditioner
        for axis, covariance in covariances().items():
            product = covariance @ bases[axis]
            order = tf.math.top_k(tf.reduce_sum(bases[axis] * product, 0), lengths[axis]).indices
            second_moment = tf.gather(second_moment, order, axis=axis)
            bases[axis] = tf.linalg.qr(tf.gather(product, order, axis=1))[0]
        return _pack(bases), second_moment

    slots.bases, slots.preconditioner = tf.cond(
        c.refreshes > 0,
        lambda: tf.cond(c.moves > 0, refreshed, first),
        lambda: (slots.bases, slots.preconditioner),
    )


def _rotate(tensor: tf.Tensor, bases: _ByAxis) -> tf.Tensor:
    for axis, basis in bases.items():
        order = list(range(tensor.shape.rank - 1))
        order.insert(axis, len(order))
        tensor = tf.transpose(tf.tensordot(tensor, basis, [[axis], [0]]), order)
    return tensor


def _gram(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    others = [other for other in range(tensor.shape.rank) if other != axis]
    return tf.tensordot(tensor, tensor, [others, others])


def _pack(matrices: _ByAxis) -> tf.Tensor:
    return tf.concat([tf.reshape(matrix, [-1]) for matrix in matrices.values()], 0)


def _unpack(slot: tf.Tensor, lengths: dict[int, int]) -> _ByAxis:
    pieces = tf.split(slot, [n * n for n in lengths.values()]) if lengths else []
    return {
        axis: tf.reshape(piece, [n, n])
        for (axis, n), piece in zip(lengths.items(), pieces, strict=True)
    }


build_soap = register(Soap)
