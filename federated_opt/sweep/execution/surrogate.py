"""The sampler `gp`: tries next where a Gaussian process expects the most improvement.

It starts at the rates that are thought best, and moves from its best trial in steps of limited
length. Optuna's own Gaussian process would need PyTorch.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from scipy.spatial import distance

from federated_opt.core import seeds
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution import curve_model
from federated_opt.sweep.execution.schedulers import Turn
from federated_opt.sweep.planning import dimensions, starts
from federated_opt.sweep.planning.dimensions import Choice, Interval, Point, identity, is_a_rate
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome

_TRIALS_FOR_THE_RATES = 20  # Whole trials that a candidate spends before it varies other keywords.
_PROPOSALS = 400  # The points among which the process chooses.
_FARTHEST = 1.5  # In ranges, beyond either end.

# A key's unit is the distance over which the figure changes much.
_DECADES_IN_A_UNIT = {"client": 1.2, "server": 1.0}
_RANGE_IN_A_UNIT = 0.5  # For any other key, and at most for a rate.
_STEPS = (0.15, 0.3, 0.6)  # The deviations of proposals around the best trial, in units.
_REACH = 0.8  # The longest step from the best trial, in units.
_FIRST_SPACING = 0.4  # Between trials, in units.
_TRIALS_NEAR_THE_BEST = 8  # From then on, a proposal may lie anywhere in the ranges.

# What is expected before any trial.
_RIDGE = 0.35  # How much of a change in the clients' rate an adaptive server passes on.
_BOWL, _RIDGE_IN_THE_BOWL = 0.7, 0.3  # Around the server's starting rate.
_SLOPE, _USUAL_STEADINESS = 1.5, 0.65  # Towards higher rates after a steady curve.


class Surrogate:
    """Chooses the point of one turn."""

    def __init__(self, plan: Plan, turn: Turn, metric: Metric) -> None:
        candidate = turn.candidate
        self._plan, self._turn, self._metric, self._space = plan, turn, metric, candidate.space
        self._widens, self._defaults = plan.widens(candidate), candidate.defaults or {}
        rates = [key for key in self._space if is_a_rate(key)]
        self._searched = list(self._space)  # Other keys keep their defaults.
        if candidate.is_declared and turn.spent < _TRIALS_FOR_THE_RATES and rates:
            self._searched = [k for k in self._space if k in rates or k not in self._defaults]
        self._rates = {
            key.partition(".")[0]: key
            for key in rates
            if isinstance(dimension := self._space[key], Interval) and dimension.log
        }
        self._ridge = 1.0 if starts.steps_in_proportion(candidate) else _RIDGE
        # The seed counts the candidate's own trials, so other candidates cannot change its search.
        self._rng = seeds.generator(plan.seed, seeds.Stream.SEARCH, len(turn.tried))

    def choose(self, evidence: Sequence[Outcome]) -> Point | None:
        """Returns the most promising point, or `None` if all have been tried."""
        known = [outcome for outcome in evidence if outcome.status != "failed"]
        ranked, tried = outcomes.ranked(known, self._metric), self._turn.tried
        if tried and not self._searched:
            return None
        if len(tried) == 1 and (defaults := self._untried(self._affordable_defaults())):
            return defaults[0]
        # Nothing is known of other keys than the rates, so a trial for each spreads out first.
        unknown_keys = len(self._searched) - len(self._rates)
        if not ranked or len(tried) <= unknown_keys + bool(unknown_keys):
            return next(iter(self._untried([self._opening(known), *self._anywhere()])), None)
        proposals = [self._near(ranked[0].point) for _ in range(_PROPOSALS)]
        if unknown_keys or len(tried) >= _TRIALS_NEAR_THE_BEST:
            proposals += self._anywhere()
        if not (proposals := self._untried(proposals)):
            return None
        proposals = self._apart_from_trials(proposals) or proposals
        running = tried[len(self._turn.evidence) :]
        describe = functools.partial(self._describe, ranked[0])
        promise = curve_model.expected_improvement(
            known, running, proposals, self._metric, describe
        )
        in_order = (proposals[index] for index in np.argsort(-promise, kind="stable"))
        return next((point for point in in_order if self._can_run(point)), None)

    @functools.cached_property
    def _start(self) -> Point:
        """The rates that are thought best, and the defaults, as far as the ranges allow them."""
        start = {k: v for k, v in self._defaults.items() if self._space[k].holds(v)}
        for key, rate in starts.rates_of(candidate := self._turn.candidate).items():
            # A range that leaves out the usual rate says more than that rate does.
            if candidate.scouted or self._space[key].holds(rate):
                start[key] = self._value_at(key, self._position(key, rate))
        return start

    def _affordable_defaults(self) -> list[Point]:
        """With trials to spare, the defaults get one, so that no winner is worse than they are."""
        share = self._plan.share(self._turn.candidate)
        are_allowed = all(d.holds(self._defaults.get(key)) for key, d in self._space.items())
        has_enough = share.rounds > dimensions.FEW_TRIALS * share.trial
        return [self._defaults] if are_allowed and has_enough else []

    def _untried(self, proposals: Sequence[Point]) -> list[Point]:
        return [point for point in proposals if identity(point) not in self._turn.seen]

    def _apart_from_trials(self, proposals: Sequence[Point]) -> list[Point]:
        """Leaves out what would nearly repeat a trial. The more trials, the nearer they may lie."""
        recent = self._features(self._turn.tried[-_PROPOSALS:])
        distances = distance.cdist(self._features(proposals), recent).min(axis=1)
        least = _FIRST_SPACING / len(self._turn.tried) ** max(0.5, 1 / len(self._searched))
        return [point for point, gap in zip(proposals, distances, strict=True) if gap >= least]

    def _opening(self, known: Sequence[Outcome]) -> Point:
        """Starts from what is thought best, or from the middle, and then spreads out."""
        count, keys = len(self._turn.tried), len(self._searched)
        start = {**self._at([0.5] * keys), **self._start}
        if count == 0:
            return start
        if known and all(outcome.status == "diverged" for outcome in known) and self._rates:
            # Lower rates are the remedy, and more often that of the clients.
            for role, key in self._rates.items():
                units = count * (1.0 if role == "client" or len(self._rates) == 1 else 0.25)
                position = self._position(key, start[key]) - units * self._unit(key)
                start[key] = self._value_at(key, position)
            return start
        spread = stats.qmc.Halton(max(1, keys), seed=self._plan.seed).random(count)[-1]
        return self._at(0.15 + 0.7 * spread[:keys])

    def _anywhere(self) -> list[Point]:
        return list(map(self._at, self._rng.random((_PROPOSALS // 2, len(self._searched)))))

    def _near(self, best: Point) -> Point:
        rng, point = self._rng, {key: best[key] for key in self._space}
        steps = rng.normal(0, _STEPS[rng.integers(len(_STEPS))], len(self._searched))
        steps *= min(1, _REACH / math.hypot(*steps))
        for key, step in zip(self._searched, steps, strict=True):
            if not is_a_rate(key) and rng.random() > 2 / len(self._searched):
                continue  # With many keys, changing all at once would rarely improve.
            if isinstance(dimension := self._space[key], Choice):
                point[key] = dimension.value_at(rng.random())
            else:
                position = self._position(key, best[key]) + step * self._unit(key)
                point[key] = self._value_at(key, position)
        return point

    def _describe(self, best: Outcome, points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the points' features, and how much worse than usual each is expected to be."""
        prior = np.zeros(len(points))
        if self._rates.get("server") in self._start:
            client, server = self._decades(points, self._start)
            prior += _BOWL * (server + _RIDGE_IN_THE_BOWL * self._ridge * client) ** 2
        # A curve that falls steadily asks for higher rates, and one that jumps for lower ones.
        if math.isfinite(steadiness := curve_model.steadiness(best, self._metric)):
            higher = np.tanh(sum(self._decades(points, best.point)))
            prior -= _SLOPE * (steadiness - _USUAL_STEADINESS) * higher
        return self._features(points), prior

    def _decades(self, points: Sequence[Point], origin: Point) -> list[np.ndarray]:
        """Returns how far the clients' and the server's rates lie above those of the origin."""
        return [
            np.log10([point[key] / origin[key] for point in points])
            if (key := self._rates.get(role)) in origin
            else np.zeros(len(points))
            for role in _DECADES_IN_A_UNIT
        ]

    def _features(self, points: Sequence[Point]) -> np.ndarray:
        columns: dict[Any, Any] = {}
        for key in self._searched:
            positions = np.array([self._position(key, point[key]) for point in points])
            if isinstance(dimension := self._space[key], Choice) and not dimension.is_numeric:
                for place, value in enumerate(dimension.values):
                    columns[key, place] = positions == self._position(key, value)
            else:
                columns[key] = positions / self._unit(key)
        if len(self._rates) > 1:
            # The server steps on what the clients' rate made, so their product matters most.
            client, server = self._rates["client"], self._rates["server"]
            in_decades = [self._unit(key) * self._width(key) for key in (client, server)]
            columns[server] += self._ridge * columns[client] * in_decades[0] / in_decades[1]
        return np.array(list(columns.values()), float).T

    def _unit(self, key: str) -> float:
        """Returns a key's unit as a share of its range."""
        if key not in self._rates.values():
            return _RANGE_IN_A_UNIT
        return min(_RANGE_IN_A_UNIT, _DECADES_IN_A_UNIT[key.partition(".")[0]] / self._width(key))

    def _width(self, key: str) -> float:
        low, high = self._space[key].extremes()
        return math.log10(high / low)

    def _position(self, key: str, value: Any) -> float:
        """A default of zero lies a little below a range of logarithms."""
        position = self._space[key].position_of(value)
        return position if math.isfinite(position) else -0.2

    def _value_at(self, key: str, position: float) -> Any:
        """Returns the value at a position, or at the nearest that the search may try."""
        beyond, dimension = _FARTHEST if self._widens else 0, self._space[key]
        value = dimension.value_at(min(max(position, -beyond), 1 + beyond))
        return max(value, 0) if dimension.extremes()[0] >= 0 else value

    def _at(self, positions: Any) -> Point:
        at = dict(zip(self._searched, map(float, positions), strict=True))
        return {
            k: d.value_at(at[k]) if k in at else self._defaults[k] for k, d in self._space.items()
        }

    def _can_run(self, point: Point) -> bool:
        is_inside = all(self._space[key].holds(point[key]) for key in self._searched)
        return is_inside or self._plan.is_valid(self._turn.candidate.tables(point))
