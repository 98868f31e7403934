"""FedBN."""

from collections.abc import Sequence

from federated_opt.algorithms.base import Algorithm, ModelWeight
from federated_opt.core.errors import InputError
from federated_opt.core.registry import register


@register
class FedBN(Algorithm):
    """Each client keeps its own batch normalization, for features that differ between clients.

    That is every such layer's scale, offset and statistics. The rest is averaged uniformly, as in
    the authors' code. It gives [personal models](personal-models.md).
    """

    name = "fedbn"
    source = "med-air/FedBN"
    weighting = "uniform"

    def private(self, weights: Sequence[ModelWeight]) -> Sequence[bool]:
        if not any(weight.is_batch_norm for weight in weights):
            raise InputError(
                "FedBN keeps Keras's BatchNormalization layers on the clients, and this model has "
                "none, so it would be FedAvg. Add one, or choose another algorithm."
            )
        return [weight.is_batch_norm for weight in weights]
