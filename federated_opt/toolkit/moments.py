"""Pieces of maths that several rules share."""

import math

import tensorflow as tf

from federated_opt.core.rule import Namespace, Time

# With `epsilon=0`, a weight that has only seen zero gradients must stay put, not turn NaN.
divide = tf.math.divide_no_nan

_USEFUL_DISTANCE = 1e-2


def decayed(average: tf.Tensor, value: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
    """Returns the next exponential moving average."""
    return decay * average + (1 - decay) * value


def update_moments(
    slots: Namespace, gradient: tf.Tensor, beta_1: tf.Tensor, beta_2: tf.Tensor
) -> None:
    """Advances Adam's two moments, `slots.accumulator` and `slots.preconditioner`."""
    slots.accumulator = decayed(slots.accumulator, gradient, beta_1)
    slots.preconditioner = decayed(slots.preconditioner, tf.square(gradient), beta_2)


def moment_slots(amsgrad: bool = False) -> tuple[str, ...]:
    """Returns the names of Adam's slots."""
    return ("accumulator", "preconditioner") + (("max_preconditioner",) if amsgrad else ())


def second_moment(slots: Namespace, amsgrad: bool) -> tf.Tensor:
    """Returns the second moment or, for AMSGrad, its running maximum, which it advances."""
    if not amsgrad:
        return slots.preconditioner
    slots.max_preconditioner = tf.maximum(slots.max_preconditioner, slots.preconditioner)
    return slots.max_preconditioner


def bias_corrected(
    time: Time, beta_1: tf.Tensor, beta_2: tf.Tensor, epsilon: tf.Tensor, epsilon_hat: bool = False
) -> dict[str, tf.Tensor]:
    """Folds Adam's bias corrections into two scalars.

    `(m / c1) / (sqrt(v / c2) + epsilon)` equals `correction * m / (sqrt(v) + offset)`, which
    saves two passes over each tensor.
    """
    root_c2 = tf.sqrt(1 - beta_2**time.step)
    return {
        "correction": root_c2 / (1 - beta_1**time.step),
        "offset": epsilon if epsilon_hat else epsilon * root_c2,
    }


def rectified(
    time: Time, beta_1: tf.Tensor, beta_2: tf.Tensor, epsilon: tf.Tensor, threshold: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns RAdam's scalars, for a step of `m * (adaptive / (sqrt(v) + offset) + plain)`.

    One of `adaptive` and `plain` is zero: plain momentum is used until the variance is tractable.
    """
    t, c = time.step, bias_corrected(time, beta_1, beta_2, epsilon)
    rho_inf = 2 / (1 - beta_2) - 1
    rho = rho_inf - 2 * t * beta_2**t / (1 - beta_2**t)
    factor = tf.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    tractable = (rho >= threshold) & tf.math.is_finite(factor)
    zero = tf.zeros_like(t)
    return {
        "adaptive": tf.where(tractable, factor * c["correction"], zero),
        "plain": tf.where(tractable, zero, 1 / (1 - beta_1**t)),
        "offset": c["offset"],
    }


def after_first_step(time: Time) -> tf.Tensor:
    """Returns 0 on the first step, and 1 on every later one."""
    return tf.cast(time.step > 1, tf.float64)


def steps_to_grow(initial_distance: float, steps_per_decade: float) -> int:
    """Returns about how long a rule that finds its own rate takes to reach a useful one."""
    return max(0, round(steps_per_decade * math.log10(_USEFUL_DISTANCE / initial_distance)))


def norm(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the Euclidean norm of a tensor of any rank."""
    return tf.sqrt(tf.reduce_sum(tf.square(tensor)))


def yogi_moment(moment: tf.Tensor, gradient: tf.Tensor, beta_2: tf.Tensor) -> tf.Tensor:
    """Returns Yogi's next second moment, which moves by at most `(1 - beta_2) * g**2`."""
    squared = tf.square(gradient)
    return moment + (1 - beta_2) * tf.sign(squared - moment) * squared
