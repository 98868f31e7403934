"""Two optimizers for one model."""

from federated_opt.core import masks, registry
from federated_opt.core.layers import Split
from federated_opt.core.rule_optimizer import RuleOptimizer

registry.register(Split)


def partition(
    mask: masks.Mask, optimizer: RuleOptimizer, otherwise: RuleOptimizer
) -> RuleOptimizer:
    """Updates the chosen tensors with one optimizer, and the rest with another.

    The state stays flat: the keys of the second begin with `otherwise_`, as in
    `otherwise_learning_rate`. Each optimizer sees only its own tensors, so its slots, its masks and
    its global norm cover those.

    Args:
        mask: "matrices", "vectors", one boolean per tensor, or a function of a `tf.TensorSpec`.
        optimizer: For the tensors that the mask chooses.
        otherwise: For the others. It may be a partition itself.

    Example:
        >>> client = fo.partition("matrices", fo.build_lars(1.0), fo.build_sgdm(0.05))
    """
    if isinstance(mask, RuleOptimizer):
        raise TypeError("The mask comes first: `partition(mask, optimizer, otherwise)`.")
    return registry.wrap(optimizer, Split(mask, otherwise))
