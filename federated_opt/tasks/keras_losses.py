"""Finds the loss that `model.loss` names, and recognizes Keras's own losses."""

import inspect
from typing import Any

import tensorflow as tf

from federated_opt.core.errors import InputError, unknown_name
from federated_opt.experiment import user_code
from federated_opt.tasks import output_scale

_SHORT_NAMES = {
    "mse": "meansquarederror",
    "mae": "meanabsoluteerror",
    "mape": "meanabsolutepercentageerror",
    "msle": "meansquaredlogarithmicerror",
    "kld": "kldivergence",
    "bce": "binarycrossentropy",
    "huberloss": "huber",
}
_FOR_POSITIVE_VALUES = ("poisson", "meansquaredlogarithmicerror", "meanabsolutepercentageerror")
_FOR_ANY_VALUES = ("meansquarederror", "meanabsoluteerror", "huber", "logcosh")
_FOR_PROBABILITIES = ("kldivergence", "dice", "tversky")


def compiled_with(model: tf.keras.Model) -> dict[str, Any]:
    """Returns the arguments of `compile`. `get_compile_config` would lose custom objects."""
    stored = getattr(model, "_compile_config", None)
    return {} if stored is None else stored.config


def overrides(model: tf.keras.Model, method: str) -> bool:
    """Returns whether the model has a method of its own in place of Keras's."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(tf.keras.Model, method)


def find(name: str) -> Any:
    """Returns the class of Keras's loss, or the user's own function or object."""
    if user_code.is_reference(name):
        found = user_code.load(name)
        return found() if inspect.isclass(found) else found
    classes = {
        _fold(title): found
        for title, found in inspect.getmembers(tf.keras.losses, inspect.isclass)
        if title not in ("Loss", "Reduction")
    }
    if _fold(name) not in classes:
        valid = [found().name for found in classes.values()]
        raise InputError(unknown_name("`model.loss`", name, [*valid, "module:function"]))
    return classes[_fold(name)]


def build(name: str, scale: str | None) -> Any:
    """Returns the loss of this name, set up for outputs on this scale."""
    found = find(name)
    if not inspect.isclass(found):
        return found
    if kind_of(name) in _FOR_PROBABILITIES and scale == output_scale.LOGITS:
        raise InputError(
            f"The loss {name} needs probabilities, and the model gives logits. End your model in a "
            "softmax or a sigmoid, or choose a cross-entropy."
        )
    return found(from_logits=scale == output_scale.LOGITS) if is_cross_entropy(name) else found()


def kind_of(loss: Any) -> str | None:
    """Returns one name for all spellings of one of Keras's losses, and `None` for any other."""
    if isinstance(loss, str):
        return None if user_code.is_reference(loss) else _fold(loss)
    declared: Any = loss if inspect.isfunction(loss) else type(loss)
    return _fold(declared.__name__) if declared.__module__.startswith("keras") else None


def is_cross_entropy(loss: Any) -> bool:
    """Returns whether this is one of Keras's cross-entropies."""
    return (kind_of(loss) or "").endswith("crossentropy")


def is_sparse(loss: Any) -> bool:
    """Returns whether this is Keras's loss for class numbers."""
    return kind_of(loss) == "sparsecategoricalcrossentropy"


def is_for_values(loss: Any) -> bool:
    """Returns whether this is one of Keras's losses for regression."""
    return kind_of(loss) in (*_FOR_ANY_VALUES, *_FOR_POSITIVE_VALUES)


def needs_unscaled_targets(loss: Any) -> bool:
    """Returns whether the loss would mean nothing for targets with a mean of 0."""
    return kind_of(loss) in (*_FOR_POSITIVE_VALUES, *_FOR_PROBABILITIES) or is_cross_entropy(loss)


def takes_each_row_alone(loss: Any) -> bool:
    """Returns whether this is known to hold. Dice, for one, mixes the rows of a batch."""
    kind = kind_of(loss) or ""
    is_known = is_for_values(loss) or kind.endswith(("crossentropy", "hinge", "kldivergence"))
    return is_known and option(loss, "axis") in (None, -1, 1)


def option(loss: Any, name: str) -> Any:
    """Returns an argument with which one of Keras's losses was made, or `None`."""
    has_options = isinstance(loss, tf.keras.losses.Loss) and kind_of(loss)
    return loss.get_config().get(name) if has_options else None


def scale_taken_by(loss: Any) -> str | None:
    """Returns what a built loss takes its outputs for, if it is one of Keras's for classes."""
    if option(loss, "from_logits") or (kind_of(loss) or "").endswith("hinge"):
        return output_scale.LOGITS
    takes_probabilities = is_cross_entropy(loss) or kind_of(loss) in _FOR_PROBABILITIES
    return output_scale.PROBABILITIES if takes_probabilities else None


def _fold(name: str) -> str:
    folded = name.lower().replace("_", "")
    return _SHORT_NAMES.get(folded, folded)
