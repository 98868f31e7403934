"""Finds what keeps outcomes from being compared: that they were not given the same problem."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from federated_opt.experiment import experiment_file, names
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.planning import conditions, dimensions
from federated_opt.sweep.results import labels
from federated_opt.sweep.results.outcomes import Outcome

_LOSS_KEYS = ("model.loss", "model.name", "data.standardize_label")


def of(compared: Sequence[Outcome], metric: Metric, are_runs: bool) -> dict[str, str]:
    """Describes each outcome's problem by the outcome's name, unless all have the same one."""
    scored = [outcome for outcome in compared if outcome.score is not None]
    if len(scored) < 2:
        return {}
    values = {one.name: dict(experiment_file.flatten(one.experiment)) for one in compared}
    found: dict[str, list[str]] = {one.name: [] for one in compared}

    def differing(keys: Sequence[str], among: Sequence[Outcome] = scored) -> list[str]:
        # An absent table has its defaults, which are zero.
        return [k for k in keys if len({repr(values[o.name].get(k) or 0) for o in among}) > 1]

    def name_keys(keys: Sequence[str]) -> None:
        for name, key in itertools.product(found, keys):
            if key in values[name]:
                found[name].append(conditions.titles([{key: values[name][key]}])[0])

    def number_kinds(noun: str, are_alike: Callable[[Outcome, Outcome], bool]) -> None:
        for one in scored:
            first = next(n for n, other in enumerate(scored, 1) if are_alike(one, other))
            found[one.name].append(f"{noun} {first}")

    def differ(are_alike: Callable[[Outcome, Outcome], bool]) -> bool:
        return not all(are_alike(scored[0], other) for other in scored[1:])

    name_keys(differing(conditions.SPLIT_KEYS))
    for noun, are_alike in (("rows", _have_same_rows), ("partition", _have_same_partition)):
        if not any(found.values()) and differ(are_alike):
            name_keys(differing(conditions.SOURCE_KEYS))
            if len({tuple(parts) for parts in found.values()}) < 2:
                number_kinds(f"set of {noun}" if noun == "rows" else noun, are_alike)
    if not any(found.values()) and differ(_have_same_content):
        number_kinds("data set", _have_same_content)
    if any(one.seeds[0].rows is None for one in scored):  # Nothing else can tell them apart.
        name_keys([] if any(found.values()) else differing(conditions.SOURCE_KEYS))
    if metric.name.endswith("_loss") and not any(found.values()):
        # Nothing that a run folder holds shows the regularizers of a user's model.
        has_own_models = are_runs and differing(["model.name"]) and any(map(_is_own, scored))
        if has_own_models or differ(lambda a, b: _have_same_loss(a, b, metric)):
            name_keys(differing(_LOSS_KEYS))
            if not any(found.values()):
                number_kinds("loss", lambda a, b: _have_same_loss(a, b, metric))
    name_keys(differing(conditions.ABSENCE_KEYS, list(filter(labels.is_federated, scored))))
    budgets = {one.name: _budget(one.privacy) for one in scored}
    if len(set(budgets.values())) > 1:
        for name, budget in budgets.items():
            found[name].append(budget)
    if not any(found.values()):
        return {}
    return {name: ", ".join(parts) or "the defaults" for name, parts in found.items()}


def _have_same_rows(one: Outcome, other: Outcome) -> bool:
    ours, theirs = ({seed.rows for seed in outcome.seeds} for outcome in (one, other))
    return ours == theirs or None in ours | theirs


def _have_same_partition(one: Outcome, other: Outcome) -> bool:
    theirs = {seed.seed: seed.partition for seed in other.seeds}
    pairs = ((seed.partition, theirs.get(seed.seed)) for seed in one.seeds)
    return all(a == b for a, b in pairs if a and b)


def _have_same_content(one: Outcome, other: Outcome) -> bool:
    """Other keys of `[data]` may choose other features of the same rows, which is a method."""
    is_known = one.content and other.content and one.experiment["data"] == other.experiment["data"]
    return not is_known or one.content == other.content


def _have_same_loss(one: Outcome, other: Outcome, metric: Metric) -> bool:
    """The same loss gives the trivial predictor the same figure."""
    theirs = {seed.seed: seed.trivial.get(metric.name) for seed in other.seeds}
    pairs = [(seed.trivial.get(metric.name), theirs.get(seed.seed)) for seed in one.seeds]
    if known := [(a, b) for a, b in pairs if a is not None and b is not None]:
        return all(math.isclose(a, b, rel_tol=1e-3) for a, b in known)
    return one.setting("model", "loss") == other.setting("model", "loss")


def _is_own(outcome: Outcome) -> bool:
    name = outcome.setting("model", "name") or ""
    return ":" in name or name == names.FROM_PYTHON


def _budget(privacy: Any) -> str:
    if not privacy:
        return "no privacy"
    if privacy.get("epsilon") is None:
        return "no epsilon"
    return f"epsilon {privacy['epsilon']:.2g} at delta {dimensions.show(privacy['delta'])}"
