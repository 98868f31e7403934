"""How far one entry is behind another, with an interval that covers every source of luck.

The seeds and the rows each have a t-interval. Their half-widths are added in quadrature, which is
Banerjee's conservative interval for a sum of two unknown variances. What a search may have missed
is no noise around zero, so it is added whole, on its own side.
"""

import math
from typing import NamedTuple

import numpy as np

from federated_opt.sweep.results.entries import Entry
from federated_opt.sweep.results.outcomes import Outcome

_RISK = 0.05  # That any candidate in a whole table is wrongly called behind.
_WELCH_BELOW = 0.005  # At a higher risk the paired test has power enough, and stands alone.


class Gap(NamedTuple):
    """How much worse a rival's mean is than the leader's.

    Attributes:
        interval: Its confidence interval, if the seeds allow one.
        doubt: What widens that most: "seeds", "rows" or "search".
    """

    size: float
    interval: tuple[float, float] | None
    doubt: str = "seeds"

    @property
    def is_clear(self) -> bool:
        """Whether the interval lies above zero."""
        return self.interval is not None and self.interval[0] > 0

    def __str__(self) -> str:
        if self.interval is None or not any(map(math.isfinite, self.interval)):
            return rounded(self.size, 3)
        low, high = (rounded(end, 2) for end in self.interval)
        return f"{rounded(self.size, 3)} ({low} to {high})"


def rounded(value: float, digits: int) -> str:
    """Rounds to significant digits, without writing 410 as 4.1e+02."""
    nearest = float(f"{value:.{digits}g}")
    return f"{nearest:g}"


def between(leader: Entry, rival: Entry, rivals: int, tables: int = 1) -> Gap:
    """Returns the gap between two entries that have a score.

    Args:
        leader: The one with the best score.
        rival: The other.
        rivals: How many entries are compared, these two included.
        tables: How many such comparisons share the risk.
    """
    ours, theirs = leader.result, rival.result
    assert ours is not None and theirs is not None
    size = leader.metric.sign * (theirs.scored - ours.scored) + 0.0
    is_varied = np.ptp(ours.scores) or np.ptp(theirs.scores) or ours.seeds[0].shifts
    if min(len(ours.scores), len(theirs.scores)) < 2 or not is_varied:
        return Gap(size, None)  # Seeds that change nothing count as one.

    # Any entry might have led any other, with any of the settings that the same luck has judged.
    # Fresh seeds bring no fresh rows, so those have judged all of its trials.
    risk = _RISK / (tables * rivals * (rivals - 1))
    seeds = _of_seeds(ours, theirs, risk / leader.looks)
    rows = _of_rows(ours, theirs, risk / len(leader.landscape.completed))
    search, search_of_leader = (
        one.miss(_RISK / (tables * rivals), other.landscape.spread)
        for one, other in ((rival, leader), (leader, rival))
    )
    noise, doubts = math.hypot(seeds, rows), {"seeds": seeds, "rows": rows, "search": search}
    interval = size - noise - search, size + noise + search_of_leader
    return Gap(size, interval, max(doubts, key=doubts.__getitem__))


def is_gain_clear(entry: Entry) -> bool:
    """Returns whether an entry's winner and its default settings differ by more than chance."""
    if not (entry.gain and entry.result and entry.default):
        return False
    default = Entry([entry.default], entry.metric)
    pair = (entry, default) if entry.gain > 0 else (default, Entry([entry.result], entry.metric))
    return between(*pair, rivals=2).is_clear


def _of_seeds(ours: Outcome, theirs: Outcome, risk: float) -> float:
    """Returns the half-width of a paired t-test, or of Welch's.

    A seed gives both the same data and cohorts, so scores of the same seeds are paired. But few
    seeds leave that test few degrees of freedom, which at a small risk costs more than pairing
    gains. Welch's test then takes over, though never with less than the paired error.
    """
    from scipy import stats  # It is slow to import, and needed with several seeds only.

    a, b = np.array(ours.scores), np.array(theirs.scores)
    variances = [(scores.var(ddof=1) / len(scores), len(scores) - 1) for scores in (a, b)]
    if not (error := math.sqrt(sum(variance for variance, _ in variances))):
        return 0.0
    freedom = 1 / sum((variance / error**2) ** 2 / count for variance, count in variances)
    # Differences that happen to be equal, as of accuracies on few rows, would claim certainty.
    if not _are_paired(ours, theirs) or np.ptp(b - a) <= 1e-12 * abs(np.mean(b - a)):
        return float(stats.t.isf(risk, freedom) * error)
    paired = stats.sem(b - a)
    welch = stats.t.isf(min(risk, _WELCH_BELOW), freedom) * max(error, paired)
    return float(min(stats.t.isf(risk, len(a) - 1) * paired, welch))


def _of_rows(ours: Outcome, theirs: Outcome, risk: float) -> float:
    """Returns the half-width for the luck of the rows, which all seeds share.

    It is that of a jackknife, which leaves out one group of rows at a time.
    """
    from scipy import stats

    if any(seed.is_flattered for seed in (*ours.seeds, *theirs.seeds)):
        return math.inf
    are_redrawn = len({seed.rows for seed in ours.seeds}) > 1 and _are_paired(ours, theirs)
    if not all(seed.shifts for seed in (*ours.seeds, *theirs.seeds)):
        return _without_shifts(ours, theirs, risk, are_redrawn)
    a, b = (np.array([seed.shifts for seed in one.seeds], float) for one in (ours, theirs))
    has_rows = ~np.isnan(np.concatenate([a, b])).all(axis=0)
    a, b = np.nan_to_num(a[:, has_rows]), np.nan_to_num(b[:, has_rows])
    freedom = np.count_nonzero(has_rows) - 1
    variance = freedom * np.var(b.mean(axis=0) - a.mean(axis=0))
    if are_redrawn:  # A row's luck counts twice: it scores some seeds, and trains the others.
        variance *= 2
    return float(stats.t.isf(risk, freedom) * math.sqrt(variance))


def _without_shifts(ours: Outcome, theirs: Outcome, risk: float, are_redrawn: bool) -> float:
    """Where each seed has drawn its own rows, Nadeau and Bengio's correction needs only scores."""
    from scipy import stats

    if ours.is_of_a_pipeline:
        return 0.0  # Its rows are not known, and the summary says so.
    if not (are_redrawn and (share := ours.experiment["data"].get("validation_fraction"))):
        return math.inf
    deviation = np.std(np.subtract(theirs.scores, ours.scores), ddof=1)
    return float(stats.t.isf(risk, len(ours.scores) - 1) * deviation * (share / (1 - share)) ** 0.5)


def _are_paired(ours: Outcome, theirs: Outcome) -> bool:
    return [seed.seed for seed in ours.seeds] == [seed.seed for seed in theirs.seeds]
