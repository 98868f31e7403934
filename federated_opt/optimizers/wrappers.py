"""The wrappers that see one tensor at a time."""

from collections.abc import Sequence

import tensorflow as tf

from federated_opt.toolkit import (
    BELOW_ONE,
    COUNT,
    FRACTION,
    Namespace,
    Time,
    Value,
    Wrapper,
    hparam,
    masks,
    moments,
    register,
)


class Freeze(Wrapper):
    """Leaves the chosen tensors bit-identical: no step, no decay, no share in clipping.

    Args:
        optimizer: Any optimizer of this package.
        mask: "matrices", "vectors", one boolean per tensor (true freezes it), or a function of a
            `tf.TensorSpec`.

    Example:
        >>> last_layer_only = fo.freeze(fo.build_adamw(), [True, True, False, False])
    """

    name = "freeze"
    elementwise = True

    mask: masks.Mask = masks.field()

    def skips(self, weights: Sequence[tf.Tensor]) -> list[bool]:
        return masks.select("mask", self.mask, weights)


class Proximal(Wrapper):
    """FedProx on a client: adds `mu * (w - w_start)` to the gradient, after any clipping.

    `w_start` is the weight at the first step of the round, so a larger `mu` gives a smaller
    update. Use it with TFF's FedAvg: TFF's own FedProx has this sign reversed.

    Args:
        optimizer: Any optimizer of this package.
        mu: The strength of the pull.

    Example:
        >>> client = fo.proximal(fo.build_sgdm(0.05), mu=0.01)
    """

    name = "proximal"
    elementwise = True
    per_round = True

    mu: Value = hparam()

    def slots(self) -> tuple[str, ...]:
        return ("start_weights",)

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"start_weights": weight}

    def before(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        return gradient + self.mu * (weight - slots.start_weights)


class Lookahead(Wrapper):
    """Every `sync_period` steps, moves slow weights towards the current ones and restarts there.

    Args:
        optimizer: Any optimizer of this package.
        sync_period: The steps between two moves.
        slow_step_size: The fraction of the way that the slow weights move.

    Example:
        >>> client = fo.lookahead(fo.build_radam(1e-2), sync_period=5)
    """

    name = "lookahead"
    elementwise = True
    per_round = True

    sync_period: Value = hparam(6, COUNT)
    slow_step_size: Value = hparam(0.5, FRACTION)

    def slots(self) -> tuple[str, ...]:
        return ("slow_weights",)

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"slow_weights": weight}

    def coefficients(self, time: Time) -> dict[str, tf.Tensor]:
        return {"syncs": tf.cast(tf.equal(time.step % self.sync_period, 0), tf.float64)}

    def after(
        self, weight: tf.Tensor, new_weight: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.slow_weights += c.syncs * self.slow_step_size * (new_weight - slots.slow_weights)
        return tf.where(c.syncs > 0, slots.slow_weights, new_weight)


class AverageWeights(Wrapper):
    """Keeps a moving average of the weights, from the initial ones on. Training is unchanged.

    `evaluation_weights(state, weights)` returns the average, and the simulator evaluates the
    server's.

    Args:
        optimizer: Any optimizer of this package.
        average_decay: The share of the old average that each step keeps.

    Example:
        >>> server = fo.average_weights(fo.build_fed_adam(0.01), average_decay=0.8)
    """

    name = "average_weights"
    elementwise = True

    average_decay: Value = hparam(0.9, BELOW_ONE)

    def slots(self) -> tuple[str, ...]:
        return ("average_weights",)

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"average_weights": weight}

    def after(
        self, weight: tf.Tensor, new_weight: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.average_weights = moments.decayed(
            slots.average_weights, new_weight, self.average_decay
        )
        return new_weight

    def evaluation_weight(self, weight: tf.Tensor, slots: Namespace) -> tf.Tensor:
        return slots.average_weights


freeze = register(Freeze)
proximal = register(Proximal)
lookahead = register(Lookahead)
average_weights = register(AverageWeights)
