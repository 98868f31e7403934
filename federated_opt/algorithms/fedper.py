"""FedPer."""

from collections.abc import Sequence

from federated_opt.algorithms.base import Algorithm, ModelWeight
from federated_opt.core.errors import InputError
from federated_opt.core.registry import register
from federated_opt.core.validation import between, option


@register
class FedPer(Algorithm):
    """Clients share the model's base, and each keeps its own last layers.

    `layers` counts those with trainable weights, in the order in which the model calls them. With
    0 this is FedAvg. For a model without Keras layers, `tensors` counts the last trainable tensors
    instead. It gives [personal models](personal-models.md).
    """

    name = "fedper"
    source = "KarhouTam/FL-bench"

    layers: int = option(1, between(0, 10**6))
    tensors: int = option(0, between(0, 10**6))

    def check(self) -> None:
        super().check()
        if self.tensors and self.layers != 1:
            raise InputError("`tensors` takes the place of `layers`; remove one.")

    def private(self, weights: Sequence[ModelWeight]) -> Sequence[bool]:
        groups = [position if self.tensors else w.layer for position, w in enumerate(weights)]
        pairs = zip(groups, weights, strict=True)
        trained = sorted({g for g, weight in pairs if weight.is_trainable and g is not None})
        count, unit = (self.tensors, "tensors") if self.tensors else (self.layers, "layers")
        if count and not trained:
            raise InputError("This model does not show its layers; give FedPer `tensors` instead.")
        if count > len(trained):
            raise InputError(
                f"FedPer's `{unit}` is {count}, but the model trains only {len(trained)}; lower it."
            )
        return [group in trained[len(trained) - count :] for group in groups]
