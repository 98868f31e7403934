"""Gradient accumulation."""

import tensorflow as tf

from federated_opt.toolkit import COUNT, Value, WrappedStep, Wrapper, hparam, register


class Accumulate(Wrapper):
    """Takes one step on the mean of `steps` gradients, and leaves the weights alone in between.

    The wrapped optimizer clips that mean, and its schedules and bias corrections count its own
    steps. A client drops the gradients that are left over at the end of its round, unless it keeps
    its state. A gradient of `None` counts as zero, but if it comes when the step is due, that
    tensor's sum waits for the next step.

    Args:
        optimizer: Any optimizer of this package.
        steps: How many gradients make one step.

    Example:
        >>> server = fo.accumulate(fo.build_fed_adam(0.01), steps=4)
    """

    name = "accumulate"
    precedes_clipping = True

    steps: Value = hparam(valid=COUNT)

    def slots(self) -> tuple[str, ...]:
        return ("gradient_sum", "gradient_count")

    def slot_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if name == "gradient_sum" else ()

    def model_slots(self) -> tuple[str, ...]:
        return ("gradients_summed", "updates")

    def steps_per_update(self) -> Value:
        return self.steps

    def around(self, step: WrappedStep) -> list[tf.Tensor]:
        counts = step.model_slots
        summed = counts.gradients_summed + 1
        is_due = summed >= tf.cast(self.steps, tf.float64)
        means = []
        for gradient, slots in zip(step.gradients, step.slots, strict=True):
            total, count = slots.gradient_sum + gradient, slots.gradient_count + 1
            # A tensor that had no gradient when the last step was due still holds its older ones.
            means.append(total / tf.maximum(tf.cast(summed, total.dtype), count))
            slots.gradient_count = tf.where(is_due, tf.zeros_like(count), count)
            slots.gradient_sum = tf.where(is_due, tf.zeros_like(total), total)
        weights = step.inner(means, only_if=is_due, steps_taken=counts.updates)
        counts.gradients_summed = tf.where(is_due, tf.zeros_like(summed), summed)
        counts.updates += tf.cast(is_due, tf.float64)
        return weights


accumulate = register(Accumulate)
