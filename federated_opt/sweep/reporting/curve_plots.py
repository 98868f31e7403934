"""Learning curves, by round and by the bytes sent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.sweep.reporting.plot_style import Names, annotate, look, use_logarithms
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking

_WIDE_RANGE = 30  # Figures that span more than this factor get a logarithmic axis.


class Line(NamedTuple):
    """What to draw, its name in the legend, and the number that gives it its look."""

    outcome: Outcome
    label: str
    number: int


def curves(ranking: Ranking, lines: Sequence[Line], names: Names, by_bytes: bool) -> Figure:
    """The mean over seeds in a band of one standard deviation, by round or by the bytes sent."""
    figure = Figure()
    axes, legend = figure.subplots(), {}
    for outcome, label, number in lines:
        if by_bytes and not outcome.sends:
            continue
        rounds, style = _shared_rounds(outcome), look(number)
        values = _by_seed(outcome, rounds, [[v for _, v in s.curve] for s in outcome.seeds])
        x, mean = rounds, values.mean(axis=0)
        if by_bytes:
            x = _by_seed(outcome, rounds, [seed.traffic for seed in outcome.seeds]).mean(axis=0)
        legend[axes.plot(x, mean, markevery=max(1, len(x) // 10), **style)[0]] = label
        if len(values) > 1:
            spread = values.std(axis=0, ddof=1)
            axes.fill_between(
                x, mean - spread, mean + spread, color=style["color"], alpha=0.1, lw=0
            )
    means = np.concatenate([line.get_ydata() for line in legend])
    if not ranking.metric.higher_is_better and 0 < _WIDE_RANGE * means.min() < means.max():
        use_logarithms(axes, "y")
        axes.set_ylim(means.min() / 1.3, means.max() * 1.3)
    if by_bytes:
        totals = [np.max(line.get_xdata()) for line in legend]
        if max(totals) > 5 * min(totals):
            use_logarithms(axes, "x")
            axes.xaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
        axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter("B"))
    else:
        axes.locator_params("x", integer=True)
    axes.set_xlabel("bytes sent, up and down" if by_bytes else "round")
    # Far below the curves, the trivial predictor's line would only flatten them.
    limits, trivial = axes.get_ylim(), lines[0].outcome.trivial.get(ranking.metric.name, math.nan)
    if min(limits) <= trivial <= max(limits):
        legend[axes.axhline(trivial, color="grey", linestyle="--", lw=1)] = "trivial predictor"
    annotate(figure, ranking, legend, names)
    return figure


def _shared_rounds(outcome: Outcome) -> np.ndarray:
    """Returns the rounds in which every seed was evaluated, unless it had ended by then."""
    own = [np.array(seed.curve)[:, 0] for seed in outcome.seeds]
    rounds = np.unique(np.concatenate(own))
    return rounds[np.all([np.isin(rounds, one) | (rounds > one[-1]) for one in own], axis=0)]


def _by_seed(outcome: Outcome, rounds: np.ndarray, series: Sequence[Sequence[float]]) -> np.ndarray:
    """Returns a row for each seed. One that `patience` ended keeps its last value."""
    pairs = zip(outcome.seeds, series, strict=True)
    return np.array([np.interp(rounds, np.array(seed.curve)[:, 0], own) for seed, own in pairs])
