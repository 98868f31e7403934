"""Chooses a trial's point, each time on one candidate's trials alone."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from federated_opt.core import seeds
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution.schedulers import Turn
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.dimensions import Choice, Dimension, Point, as_param
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome

# Optuna ignores a failed trial but steers away from a pruned one, as it should from divergence.
_STATES = {"completed": TrialState.COMPLETE, "failed": TrialState.FAIL}
_RANDOM_TRIALS, _RANDOM_TRIALS_PER_CANDIDATE = 8, 4  # Before TPE starts to model.
_MOST_EVIDENCE = 120  # Trials. More would make each choice slower as the sweep grows.
_MOST_CHOICES = 100  # In each trial's record, for the same reason.


def choose(plan: Plan, turn: Turn, metric: Metric) -> Point | None:
    """Returns a turn's point, or `None` if all have been tried."""
    evidence, candidate = recent_and_best(turn.evidence, metric), turn.candidate
    if plan.settings.sampler == "gp":
        from federated_opt.sweep.execution import surrogate  # Its libraries are slow to import.

        return surrogate.Surrogate(plan, turn, metric).choose(evidence)
    # Seeded by the trial's number, so that a resumed sweep draws what an undisturbed one would.
    seed = int(seeds.generator(plan.seed, seeds.Stream.SEARCH, turn.number).integers(2**31))
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    if plan.settings.sampler == "tpe":
        first = max(_RANDOM_TRIALS // len(plan.candidates), _RANDOM_TRIALS_PER_CANDIDATE)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=first, multivariate=False)
    direction: Any = "maximize" if metric.higher_is_better else "minimize"
    study = optuna.create_study(direction=direction, sampler=sampler)
    study.add_trials(as_frozen(candidate, outcome) for outcome in evidence)
    drawn = study.ask({key: _distribution(d) for key, d in candidate.space.items()}).params
    return {
        key: next(v for v in d.values if as_param(v) == drawn[key])
        if isinstance(d, Choice)
        else drawn[key]
        for key, d in candidate.space.items()
    }


def recent_and_best(evidence: Sequence[Outcome], metric: Metric) -> list[Outcome]:
    """Returns the trials that a choice looks at: all, or else the best and the latest."""
    if len(evidence) <= _MOST_EVIDENCE:
        return list(evidence)
    earlier, latest = evidence[: -_MOST_EVIDENCE // 2], evidence[-_MOST_EVIDENCE // 2 :]
    return [*outcomes.ranked(earlier, metric)[: _MOST_EVIDENCE // 2], *latest]


def as_frozen(candidate: Candidate, outcome: Outcome) -> FrozenTrial:
    """Returns Optuna's view of a finished trial, whose scores have been averaged."""
    params = {key: as_param(outcome.point[key]) for key in candidate.space}
    curve = outcome.seeds[0].curve if outcome.seeds and outcome.status != "diverged" else []
    return optuna.trial.create_trial(
        state=_STATES.get(outcome.status, TrialState.PRUNED),
        value=outcome.score,
        params=params,
        distributions={key: _distribution(d, params[key]) for key, d in candidate.space.items()},
        intermediate_values={int(number): value for number, value in curve},
    )


def _distribution(dimension: Dimension, *tried: Any) -> Any:
    """Returns what a value is drawn from or, given the value that was tried, is recorded under."""
    if dimensions.is_free_range(dimension):
        # A widened search, or a default, may lie outside the range.
        low, high = min([dimension.low, *tried]), max([dimension.high, *tried])
        kind: Any = IntDistribution if dimension.integer else FloatDistribution
        return kind(low, high, log=dimension.log and low > 0)
    count = len(dimension.values) if isinstance(dimension, Choice) else dimension.points or 0
    values = tried if tried and count > _MOST_CHOICES else dimension.grid()
    return CategoricalDistribution(list(map(as_param, values)))
