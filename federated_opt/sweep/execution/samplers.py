"""Optuna's samplers and its median pruner, each time on one candidate's trials alone."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.candidates import Candidate, Point
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome

# Optuna ignores a failed trial but steers away from a pruned one, as it should from divergence.
_STATES = {"completed": TrialState.COMPLETE, "failed": TrialState.FAIL}
_TRIALS_BEFORE_PRUNING = 3
_MOST_EVIDENCE = 120  # Trials. More would make each choice slower as the sweep grows.
_MOST_CHOICES = 100  # In each trial's record, for the same reason.


def recent_and_best(evidence: Sequence[Outcome], metric: Metric) -> list[Outcome]:
    """Returns the trials that a choice looks at: all, or else the best and the latest."""
    if len(evidence) <= _MOST_EVIDENCE:
        return list(evidence)
    earlier, latest = evidence[: -_MOST_EVIDENCE // 2], evidence[-_MOST_EVIDENCE // 2 :]
    return [*outcomes.ranked(earlier, metric)[: _MOST_EVIDENCE // 2], *latest]


def as_frozen(candidate: Candidate, outcome: Outcome) -> FrozenTrial:
    """Returns Optuna's view of a finished trial, whose scores have been averaged."""
    params, distributions = {}, {}
    for key, dimension in candidate.space.items():
        if key in outcome.point:
            name, value = _param(candidate, key), outcome.point[key]
            params[name] = dimensions.as_param(value)
            distributions[name] = _distribution(dimension, params[name])
    curve = outcome.curves[0] if outcome.curves and outcome.status != "diverged" else []
    return optuna.trial.create_trial(
        state=_STATES.get(outcome.status, TrialState.PRUNED),
        value=outcome.score,
        params=params,
        distributions=distributions,
        intermediate_values={int(number): value for number, value in curve},
    )


def new_trial(
    sampler: optuna.samplers.BaseSampler, evidence: Sequence[FrozenTrial], metric: Metric
) -> optuna.Trial:
    """Returns a trial in a study of its own, which holds nothing but this evidence."""
    study = optuna.create_study(
        direction="maximize" if metric.higher_is_better else "minimize",
        sampler=sampler,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_PRUNING),
    )
    study.add_trials(evidence)
    return study.ask()


def draw(trial: optuna.Trial, candidate: Candidate) -> Point:
    """Has the trial's sampler choose a value for each key."""
    return {key: d.suggest(trial, _param(candidate, key)) for key, d in candidate.space.items()}


def _param(candidate: Candidate, key: str) -> str:
    """Each candidate has its own parameters, and so has a grid after each widening."""
    widened = f"#{candidate.widenings}" if candidate.widenings else ""
    return "/".join([*candidate.names, key]) + widened


def _distribution(dimension: dimensions.Dimension, value: Any) -> Any:
    if dimensions.is_free_range(dimension):
        # A widened search, or a default, may lie outside the range.
        low, high = min(dimension.low, value), max(dimension.high, value)
        kind: Any = IntDistribution if dimension.integer else FloatDistribution
        return kind(low, high, log=dimension.log and low > 0)
    count = (
        dimension.points if isinstance(dimension, dimensions.Interval) else len(dimension.values)
    )
    is_few = (count or 0) <= _MOST_CHOICES
    return CategoricalDistribution(
        list(map(dimensions.as_param, dimension.grid() if is_few else [value]))
    )
