"""The sampler `gp`: tries next where a Gaussian process expects the most improvement.

With the ten or twenty trials that a budget allows, that finds the narrow ridge of good rates far
sooner than TPE does. Optuna's own Gaussian process would need PyTorch.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats
from scipy.spatial import distance
from sklearn import exceptions, gaussian_process
from sklearn.gaussian_process import kernels

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution import stopping
from federated_opt.sweep.planning.candidates import Candidate, Point
from federated_opt.sweep.planning.dimensions import Choice, Dimension, Interval, as_param
from federated_opt.sweep.results.outcomes import Outcome

_PROPOSALS = 400  # The points among which the process chooses.
_REACH = 0.2  # How far a widened search looks past the best trial, as a share of the range.
_FARTHEST = 1.5  # In ranges, beyond either end.
_FIRST_SPACING = 0.15  # Between trials, as a share of the ranges.
_STEPS = (0.02, 0.06, 0.15)  # The deviations of proposals around the best trial.


@dataclasses.dataclass(frozen=True)
class Surrogate:
    """Chooses one candidate's trials.

    Attributes:
        searched: The keys to vary. Others keep their defaults.
        widens: Whether it may leave the ranges.
        is_valid: Returns whether a point outside the ranges can be run.
        seed: Orders the first trials, which are spread out before anything is known.
    """

    candidate: Candidate
    searched: Sequence[str]
    widens: bool
    is_valid: Callable[[Point], bool]
    metric: Metric
    seed: int

    def choose(
        self,
        evidence: Sequence[Outcome],
        tried: Sequence[Point],
        running: Sequence[Point],
        rng: np.random.Generator,
    ) -> Point | None:
        """Returns the next point, or `None` if all have been tried.

        Args:
            evidence: Finished trials.
            tried: The points of all earlier trials.
            running: Those of them whose results this trial does not wait for.
            rng: This trial's own generator.
        """
        seen = set(map(self._identity, tried))
        known = [outcome for outcome in evidence if outcome.status != "failed"]
        is_informed = any(outcome.status == "completed" for outcome in known)
        if not is_informed or len(tried) <= len(self.searched) + 1:
            proposals = [self._opening(len(tried), known), *self._anywhere(rng)]
            return next((p for p in proposals if self._identity(p) not in seen), None)

        scores = self._scores(known)
        best = known[int(np.argmin(scores))].point
        proposals = [*self._anywhere(rng), *self._around(best, rng)]
        proposals = [point for point in proposals if self._identity(point) not in seen]
        if not proposals:
            return None
        proposals = self._apart_from(tried, proposals) or proposals
        promise = self._expected_improvement(known, scores, running, proposals)
        in_order = (proposals[index] for index in np.argsort(-promise, kind="stable"))
        return next((p for p in in_order if self._is_inside(p) or self.is_valid(p)), None)

    def _apart_from(self, tried: Sequence[Point], proposals: Sequence[Point]) -> list[Point]:
        """Leaves out what would nearly repeat a trial. The more trials, the nearer they may lie."""
        recent = self._features(tried[-_PROPOSALS:])
        distances = distance.cdist(self._features(proposals), recent).min(axis=1)
        least = _FIRST_SPACING / len(tried) ** max(0.5, 1 / len(self.searched))
        return [point for point, gap in zip(proposals, distances, strict=True) if gap >= least]

    def _opening(self, index: int, known: Sequence[Outcome]) -> Point:
        """Starts from the defaults, or the middle, and then spreads out."""
        if index == 0:
            defaults = {k: v for k, v in self.candidate.defaults.items() if self._holds(k, v)}
            return {**self._at([0.5] * len(self.searched)), **defaults}
        if known and all(outcome.status == "diverged" for outcome in known) and self._rates:
            # Lower rates are the remedy, and with `widens` they may have to lie below the ranges.
            place = max(0.5 - _REACH * index, -_FARTHEST if self.widens else 0)
            places = [place if key in self._rates else 0.5 for key in self.searched]
            return self._at(places)
        spread = stats.qmc.Halton(max(1, len(self.searched)), seed=self.seed).random(index)[-1]
        return self._at(0.15 + 0.7 * spread[: len(self.searched)])

    def _anywhere(self, rng: np.random.Generator) -> list[Point]:
        return [self._at(places) for places in rng.random((_PROPOSALS // 2, len(self.searched)))]

    def _around(self, best: Point, rng: np.random.Generator) -> list[Point]:
        points = []
        for _ in range(_PROPOSALS):
            point, step = {key: best[key] for key in self.candidate.space}, rng.choice(_STEPS)
            for key in self.searched:
                dimension = self.candidate.space[key]
                if key not in self._rates and rng.random() > 2 / len(self.searched):
                    continue  # With many keys, changing all at once would rarely improve.
                if isinstance(dimension, Choice):
                    point[key] = _value_at(dimension, rng.random())
                    continue
                place = _place(dimension, best[key])
                low, high = (0.0, 1.0)
                if self.widens:
                    low, high = min(0, place - _REACH), max(1, place + _REACH)
                    low, high = max(low, -_FARTHEST), min(high, 1 + _FARTHEST)
                value = dimension.value_at(float(np.clip(rng.normal(place, step), low, high)))
                point[key] = max(value, 0) if dimension.low >= 0 else value
            points.append(point)
        return points

    def _scores(self, known: Sequence[Outcome]) -> np.ndarray:
        """Returns what the process models: lower is better, and the good trials are spread out."""
        sign, completed = self.metric.sign, [o for o in known if o.score is not None]
        best = min(sign * (outcome.score or 0) for outcome in completed)
        end = completed[0].curves[0][-1][0]

        def raw(outcome: Outcome) -> float:
            if outcome.status == "pruned":
                return max(
                    stopping.likely_end(outcome, end, self.metric), np.nextafter(best, np.inf)
                )
            return np.inf if outcome.score is None else sign * outcome.score

        # Ranks suit any metric, and a blown-up loss weighs no more than a poor one.
        ranks = stats.rankdata([raw(outcome) for outcome in known])
        return stats.norm.ppf((ranks - 0.5) / len(ranks))

    def _expected_improvement(
        self,
        known: Sequence[Outcome],
        scores: np.ndarray,
        running: Sequence[Point],
        proposals: Sequence[Point],
    ) -> np.ndarray:
        # A running trial counts as a middling one, which keeps the next one away from it.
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
        for key in self.searched:
            dimension = self.candidate.space[key]
            places = np.array([_place(dimension, point[key]) for point in points])
            if isinstance(dimension, Choice) and not dimension.is_numeric:
                columns += [places == _place(dimension, value) for value in dimension.values]
            else:
                columns.append(places)
        if len(self._rates) > 1:
            # The server steps on what the clients' rate made, so the product matters most.
            product = [np.log10([max(p[key], 1e-30) for key in self._rates]).sum() for p in points]
            columns.append(np.array(product) / 4)
        return np.array(columns, float).T

    @property
    def _rates(self) -> list[str]:
        space = self.candidate.space
        return [k for k in self.searched if is_a_rate(k) and isinstance(space[k], Interval)]

    def _at(self, places: Any) -> Point:
        space = self.candidate.space
        chosen = {k: _value_at(space[k], p) for k, p in zip(self.searched, places, strict=True)}
        return {
            key: chosen[key] if key in chosen else self.candidate.defaults[key] for key in space
        }

    def _holds(self, key: str, value: Any) -> bool:
        dimension = self.candidate.space[key]
        if isinstance(dimension, Choice):
            return value in dimension.values
        return isinstance(value, int | float) and dimension.low <= value <= dimension.high

    def _is_inside(self, point: Point) -> bool:
        return all(self._holds(key, point[key]) for key in self.searched)

    def _identity(self, point: Point) -> tuple[Any, ...]:
        return tuple(as_param(point[key]) for key in self.candidate.space)


def is_a_rate(key: str) -> bool:
    """Returns whether a swept key is an optimizer's rate, or the level of its schedule."""
    return key.removesuffix(".value") in ("client.learning_rate", "server.learning_rate")


def _place(dimension: Dimension, value: Any) -> float:
    if isinstance(dimension, Choice):
        return (_in_order(dimension).index(value) + 0.5) / len(dimension.values)
    place = dimension.place_of(value)
    return place if np.isfinite(place) else -_REACH  # A default of zero, below a range of logs.


def _value_at(dimension: Dimension, place: float) -> Any:
    if isinstance(dimension, Choice):
        return _in_order(dimension)[int(place * len(dimension.values))]
    return dimension.value_at(float(place))


def _in_order(choice: Choice) -> list[Any]:
    return sorted(choice.values) if choice.is_numeric else choice.values
