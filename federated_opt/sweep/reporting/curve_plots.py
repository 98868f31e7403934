"""Learning curves, by round and by the bytes sent."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.sweep.reporting.plot_style import WIDTH, annotate, styled, use_logarithms
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking

_WIDE_RANGE = 30  # Figures that span more than this factor get a logarithmic axis.


def by_round(ranking: Ranking, shown: Sequence[Outcome], labels: Sequence[str]) -> Figure:
    """The mean over seeds, in a band of one standard deviation."""
    figure = _curves(ranking, shown, labels, lambda o: np.array(o.curves)[0, :, 0])
    figure.axes[0].set_xlabel("round")
    figure.axes[0].locator_params("x", integer=True)
    return figure


def by_bytes(ranking: Ranking, shown: Sequence[Outcome], labels: Sequence[str]) -> Figure:
    """The same against all that has been sent, in both directions."""
    figure = _curves(
        ranking, shown, labels, lambda o: np.mean(o.traffic, 0) if o.sends else np.zeros(1)
    )
    axes = figure.axes[0]
    totals = [np.mean(outcome.traffic, 0)[-1] for outcome in shown if outcome.sends]
    if max(totals) > 5 * min(totals):
        use_logarithms(axes, "x")
        axes.xaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
    axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter("B"))
    axes.set_xlabel("bytes sent, up and down")
    return figure


def _curves(
    ranking: Ranking,
    shown: Sequence[Outcome],
    labels: Sequence[str],
    places_of: Callable[[Outcome], np.ndarray],
) -> Figure:
    figure = Figure((WIDTH, 4.2), layout="constrained")
    axes, lines, drawn, means = figure.subplots(), [], [], []
    for (outcome, style), label in zip(styled(shown, ranking), labels, strict=False):
        outcome = _with_common_rounds(outcome)
        if not np.any(places := places_of(outcome)):
            continue
        values = np.array(outcome.curves)[:, :, 1]
        means.append(mean := values.mean(axis=0))
        lines += axes.plot(places, mean, markevery=max(1, len(places) // 10), **style)
        drawn.append(label)
        if len(values) > 1:
            spread = values.std(axis=0, ddof=1)
            band = mean - spread, mean + spread
            axes.fill_between(places, *band, color=style["color"], alpha=0.1, linewidth=0)
    low, high = min(map(np.min, means)), max(map(np.max, means))
    if not ranking.metric.higher_is_better and 0 < _WIDE_RANGE * low < high:
        use_logarithms(axes, "y")
        axes.set_ylim(low / 1.3, high * 1.3)
    # Far below the curves, the trivial predictor's line would only flatten them.
    limits, trivial = axes.get_ylim(), shown[0].baseline().get(ranking.metric.name, math.nan)
    if min(limits) <= trivial <= max(limits):
        drawn.append("trivial predictor")
        lines.append(axes.axhline(trivial, color="grey", linestyle="--", linewidth=1))
    annotate(figure, ranking, lines, drawn)
    return figure


def _with_common_rounds(outcome: Outcome) -> Outcome:
    """A pipeline may evaluate its seeds in different rounds."""
    common = set.intersection(*({point[0] for point in curve} for curve in outcome.curves))
    curves = [[point for point in curve if point[0] in common] for curve in outcome.curves]
    return dataclasses.replace(outcome, curves=curves)
