"""Chooses a trial's point, each time on one candidate's trials alone."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from federated_opt.core import seeds
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution.schedulers import Turn
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.dimensions import Choice, Dimension, Point, as_param, identity
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome

# Optuna ignores a failed trial but steers away from a pruned one, as it should from divergence.
_STATES = {"completed": TrialState.COMPLETE, "failed": TrialState.FAIL}
_RANDOM_TRIALS, _RANDOM_TRIALS_PER_CANDIDATE = 8, 4  # Before TPE starts to model.
_DRAWS, _DRAWS_BY_THE_SAMPLER = 40, 4  # For a point that has not been tried.
_MOST_EVIDENCE = 120  # Trials. More would make each choice slower as the sweep grows.
_MOST_CHOICES = 100  # In each trial's record, for the same reason.


def choose(plan: Plan, turn: Turn, metric: Metric) -> Point | None:
    """Returns a point that the candidate has not tried, or `None` if there is none."""
    evidence, space = recent_and_best(turn.evidence, metric), turn.candidate.space
    proposals: Iterable[Point | None]
    if plan.settings.sampler == "gp":
        from federated_opt.sweep.execution import surrogate  # Its libraries are slow to import.

        proposals = [surrogate.Surrogate(plan, turn, metric).choose(evidence)]
    else:
        proposals = _draws(plan, turn, evidence, metric)
    if math.isfinite(dimensions.count_points(space)):  # The last few are hard to hit by chance.
        proposals = itertools.chain(proposals, _every_point(list(space.items())))
    return next((p for p in proposals if p is not None and identity(p) not in turn.seen), None)


def _draws(plan: Plan, turn: Turn, evidence: Sequence[Outcome], metric: Metric) -> Iterator[Point]:
    """Yields what Optuna's sampler proposes, and after a few proposals random points."""
    candidate = turn.candidate
    # The seed is the turn's own, so that a resumed sweep draws what an undisturbed one would.
    seed = int(seeds.generator(plan.seed, seeds.Stream.SEARCH, turn.draw).integers(2**31))
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    if plan.settings.sampler == "tpe":
        first = max(_RANDOM_TRIALS // len(plan.rivals(candidate)), _RANDOM_TRIALS_PER_CANDIDATE)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=first, multivariate=False)
    direction: Any = "maximize" if metric.higher_is_better else "minimize"
    study = optuna.create_study(direction=direction, sampler=sampler)
    study.add_trials(as_frozen(candidate, outcome) for outcome in evidence)
    for attempt in range(_DRAWS):
        if attempt == _DRAWS_BY_THE_SAMPLER:
            study.sampler = optuna.samplers.RandomSampler(seed + 1)
        drawn = study.ask({key: _distribution(d) for key, d in candidate.space.items()}).params
        yield {
            key: next(v for v in d.values if as_param(v) == drawn[key])
            if isinstance(d, Choice)
            else drawn[key]
            for key, d in candidate.space.items()
        }


def _every_point(space: Sequence[tuple[str, Dimension]]) -> Iterator[Point]:
    """Unlike `itertools.product`, it never holds a long range of whole numbers in memory."""
    if not space:
        yield {}
        return
    (key, dimension), *rest = space
    for value in dimensions.listed_values(dimension) or ():
        yield from ({key: value, **others} for others in _every_point(rest))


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
