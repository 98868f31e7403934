"""The sampler `gp`: tries next where a Gaussian process expects the most improvement.

With the ten or twenty trials that a budget allows, that finds the narrow ridge of good rates far
sooner than TPE does. Optuna's own Gaussian process would need PyTorch.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from scipy.spatial import distance
from sklearn import exceptions, gaussian_process
from sklearn.gaussian_process import kernels

from federated_opt.core import seeds
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution import stopping
from federated_opt.sweep.execution.schedulers import Turn
from federated_opt.sweep.planning.dimensions import Choice, Interval, Point, identity, is_a_rate
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results.outcomes import Outcome

_TRIALS_FOR_THE_RATES = 20  # Whole trials that a candidate spends before it varies other keywords.
_PROPOSALS = 400  # The points among which the process chooses.
_REACH = 0.2  # How far a widened search looks past the best trial, as a share of the range.
_FARTHEST = 1.5  # In ranges, beyond either end.
_FIRST_SPACING = 0.15  # Between trials, as a share of the ranges.
_STEPS = (0.02, 0.06, 0.15)  # The deviations of proposals around the best trial.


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
        self._rates = [key for key in rates if isinstance(self._space[key], Interval)]
        # The seed counts the candidate's own trials, so other candidates cannot change its search.
        self._rng = seeds.generator(plan.seed, seeds.Stream.SEARCH, len(turn.tried))

    def choose(self, evidence: Sequence[Outcome]) -> Point | None:
        """Returns the most promising point, or `None` if all have been tried."""
        known = [outcome for outcome in evidence if outcome.status != "failed"]
        is_informed = any(outcome.status == "completed" for outcome in known)
        if not is_informed or len(self._turn.tried) <= len(self._searched) + 1:
            return next(iter(self._untried([self._opening(known), *self._anywhere()])), None)
        scores = self._scores(known)
        best = known[int(np.argmin(scores))].point
        proposals = [*self._anywhere(), *(self._near(best) for _ in range(_PROPOSALS))]
        if not (proposals := self._untried(proposals)):
            return None
        proposals = self._apart_from_trials(proposals) or proposals
        promise = self._expected_improvement(known, scores, proposals)
        in_order = (proposals[index] for index in np.argsort(-promise, kind="stable"))
        return next((point for point in in_order if self._can_run(point)), None)

    def _untried(self, proposals: Sequence[Point]) -> list[Point]:
        return [point for point in proposals if identity(point) not in self._turn.seen]

    def _apart_from_trials(self, proposals: Sequence[Point]) -> list[Point]:
        """Leaves out what would nearly repeat a trial. The more trials, the nearer they may lie."""
        recent = self._features(self._turn.tried[-_PROPOSALS:])
        distances = distance.cdist(self._features(proposals), recent).min(axis=1)
        least = _FIRST_SPACING / len(self._turn.tried) ** max(0.5, 1 / len(self._searched))
        return [point for point, gap in zip(proposals, distances, strict=True) if gap >= least]

    def _opening(self, known: Sequence[Outcome]) -> Point:
        """Starts from the defaults, or the middle, and then spreads out."""
        count, keys = len(self._turn.tried), len(self._searched)
        if count == 0:
            defaults = {k: v for k, v in self._defaults.items() if self._space[k].holds(v)}
            return {**self._at([0.5] * keys), **defaults}
        if known and all(outcome.status == "diverged" for outcome in known) and self._rates:
            # Lower rates are the remedy, and with `widen` they may have to lie below the ranges.
            lower = max(0.5 - _REACH * count, -_FARTHEST if self._widens else 0)
            return self._at([lower if key in self._rates else 0.5 for key in self._searched])
        spread = stats.qmc.Halton(max(1, keys), seed=self._plan.seed).random(count)[-1]
        return self._at(0.15 + 0.7 * spread[:keys])

    def _anywhere(self) -> list[Point]:
        return list(map(self._at, self._rng.random((_PROPOSALS // 2, len(self._searched)))))

    def _near(self, best: Point) -> Point:
        rng, point = self._rng, {key: best[key] for key in self._space}
        step = rng.choice(_STEPS)
        for key in self._searched:
            if key not in self._rates and rng.random() > 2 / len(self._searched):
                continue  # With many keys, changing all at once would rarely improve.
            if isinstance(dimension := self._space[key], Choice):
                point[key] = dimension.value_at(rng.random())
                continue
            position, low, high = self._position(key, best[key]), 0.0, 1.0
            if self._widens:
                low = max(min(0, position - _REACH), -_FARTHEST)
                high = min(max(1, position + _REACH), 1 + _FARTHEST)
            value = dimension.value_at(float(np.clip(rng.normal(position, step), low, high)))
            point[key] = max(value, 0) if dimension.low >= 0 else value
        return point

    def _scores(self, known: Sequence[Outcome]) -> np.ndarray:
        """Returns what the process models: lower is better, and the good trials are spread out."""
        sign = self._metric.sign
        raw = [np.inf if outcome.score is None else sign * outcome.score for outcome in known]
        behind_the_best = np.nextafter(min(raw), np.inf)
        for index, outcome in enumerate(known):
            if outcome.status == "pruned":
                raw[index] = max(stopping.likely_end(outcome, self._metric), behind_the_best)
        # Ranks suit any metric, and a blown-up loss weighs no more than a poor one.
        return stats.norm.ppf((stats.rankdata(raw) - 0.5) / len(raw))

    def _expected_improvement(
        self, known: Sequence[Outcome], scores: np.ndarray, proposals: Sequence[Point]
    ) -> np.ndarray:
        # A running trial counts as a middling one, which keeps the next one away from it.
        running = self._turn.tried[len(self._turn.evidence) :]
        x = self._features([*(outcome.point for outcome in known), *running])
        y = np.concatenate([scores, np.zeros(len(running))])
        kernel = kernels.ConstantKernel(1.0, (0.5, 4.0)) * kernels.Matern(
            np.full(x.shape[1], 0.4), (0.15, 2.0), nu=2.5
        ) + kernels.WhiteKernel(0.02, (1e-3, 0.3))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", exceptions.ConvergenceWarning)  # The bounds are meant.
            process = gaussian_process.GaussianProcessRegressor(kernel).fit(x, y)
        mean, deviation = process.predict(self._features(proposals), return_std=True)
        deviation = np.sqrt(np.maximum(deviation**2 - process.kernel_.k2.noise_level, 1e-9))
        lead = (process.predict(x).min() - mean) / deviation
        return deviation * (lead * stats.norm.cdf(lead) + stats.norm.pdf(lead))

    def _features(self, points: Sequence[Point]) -> np.ndarray:
        columns: list[Any] = []
        for key in self._searched:
            positions = np.array([self._position(key, point[key]) for point in points])
            if isinstance(dimension := self._space[key], Choice) and not dimension.is_numeric:
                columns += [positions == self._position(key, v) for v in dimension.values]
            else:
                columns.append(positions)
        if len(self._rates) > 1:
            # The server steps on what the clients' rate made, so the product matters most.
            rates = np.array([[point[key] for key in self._rates] for point in points], float)
            columns.append(np.log10(np.maximum(rates, 1e-30)).sum(axis=1) / 4)
        return np.array(columns, float).T

    def _position(self, key: str, value: Any) -> float:
        """A default of zero lies a little below a range of logarithms."""
        position = self._space[key].position_of(value)
        return position if math.isfinite(position) else -_REACH

    def _at(self, positions: Any) -> Point:
        at = dict(zip(self._searched, map(float, positions), strict=True))
        return {
            k: d.value_at(at[k]) if k in at else self._defaults[k] for k, d in self._space.items()
        }

    def _can_run(self, point: Point) -> bool:
        is_inside = all(self._space[key].holds(point[key]) for key in self._searched)
        return is_inside or self._plan.is_valid(self._turn.candidate.tables(point))
