"""The names of metrics, and which way is better. Loads no TensorFlow."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from federated_opt.core.errors import InputError, unknown_name

FOR_CLASSES = ("accuracy", "balanced_accuracy", "auc", "pr_auc", "f1", "precision", "recall")
FOR_VALUES = ("rmse", "mae", "r2")
OF_POSITIVES = ("pr_auc", "f1", "precision", "recall")
_ELSEWHERE = {"roc_auc": "auc", "auroc": "auc", "average_precision": "pr_auc"}
ALWAYS_COMPUTED = ("accuracy", "rmse", "mae")
FINE_TUNED = "fine_tuned_"

# These and the names that Keras gives its own metrics, after any name of an output.
_RISING = "accuracy|acc|auc|f1|f1_score|fbeta_score|precision|recall|r2|r2_score|io_u|iou"
_FALLING = "loss|rmse|mae|mse|mape|msle|error|crossentropy|hinge|poisson|divergence|logcosh"


def checked(metrics: Sequence[Any]) -> list[str]:
    """Returns the entries of `model.metrics`, after refusing one that is unknown or repeated."""
    valid = [*FOR_CLASSES, *FOR_VALUES, "module:function"]
    entries = [name if ":" in name else name.strip().lower() for name in map(str, metrics)]
    for entry, given in zip(entries, metrics, strict=True):
        if entry in _ELSEWHERE:
            raise InputError(f"In `model.metrics`, {given} is called {_ELSEWHERE[entry]!r}.")
        if not isinstance(given, str) or (":" not in entry and entry not in valid):
            raise InputError(unknown_name("metric in `model.metrics`", given, valid))
    columns = ["loss", *map(column_of, entries)]
    if repeated := next((name for name in columns if columns.count(name) > 1), None):
        raise InputError(f"`model.metrics` gives two metrics the name {repeated!r}; drop one.")
    return entries


def column_of(entry: str) -> str:
    """Returns what follows `test_` in the column of an entry of `model.metrics`."""
    return entry.rpartition(":")[2]


def headline(asked: Sequence[str], others: Collection[str]) -> str:
    """Returns the first of `model.metrics`, else accuracy or RMSE if among `others`, else loss."""
    preferred = [name for name in map(column_of, asked) if higher_is_better(name) is not None]
    return [*preferred, *(name for name in ("accuracy", "rmse") if name in others), "loss"][0]


def of_set(name: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the columns of one held-out set, "validation" or "test"."""
    return {column: value for column, value in figures.items() if column.startswith(f"{name}_")}


def after_fine_tuning(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures with any fine-tuned ones in the place of their namesakes."""
    tuned = {n.removeprefix(FINE_TUNED): v for n, v in figures.items() if n.startswith(FINE_TUNED)}
    return {n: tuned.get(n, v) for n, v in figures.items() if not n.startswith(FINE_TUNED)}


def higher_is_better(name: str) -> bool | None:
    """Returns a metric's direction, or `None` if its name does not show it."""
    for endings, direction in ((_RISING, True), (_FALLING, False)):
        if re.fullmatch(rf"(.*_)?({endings})(_\d+)?", name.lower()):
            return direction
    return None
