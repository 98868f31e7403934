"""The names of metrics, and which way is better. Loads no TensorFlow."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from federated_opt.core.errors import InputError, unknown_name
from federated_opt.experiment import user_code

# Whether a higher figure is better, by the metric's name. `None` says that nobody knows.
Directions = Mapping[str, bool | None]

FOR_CLASSES = ("accuracy", "balanced_accuracy", "auc", "pr_auc", "f1", "precision", "recall")
FOR_VALUES = ("rmse", "mae", "r2")
OF_POSITIVES = ("pr_auc", "f1", "precision", "recall")
_ELSEWHERE = {"roc_auc": "auc", "auroc": "auc", "average_precision": "pr_auc"}
ALWAYS_COMPUTED = ("accuracy", "rmse", "mae")
FINE_TUNED = "fine_tuned_"
GLOBAL = "global_"  # Marks the shared model's figures, where each client has a second model.

# Our own metrics and Keras's, without underscores.
_RISING = (
    "accuracy acc balancedaccuracy binaryaccuracy categoricalaccuracy sparsecategoricalaccuracy "
    "topkcategoricalaccuracy sparsetopkcategoricalaccuracy auc prauc f1 f1score fbetascore "
    "precision recall precisionatrecall recallatprecision sensitivityatspecificity "
    "specificityatsensitivity truepositives truenegatives iou binaryiou meaniou onehotiou "
    "onehotmeaniou r2 r2score cosinesimilarity pearsoncorrelation concordancecorrelation"
)
_FALLING = (
    "loss rmse mae mse mape msle rootmeansquarederror meanabsoluteerror meansquarederror "
    "meanabsolutepercentageerror meansquaredlogarithmicerror meanrelativeerror logcosh "
    "logcosherror crossentropy binarycrossentropy categoricalcrossentropy "
    "sparsecategoricalcrossentropy hinge squaredhinge categoricalhinge poisson kld kldivergence "
    "kullbackleiblerdivergence falsepositives falsenegatives"
)
_KNOWN = {**dict.fromkeys(_RISING.split(), True), **dict.fromkeys(_FALLING.split(), False)}


@dataclasses.dataclass(frozen=True)
class Metric:
    """A figure, and which way is better.

    Attributes:
        name: Such as `accuracy` or, where it ranks, its column `validation_accuracy`.
        higher_is_better: `None` if that is not known. Then the metric cannot rank anything.
        function: The user's function of `(y_true, y_pred)`, if it is one.
        is_guessed: Whether a stored sweep's direction was guessed from the name's ending.
    """

    name: str
    higher_is_better: bool | None
    function: Callable[..., Any] | None = None
    is_guessed: bool = False

    @classmethod
    def of_entry(cls, entry: str) -> "Metric":
        """Returns the metric that an entry of `model.metrics` stands for."""
        if not user_code.is_reference(entry):
            return cls(entry, higher_is_better(entry))
        function = user_code.load(entry)
        return cls(column_of(entry), stated_by(function), function)

    @classmethod
    def named(cls, name: str, direction: str | None = None) -> "Metric":
        """Returns a metric to rank by. Unless its name is known, it needs `sweep.direction`."""
        return cls(name, higher_is_better(name)).towards(direction).for_ranking()

    def towards(self, direction: str | None) -> "Metric":
        """Returns the metric with the direction in `sweep.direction`, if that is set."""
        if direction is None:
            return self
        return dataclasses.replace(self, higher_is_better=direction == "maximize", is_guessed=False)

    def for_ranking(self) -> "Metric":
        """Returns the metric, or asks for the direction that a sweep needs."""
        if self.higher_is_better is None:
            raise InputError(
                f'Is a higher {self.name} better? Set sweep.direction = "maximize" or "minimize".'
            )
        return self

    @property
    def sign(self) -> int:
        """Turns a figure into one that is better when it is lower."""
        return -1 if self.higher_is_better else 1

    @property
    def on_test(self) -> str:
        """The same metric's column for the test set."""
        return "test_" + self.name.partition("_")[2]

    @property
    def label(self) -> str:
        """The name in words."""
        return self.name.replace("_", " ")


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
    """Chooses the metric to judge by: the first asked, else accuracy or RMSE if among `others`.

    Failing those, it is the loss.
    """
    usual = (name for name in ("accuracy", "rmse") if name in others)
    return [*map(column_of, asked), *usual, "loss"][0]


def for_best_weights(asked: Sequence[str], best_by: str | None) -> Metric:
    """Returns the column that chooses the best weights: by default the first metric's, or loss."""
    if best_by is not None:
        if not (found := re.fullmatch(r"(highest|lowest) +(\S+)", best_by.strip())):
            raise InputError(f'`best_by` must be like "highest auc" or "lowest loss": {best_by!r}.')
        return Metric(f"validation_{found[2]}", found[1] == "highest")
    name = headline(asked, others=())
    if (direction := higher_is_better(name, directions_of(asked[:1], {}))) is None:
        raise InputError(
            'keep_weights = "best" goes by the first of `model.metrics`. '
            f'{question(name)} Or set best_by = "highest {name}", or "lowest ...".'
        )
    return Metric(f"validation_{name}", direction)


def question(name: str) -> str:
    """Asks for the direction of a user's metric."""
    return (
        f"Is a higher {name} better? Say so on its function or object, as in "
        f"`{name}.higher_is_better = True`, or `False`."
    )


def of_set(name: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the columns of one held-out set, "validation" or "test"."""
    return {column: value for column, value in figures.items() if column.startswith(f"{name}_")}


def held_out(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures of a round on the validation and the test rows."""
    starts = [mark + name for mark in ("", GLOBAL) for name in ("validation", "test")]
    return {column: row[column] for start in starts for column in of_set(start, row)}


def of_shared_model(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `global_*` figures under their plain names."""
    return {n.removeprefix(GLOBAL): value for n, value in figures.items() if n.startswith(GLOBAL)}


def after_fine_tuning(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures with any fine-tuned ones in the place of their namesakes."""
    tuned = {n.removeprefix(FINE_TUNED): v for n, v in figures.items() if n.startswith(FINE_TUNED)}
    return {n: tuned.get(n, v) for n, v in figures.items() if not n.startswith(FINE_TUNED)}


def higher_is_better(column: str, directions: Directions | None = None) -> bool | None:
    """Returns the direction in `directions`, or else that of an exact name of ours or of Keras."""
    name = re.sub(rf"^({FINE_TUNED}|{GLOBAL})?(validation|test)_", "", column)
    if directions and name in directions:
        return directions[name]
    name = re.sub(r"^((validation|val|eval|test|train|fine_tuned)_)+", "", name.lower())
    return _KNOWN.get(name.replace("_", ""))


def stated_by(metric: Any) -> bool | None:
    """Returns the direction that the user has given a function, or an object for Keras."""
    stated = getattr(metric, "higher_is_better", None)
    if not isinstance(stated, bool | None):
        raise InputError(f"A metric's `higher_is_better` must be True or False, found {stated!r}.")
    return stated


def directions_of(asked: Sequence[str], compiled: Directions) -> dict[str, bool | None]:
    """Returns the directions of a model's compiled metrics, and of those in `model.metrics`."""
    return {**compiled, **{m.name: m.higher_is_better for m in map(Metric.of_entry, asked)}}


def as_recorded(experiment: Mapping[str, Any], recorded: Directions) -> dict[str, bool | None]:
    """Returns a folder's directions, with `None` for any function of the user's that it lacks."""
    own = filter(user_code.is_reference, experiment.get("model", {}).get("metrics", ()))
    return {**dict.fromkeys(map(column_of, own)), **recorded}
