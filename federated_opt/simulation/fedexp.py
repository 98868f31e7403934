"""FedExP: a server whose rate comes from how much the clients disagree."""

from collections.abc import Sequence

import tensorflow as tf

from federated_opt.core import rule_optimizer
from federated_opt.core.hparams import Value, hparam
from federated_opt.core.protocol import Optimizer
from federated_opt.core.rule import Namespace, Rule


class FedExP(Rule):
    """Server SGD that extrapolates (Jhunjhunwala et al.).

        w = w - learning_rate * max(1, mean(|d_i|**2) / (2 * (|d|**2 + epsilon))) * d

    `d` is the mean of the clients' updates `d_i`. The protocol carries only `d`, so FedExP has no
    builder: the simulator applies `extrapolation`, and this rule takes the step.
    """

    name = "fedexp"
    roles = ("server",)
    elementwise = True

    learning_rate: Value = hparam(1.0)
    epsilon: Value = hparam(1e-3, server=(1e-4, 1.0))

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        return weight - self.learning_rate * gradient


def is_fedexp(optimizer: Optimizer) -> bool:
    """Returns whether this server optimizer needs the clients' squared norms."""
    ours = isinstance(optimizer, rule_optimizer.RuleOptimizer)
    return ours and isinstance(rule_optimizer.parts_of(optimizer)[0], FedExP)  # type: ignore[arg-type]


def squared_norm(update: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the squared norm of a whole update, in float64."""
    return tf.add_n([tf.reduce_sum(tf.square(tf.cast(part, tf.float64))) for part in update])


def extrapolation(
    update: Sequence[tf.Tensor], mean_squared_norm: tf.Tensor, epsilon: tf.Tensor
) -> tf.Tensor:
    """Returns the factor for the mean update, 1 at least."""
    return tf.maximum(
        tf.math.divide_no_nan(mean_squared_norm, 2 * (squared_norm(update) + epsilon)), 1
    )
