"""Plots of the scores by learning rate."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.reporting.plot_style import (
    WIDTH,
    annotate,
    short,
    styled,
    use_logarithms,
)
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking

_MOST_CELLS = 12  # Along a heat map's axis.
_RED, _GREY = "#b3261e", "#8a8f98"


def sensitivity(ranking: Ranking) -> Figure:
    """Each candidate's best score at each rate, with a panel per role whose rate was swept."""
    roles, metric = ranking.roles_with_swept_rate, ranking.metric
    completed = outcomes.ranked(ranking.trials, metric)
    # Hopeless rates would otherwise flatten the differences between the good ones.
    scores = [trial.score or 0 for trial in completed]
    kept = [
        scores[round(0.8 * (len(scores) - 1))],
        *(w.score or 0 for w in ranking.winners.values()),
        *([] if ranking.target is None else [ranking.target]),
    ]
    low, high = min(kept), max(kept)
    figure = Figure((WIDTH, 4.2), layout="constrained")
    panels = figure.subplots(1, len(roles), sharey=True, squeeze=False)[0]
    at_the_rim = []
    for axes, role in zip(panels, roles, strict=True):
        lines = []
        for finalist, style in styled(ranking.finalists, ranking):
            own = [trial for trial in completed if trial.optimizers == finalist.optimizers]
            best = {_rate(trial, role): trial.score for trial in reversed(own)}
            rates, values = np.array(sorted(best.items()), float).T
            # Where the other settings change from point to point, a line would show nothing real.
            is_a_line = _is_a_grid(_trials_of(ranking, finalist)) and len(best) <= _MOST_CELLS
            is_inside = (low <= values) & (values <= high)
            inside = np.where(is_inside, values, np.nan)
            lines += axes.plot(rates, inside, linestyle="-" if is_a_line else "", **style)
            if not is_inside.all():
                rim = 0.02 if metric.higher_is_better else 0.98
                at_the_rim += axes.plot(
                    rates[~is_inside],
                    np.full((~is_inside).sum(), rim),
                    "v" if metric.higher_is_better else "^",
                    color=style["color"],
                    markersize=4,
                    transform=axes.get_xaxis_transform(),
                )
        use_logarithms(axes, "x")
        axes.set_xlabel(f"{role} rate")
    names = [ranking.label(finalist) for finalist in ranking.finalists][: len(lines)]
    annotate(figure, ranking, [*lines, *at_the_rim[:1]], [*names, "off the scale"])
    panels[0].margins(y=0.08)
    return figure


def has_maps(ranking: Ranking) -> bool:
    """Returns whether `maps` shows more than `sensitivity` does."""
    roles, tried = (
        ranking.roles_with_swept_rate,
        [t for t in ranking.trials if t.status != "failed"],
    )
    return len(roles) == 2 or (
        bool(roles) and len({_rate(t, roles[0]) for t in tried}) <= _MOST_CELLS
    )


def maps(ranking: Ranking) -> Figure:
    """For each candidate, its trials by client rate and server rate: as cells, or else as dots."""
    metric, tried = ranking.metric, [t for t in ranking.trials if t.status != "failed"]
    firsts: dict[str, Outcome] = {}
    for outcome in (*ranking.finalists, *tried):
        firsts.setdefault(outcome.optimizers, outcome)
    columns = 1 if len(firsts) == 1 else 2 if len(firsts) in (2, 4) else 3
    rows = math.ceil(len(firsts) / columns)
    figure = Figure((WIDTH, (4.2, 3.3, 2.8)[columns - 1] * rows + 0.2), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    scores = [outcome.score for outcome in tried if outcome.score is not None] or [0.0]
    # The worst fifth would otherwise take most of the colours from the differences that matter.
    rising = metric.higher_is_better
    colours = matplotlib.cm.ScalarMappable(
        matplotlib.colors.Normalize(*np.percentile(scores, [20, 100] if rising else [0, 80])),
        "viridis" if rising else "viridis_r",
    )
    for axes, first in zip(panels, firsts.values(), strict=False):
        own = _trials_of(ranking, first)
        (_cells if _is_a_grid(own) else _dots)(axes, own, metric, colours)
        axes.set(xlabel="server rate", ylabel="client rate")
        axes.set_title(short(ranking.label(first), 100 // columns), fontsize=10.5)
    for axes in panels[len(firsts) :]:
        axes.set_axis_off()
    shrink = min(1, 1.6 / rows)
    beyond = "min" if rising else "max"
    figure.colorbar(
        colours, ax=list(panels), label=metric.label, shrink=shrink, aspect=30, extend=beyond
    )
    marks = {
        label: mark
        for axes in panels
        for mark, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if marks:
        figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks))
    return figure


def _rate(outcome: Outcome, role: str) -> float:
    return outcome.setting(role, "learning_rate") or 0


def _trials_of(ranking: Ranking, one: Outcome) -> list[Outcome]:
    return [t for t in ranking.trials if t.optimizers == one.optimizers and t.status != "failed"]


def _is_a_grid(trials: Sequence[Outcome]) -> bool:
    """Returns whether the trials fill most of a small table of client rates by server rates."""
    pairs = {(_rate(trial, "server"), _rate(trial, "client")) for trial in trials}
    sides = [len(set(rates)) for rates in zip(*pairs, strict=True)]
    return max(sides) <= _MOST_CELLS and len(pairs) >= 0.75 * math.prod(sides)


def _dots(axes: Any, trials: Sequence[Outcome], metric: Metric, colours: Any) -> None:
    def draw(members: Sequence[Outcome], **style: Any) -> None:
        if members:
            places = ([_rate(t, role) for t in members] for role in ("server", "client"))
            axes.scatter(*places, **style)

    completed = outcomes.ranked(trials, metric)[::-1]  # The best are drawn last, and so on top.
    pruned, diverged = ([t for t in trials if t.status == s] for s in ("pruned", "diverged"))
    draw(pruned, s=28, facecolors="none", edgecolors=_GREY, label="stopped early")
    draw(diverged, s=28, marker="x", color=_RED, label="diverged")
    fills = [colours.to_rgba(trial.score) for trial in completed]
    draw(completed, s=45, facecolors=fills, edgecolors="#333333", linewidths=0.4)
    draw(completed[-1:], s=190, facecolors="none", edgecolors="black", linewidths=1.3, label="best")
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
        if best := outcomes.ranked(members, metric):
            fill = colours.to_rgba(best[0].score)
            ink = "black" if np.dot(fill[:3], (0.3, 0.6, 0.1)) > 0.5 else "white"
            text = f"{best[0].score:.3g}" + (" \u00d7" if diverged else "")
        else:
            fill, ink, text = (
                ("#fde3e1", _RED, "\u00d7") if diverged else ("#ececec", "#555555", "pruned")
            )
        axes.add_patch(
            matplotlib.patches.Rectangle(
                (x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white", linewidth=1.5
            )
        )
        axes.text(
            x, y, text, color=ink, ha="center", va="center", fontsize=15 if len(text) == 1 else 8.5
        )
    axes.set(xlim=(-0.5, len(xs) - 0.5), ylim=(-0.5, len(ys) - 0.5))
    axes.set_xticks(range(len(xs)), [f"{rate:.3g}" for rate in xs], fontsize=8.5)
    axes.set_yticks(range(len(ys)), [f"{rate:.3g}" for rate in ys], fontsize=8.5)
    axes.spines[:].set_visible(False)
