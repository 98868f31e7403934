"""What a candidate's trials show of its space: its cliffs, and what the search may have missed."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.dimensions import Choice, Dimension, as_param
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome

_TOP = 5  # The best trials, whose spread bounds what a search has missed.
_LEAST_SPACING = 0.125  # Between those, as a share of the spacing of evenly spread trials.
_NEIGHBOURS = 3
# How far a cliff may move from seed to seed: in decades, or as a share of a range or of a value.
_DECADES, _OF_RANGE, _OF_VALUE, _MOST_OF_RANGE = 0.4, 0.15, 0.2, 0.4
_SEPARATION = 0.9  # A key marks a cliff if it orders this share of the diverged and held pairs.


class Landscape:
    """The trials of one candidate in its space.

    Attributes:
        completed: Those with a score, best first.
        varied: The keys in which any two of them differ.
    """

    def __init__(
        self, space: Mapping[str, Dimension], trials: Sequence[Outcome], metric: Metric
    ) -> None:
        self._space, self._metric = space, metric
        self._trials = [trial for trial in trials if trial.status != "failed"]
        self.completed = outcomes.ranked(trials, metric)
        self.varied = [k for k in space if len({as_param(t.point[k]) for t in self._trials}) > 1]
        self._numeric = [key for key in self.varied if space[key].is_numeric]
        self._is_exhausted = len(self._trials) >= dimensions.count_points(space)

    @property
    def has_room(self) -> bool:
        """Whether a better setting may lie between or beside those that were tried."""
        return bool(self._numeric) or not self._is_exhausted

    @functools.cached_property
    def spread(self) -> float:
        """How much better the best trial is than the fifth best of those that lie apart."""
        top = self._top
        return self._metric.sign * (top[-1].scored - top[0].scored) if top else 0.0

    def miss(self, risk: float) -> float:
        """Bounds how much better than the best trial the best setting is, but for this risk.

        Near a smooth optimum in d dimensions, the share of the space within a gap g of it grows as
        g^(d/2). For the n best of random trials, (gap of the first / gap of the last)^(d/2) is then
        the least of n - 1 uniform numbers, which gives the factor below. A full grid has no holes
        to be unlucky with, and the optimum is no farther from its best cell than the neighbours.
        """
        if len(self._top) < 2:
            return math.inf
        if self._is_exhausted:
            return self.spread
        ratio = (1 - risk ** (1 / (len(self._top) - 1))) ** (2 / max(1, len(self.varied)))
        return self.spread * ratio / (1 - ratio)

    def depth(self, trial: Outcome) -> float:
        """Returns the mean rank of a trial's nearest neighbours. It is low in a good region."""
        ranks = {other.name: rank for rank, other in enumerate(self.completed)}
        others = [other for other in self._trials if other is not trial]
        distances = np.linalg.norm(self._places(others) - self._places([trial]), axis=1)
        nearest = np.argsort(distances, kind="stable")[:_NEIGHBOURS]
        return sum(ranks.get(others[n].name, len(ranks)) for n in nearest) / _NEIGHBOURS

    def clearances(self, lost: Sequence[Outcome]) -> dict[str, float]:
        """Returns each completed trial's distance from divergence. Below 1 it is beside a cliff.

        Args:
            lost: The completed trials that have diverged on a later seed.
        """
        gone, trials = {trial.name for trial in lost}, self._trials
        fell = np.array([trial.status == "diverged" or trial.name in gone for trial in trials])
        nearest = np.full(len(trials), np.inf)
        if fell.any() and self._numeric:
            values, margins = self._on_scales()
            kinds = np.array([self._kind(trial) for trial in trials])
            for index in np.flatnonzero(fell):
                apart = np.linalg.norm((values - values[index]) / margins[index], axis=1)
                nearest = np.minimum(nearest, np.where(kinds == kinds[index], apart, np.inf))
            nearest = np.minimum(nearest, self._along_the_cliff(values, margins, fell))
        return {trial.name: float(value) for trial, value in zip(trials, nearest, strict=True)}

    @functools.cached_property
    def _top(self) -> list[Outcome]:
        """The best trials. One right beside a better one shows nothing new, and is passed over."""
        pool = self.completed
        if self._is_exhausted:  # Each name in a list has had its own grid.
            pool = [trial for trial in pool if self._kind(trial) == self._kind(pool[0])]
        least = _LEAST_SPACING / max(1, len(self._trials)) ** (1 / max(1, len(self.varied)))
        top: list[Outcome] = []
        for trial in pool:
            distances = np.linalg.norm(self._places(top) - self._places([trial]), axis=1)
            if (distances >= least).all():
                top.append(trial)
            if len(top) == _TOP:
                break
        return top

    def _kind(self, trial: Outcome) -> str:
        """Returns the values of the keys that have no order."""
        return repr([trial.point[key] for key in self.varied if key not in self._numeric])

    def _places(self, trials: Sequence[Outcome]) -> np.ndarray:
        """Returns a row for each trial, with each key's range as its unit."""
        rows = [[self._space[k].position_of(t.point[k]) for k in self.varied] for t in trials]
        return np.nan_to_num(np.reshape(rows, (len(trials), len(self.varied))), neginf=-1)

    def _on_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the trials' numbers, each on its key's scale, and a cliff's reach at each."""
        columns, margins = [], []
        for key in self._numeric:
            values = np.array([trial.point[key] for trial in self._trials], float)
            ends = np.array(self._space[key].extremes(), float)
            if self._is_logarithmic(key):
                values, ends = (np.log10(np.maximum(v, ends.min() / 100)) for v in (values, ends))
                reach = np.full(len(values), _DECADES)
            else:
                reach = np.maximum(_OF_RANGE * np.ptp(ends), _OF_VALUE * np.abs(values))
            columns.append(values)
            margins.append(np.minimum(reach, _MOST_OF_RANGE * np.ptp(ends)))
        return np.array(columns).T, np.array(margins).T

    def _is_logarithmic(self, key: str) -> bool:
        if not isinstance(dimension := self._space[key], Choice):
            return dimension.log
        return 0 < 10 * min(dimension.values) <= max(dimension.values)

    def _along_the_cliff(
        self, values: np.ndarray, margins: np.ndarray, fell: np.ndarray
    ) -> np.ndarray | float:
        """Returns the distances along the key that tells best which trials diverge, if any.

        Few trials lie near each other in several dimensions, and one cliff may cross all of them.
        Where several keys tell it equally well, a trial must be near along each of them.
        """
        if fell.all():
            return math.inf
        axes = list(zip(values.T, margins.T, strict=True))
        are_rates = [dimensions.is_a_rate(k) and self._is_logarithmic(k) for k in self._numeric]
        if sum(are_rates) > 1:  # The server steps on what the clients' rate made.
            axes.append((values[:, are_rates].sum(axis=1), margins[:, are_rates].max(axis=1)))
        axes += [(-line, reach) for line, reach in axes]
        shares = [
            np.searchsorted(np.sort(line[~fell]), line[fell]).mean() / np.count_nonzero(~fell)
            for line, _ in axes
        ]
        if max(shares) < _SEPARATION:
            return math.inf
        best = [axis for axis, share in zip(axes, shares, strict=True) if share == max(shares)]
        return np.max([_below_the_cliff(*axis, fell) for axis in best], axis=0)


def _below_the_cliff(line: np.ndarray, reach: np.ndarray, fell: np.ndarray) -> np.ndarray:
    """Returns how far each value lies below the lowest from which on most trials diverged."""
    order = np.argsort(-line, kind="stable")
    mostly_fell = np.cumsum(np.where(fell[order], 1, -1)) > 0
    if not len(beyond := order[mostly_fell & fell[order]]):
        return np.full(len(line), np.inf)
    return np.maximum(line[beyond[-1]] - line, 0) / reach[beyond[-1]]
