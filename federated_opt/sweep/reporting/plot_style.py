"""What the report's plots have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking

WIDTH = 9.5
STYLE = {
    "figure.figsize": (WIDTH, 4.2),
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # Users' names stay text.
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MARKERS = "osD^v<>Ph*"  # As many as there are colours. They tell lines apart that coincide.


def styled(shown: Sequence[Outcome], ranking: Ranking) -> list[tuple[Outcome, dict[str, Any]]]:
    """Styles lines in the sweep's order, so that a candidate looks the same whatever its rank."""
    shown, tried = shown[: len(MARKERS)], [trial.candidate for trial in ranking.trials]
    order = np.argsort([tried.index(outcome.candidate) for outcome in shown], kind="stable")
    return [
        (outcome, {"color": f"C{n}", "marker": MARKERS[n], "markersize": 5, "fillstyle": "none"})
        for outcome, n in zip(shown, np.argsort(order), strict=True)
    ]


def annotate(figure: Figure, ranking: Ranking, legend: Mapping[Any, str]) -> None:
    """Adds the metric's name, a grid, the target, and a legend of these lines."""
    figure.axes[0].set_ylabel(ranking.metric.label)
    target = {}
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        if ranking.target is not None:
            target = {axes.axhline(ranking.target, color="black", linestyle=":", lw=1): "target"}
    add_legend(figure, {**legend, **target})


def add_legend(figure: Figure, legend: Mapping[Any, str], most: int = 44, **options: Any) -> None:
    """Names lines or bars beside the plot, each in at most so many characters."""
    labels = [short(label, most) for label in legend.values()]
    figure.legend(list(legend), labels, loc="outside right upper", **options)


def use_logarithms(axes: Any, side: str) -> None:
    """Gives the "x" or the "y" axis a logarithmic scale, with plain numbers for labels."""
    axes.set(**{f"{side}scale": "log"})
    # The default labels are written in maths markup, which is off.
    axis = getattr(axes, f"{side}axis")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(matplotlib.ticker.LogFormatter(minor_thresholds=(1, 0.4)))


def short(name: str, most: int) -> str:
    """Returns a user's name for something as it can stand in a plot."""
    name = name if name.isprintable() and name.strip() else repr(name)
    return name if len(name) <= most else name[: most - 1] + "\u2026"
