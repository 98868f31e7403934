"""Plots of the scores by learning rate."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.reporting.plot_style import (
    MARKERS,
    WIDTH,
    Names,
    annotate,
    look,
    use_logarithms,
)
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking

_MOST_CELLS = 12  # Along a heat map's axis.
_RED, _GREY = "#b3261e", "#8a8f98"
# The fill, the ink and the text of a cell without a score.
_DIVERGED_CELL: Any = "#fde3e1", _RED, "\u00d7"
_PRUNED_CELL: Any = "#ececec", "#555555", "pruned"


def sensitivity(ranking: Ranking, names: Names) -> Figure:
    """Each candidate's best score at each rate, with a panel per role whose rate was swept."""
    roles, metric = ranking.roles_with_swept_rate, ranking.metric
    # Hopeless rates would otherwise flatten the differences between the good ones.
    completed = outcomes.ranked(ranking.trials, metric)
    results = [r for r in ranking.results if ranking.entry(r).landscape.completed][: len(MARKERS)]
    tops = (ranking.entry(result).landscape.completed[0] for result in results)
    shown = [completed[round(0.8 * (len(completed) - 1))], *tops]
    levels = [level for level in (ranking.target, *(t.score for t in shown)) if level is not None]
    rim, arrow = (0.02, "v") if metric.higher_is_better else (0.98, "^")
    figure = Figure()
    panels = figure.subplots(1, len(roles), sharey=True, squeeze=False)[0]
    lines, at_the_rim = {}, {}
    for axes, role in zip(panels, roles, strict=True):
        for result in results:
            own, style = ranking.by_candidate[result.candidate], look(ranking.entry(result).number)
            best = {_rate(t, role): t.score for t in reversed(outcomes.ranked(own, metric))}
            rates, values = np.array(sorted(best.items()), float).T
            # Where the other settings change from point to point, a line would show nothing real.
            style["linestyle"] = "-" if _is_a_grid(own) else ""
            is_off = (values < min(levels)) | (values > max(levels))
            [line] = axes.plot(rates, np.where(is_off, np.nan, values), **style)
            lines[ranking.label(result)] = line
            if is_off.any():
                along = {"color": style["color"], "transform": axes.get_xaxis_transform()}
                axes.plot(rates[is_off], [rim] * is_off.sum(), arrow, ms=4, **along)
                at_the_rim = {Line2D([], [], lw=0, marker=arrow, color=_GREY): "off the scale"}
        use_logarithms(axes, "x")
        axes.set_xlabel(f"{role} rate")
    legend = {line: label for label, line in lines.items()}
    annotate(figure, ranking, {**legend, **at_the_rim}, names)
    panels[0].margins(y=0.08)
    return figure


def has_maps(ranking: Ranking) -> bool:
    """Returns whether `maps` shows more than `sensitivity` does."""
    roles, candidates = ranking.roles_with_swept_rate, ranking.by_candidate.values()
    rates = {_rate(trial, role) for role in roles for own in candidates for trial in own}
    return len(roles) == 2 or 0 < len(rates) <= _MOST_CELLS


def maps(ranking: Ranking, names: Names) -> Figure:
    """For each candidate, its trials by client rate and server rate: as cells, or else as dots."""
    metric, firsts = ranking.metric, {result.candidate: result for result in ranking.results}
    firsts.update(
        {name: own[0] for name, own in ranking.by_candidate.items() if name not in firsts}
    )
    columns = 1 if len(firsts) == 1 else 2 if len(firsts) in (2, 4) else 3
    rows = math.ceil(len(firsts) / columns)
    figure = Figure((WIDTH, (4.2, 3.3, 2.8)[columns - 1] * rows + 0.2))
    scores = [trial.score for trial in ranking.trials if trial.score is not None] or [0.0]
    # The worst fifth would otherwise take most of the colours from the differences that matter.
    rising = metric.higher_is_better
    colours = matplotlib.cm.ScalarMappable(
        matplotlib.colors.Normalize(*np.percentile(scores, [20, 100] if rising else [0, 80])),
        "viridis" if rising else "viridis_r",
    )
    marks = {}
    for number, first in enumerate(firsts.values(), 1):
        axes, own = figure.add_subplot(rows, columns, number), ranking.by_candidate[first.candidate]
        if _is_a_grid(own):
            _cells(axes, own, metric, colours)
        else:
            _dots(axes, own, ranking.entry(first).winner, metric, colours)
        marks.update(
            {name: mark for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)}
        )
        axes.set(xlabel="server rate", ylabel="client rate")
        axes.set_title(names.fit(ranking.label(first), 100 // columns), fontsize=10.5)
    bar: Any = {"shrink": min(1, 1.6 / rows), "aspect": 30, "extend": "min" if rising else "max"}
    figure.colorbar(colours, ax=figure.axes, label=names.fit(metric.label, 50), **bar)
    if marks:
        figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks))
    return figure


def _rate(outcome: Outcome, role: str) -> float:
    return outcome.setting(role, "learning_rate") or 0


def _is_a_grid(trials: Sequence[Outcome]) -> bool:
    """Returns whether the trials fill most of a small table of client rates by server rates."""
    pairs = {(_rate(trial, "server"), _rate(trial, "client")) for trial in trials}
    sides = [len(set(rates)) for rates in zip(*pairs, strict=True)]
    return max(sides) <= _MOST_CELLS and len(pairs) >= 0.75 * math.prod(sides)


def _dots(
    axes: Any, trials: Sequence[Outcome], winner: Outcome | None, metric: Metric, colours: Any
) -> None:
    def draw(members: Sequence[Outcome], **style: Any) -> None:
        if members:
            axes.scatter(*([_rate(t, r) for t in members] for r in ("server", "client")), **style)

    completed = outcomes.ranked(trials, metric)[::-1]  # The best are drawn last, and so on top.
    pruned, diverged = ([t for t in trials if t.status == s] for s in ("pruned", "diverged"))
    draw(pruned, s=28, facecolors="none", edgecolors=_GREY, label="stopped early")
    draw(diverged, s=28, marker="x", color=_RED, label="diverged")
    fills = [colours.to_rgba(trial.score) for trial in completed]
    draw(completed, s=45, facecolors=fills, edgecolors="#333333", linewidths=0.4)
    ring: Any = {"s": 190, "facecolors": "none", "edgecolors": "black", "linewidths": 1.3}
    draw([winner] if winner else [], label="winner", **ring)
    for side in "xy":
        use_logarithms(axes, side)
    axes.margins(0.1)
    axes.grid(alpha=0.25)


def _cells(axes: Any, trials: Sequence[Outcome], metric: Metric, colours: Any) -> None:
    xs, ys = (sorted({_rate(trial, role) for trial in trials}) for role in ("server", "client"))
    by_cell = collections.defaultdict(list)
    for trial in trials:
        by_cell[xs.index(_rate(trial, "server")), ys.index(_rate(trial, "client"))].append(trial)
    for (x, y), members in by_cell.items():
        diverged = any(member.status == "diverged" for member in members)
        fill, ink, text = _DIVERGED_CELL if diverged else _PRUNED_CELL
        if best := outcomes.ranked(members, metric):
            fill = colours.to_rgba(best[0].score)
            ink = "black" if np.dot(fill[:3], (0.3, 0.6, 0.1)) > 0.5 else "white"
            text = f"{best[0].score:.3g}" + f" {text}" * diverged
        axes.bar(x, 1, 1, y - 0.5, color=fill, edgecolor="white", linewidth=1.5)
        size = 15 if len(text) == 1 else 8.5
        axes.text(x, y, text, color=ink, ha="center", va="center", fontsize=size)
    axes.set(xlim=(-0.5, len(xs) - 0.5), ylim=(-0.5, len(ys) - 0.5))
    axes.set_xticks(range(len(xs)), [f"{rate:.3g}" for rate in xs], fontsize=8.5)
    axes.set_yticks(range(len(ys)), [f"{rate:.3g}" for rate in ys], fontsize=8.5)
    axes.spines[:].set_visible(False)
