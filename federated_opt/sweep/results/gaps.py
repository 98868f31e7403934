"""How far one outcome is behind another, and whether the seeds can tell that from chance."""

import math
from typing import NamedTuple

import numpy as np

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.results.outcomes import Outcome

_CONFIDENCE = 0.95


class Gap(NamedTuple):
    """How much worse a rival's mean is than the best one's.

    Attributes:
        interval: Its 95% confidence interval, if the seeds allow one.
    """

    size: float
    interval: tuple[float, float] | None

    @property
    def is_clear(self) -> bool | None:
        """Whether the interval lies above zero, or `None` without one."""
        return None if self.interval is None else self.interval[0] > 0

    def __str__(self) -> str:
        if self.interval is None:
            return rounded(self.size, 3)
        low, high = (rounded(end, 2) for end in self.interval)
        return f"{rounded(self.size, 3)} ({low} to {high})"


def rounded(value: float, digits: int) -> str:
    """Rounds to significant digits, without writing 410 as 4.1e+02."""
    nearest = float(f"{value:.{digits}g}")
    return f"{nearest:g}"


def between(best: Outcome, rival: Outcome, metric: Metric) -> Gap:
    """Returns the gap, with the interval of a paired t-test or else of Welch's.

    A seed gives both the same data and cohorts, so scores of the same seeds are paired.
    """
    ours, theirs = (metric.sign * np.array(outcome.scores) for outcome in (best, rival))
    size = float(theirs.mean() - ours.mean())
    if min(len(ours), len(theirs)) < 2 or not (np.ptp(ours) or np.ptp(theirs)):
        return Gap(size, None)  # Seeds that change nothing count as one.
    from scipy import stats  # It is slow to import, and needed with several seeds only.

    # Differences that happen to be equal, as of accuracies on few rows, would claim certainty.
    is_paired = [one.seed for one in best.seeds] == [one.seed for one in rival.seeds]
    if is_paired and np.ptp(theirs - ours) > 1e-12 * abs(size):
        error, freedom = stats.sem(theirs - ours), len(ours) - 1.0
    else:
        variances = [(stats.sem(scores) ** 2, len(scores) - 1) for scores in (ours, theirs)]
        error = math.sqrt(sum(variance for variance, _ in variances))
        freedom = error**4 / sum(variance**2 / count for variance, count in variances)
    low, high = stats.t.interval(_CONFIDENCE, freedom, loc=size, scale=error)
    return Gap(size, (float(low), float(high)))
