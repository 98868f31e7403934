"""A client's local steps as one graph loop.

For a small model, a step's cost is largely the number of operations in it. Each tensor that the
loop carries adds four, so it carries as few as it can.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from federated_opt.core import rule_optimizer
from federated_opt.core.protocol import Optimizer
from federated_opt.simulation.data.examples import log
from federated_opt.simulation.tasks.keras_task import KerasTask

_UNSEEDED_OPS = {
    "RandomUniform",
    "RandomUniformInt",
    "RandomStandardNormal",
    "TruncatedNormal",
    "RandomShuffle",
}


class ClientData(NamedTuple):
    """Examples, the rows to train on with a line per epoch, and a seed for random layers."""

    x: tf.Tensor
    y: tf.Tensor
    order: tf.Tensor
    seed: tf.Tensor


def train(
    replica: KerasTask,
    optimizer: Optimizer,
    state: Any,
    data: ClientData,
    batch_size: tf.Tensor,
    clock: tf.Tensor | None,
) -> tuple[Any, tf.Tensor]:
    """Trains the replica in place, and returns the optimizer's state and the mean loss.

    Schedules follow `clock` if it is given, and otherwise the optimizer's own step.
    """
    variables = replica.trainable_variables()
    order, size = tf.reshape(data.order, [-1]), tf.shape(data.order)[1]
    total, initial = tf.size(order), tf.nest.flatten(state)

    @tf.function(autograph=False)  # Both loops below share one trace of the model.
    def loss_and_gradients(x: tf.Tensor, y: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, Any]:
        result = replica.loss_and_gradients(x, y, count)
        _warn_of_unseeded_ops()
        return result

    def loop(zeros: Sequence[str]) -> tuple[Any, tf.Tensor]:
        def with_leaves(leaves: dict[int, Any]) -> Any:
            return tf.nest.pack_sequence_as(
                state, [leaves.get(i, t) for i, t in enumerate(initial)]
            )

        def descend(leaves: dict[int, Any], weights: Any, gradients: Any) -> tuple[list[Any], Any]:
            current = optimizer.set_hparams(with_leaves(leaves), dict.fromkeys(zeros, 0.0))
            if clock is not None and isinstance(optimizer, rule_optimizer.RuleOptimizer):
                current, weights = rule_optimizer.next_at(
                    optimizer, current, weights, gradients, clock
                )
            else:
                current, weights = optimizer.next(current, weights, gradients)
            return tf.nest.flatten(current), weights

        def step(start: tf.Tensor, leaves: dict[int, Any], loss_sum: tf.Tensor) -> tuple[Any, ...]:
            # An epoch's last batch is short, never padded or filled from the next epoch.
            count = tf.minimum(batch_size, size - start % size)
            rows = tf.slice(order, [start], [count])
            loss, gradients = loss_and_gradients(
                tf.gather(data.x, rows), tf.gather(data.y, rows), count
            )
            new_leaves, weights = descend(leaves, variables, gradients)
            for variable, weight in zip(variables, weights, strict=True):
                variable.assign(variable.constraint(weight) if variable.constraint else weight)
            return start + count, {i: new_leaves[i] for i in leaves}, loss_sum + loss

        # A step that is traced but never run shows which parts of the state change.
        stand_ins = tuple(tf.zeros(variable.shape, variable.dtype) for variable in variables)
        stepped = zip(initial, descend({}, stand_ins, stand_ins)[0], strict=True)
        changing = {
            i: old for i, (old, new) in enumerate(stepped) if tf.is_tensor(new) and new is not old
        }
        _, leaves, loss_sum = tf.while_loop(
            lambda start, *_: start < total,
            step,
            (0, changing, tf.zeros((), tf.float64)),
            parallel_iterations=1,
        )
        return with_leaves(leaves), loss_sum / tf.cast(total, tf.float64)

    # Whether momentum and the like are off is tested once, not at every step: a second loop has
    # them as constant zeros.
    optional = rule_optimizer.skippable(optimizer)
    if not optional:
        return loop([])
    all_off = tf.reduce_all([tf.equal(state[name], 0) for name in optional])
    return tf.cond(all_off, lambda: loop(optional), lambda: loop([]))


def _warn_of_unseeded_ops() -> None:
    if any(op.type in _UNSEEDED_OPS for op in tf.compat.v1.get_default_graph().get_operations()):
        log.warning(
            "The model calls `tf.random` itself, so this run will not repeat exactly. Keras's "
            "random layers, such as Dropout, do."
        )
