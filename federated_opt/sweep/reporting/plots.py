"""The report's figures, as PNG."""

import collections
import io
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Metric, Outcome
from federated_opt.sweep.results.ranking import Ranking

_STYLE = {
    "text.parse_math": False,  # Users' names stay text.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_WIDTH = 9.5
_MOST_CELLS = 8  # Along a heat map's axis. More different rates are put into bins.
_MOST_LABELS = 20
_MOST_NAMES = 25  # Of clients along an axis.
_MARKERS = "osD^v<>Ph*"  # As many as there are colours. They tell lines apart that coincide.


def render(draw: Callable[..., Figure], *arguments: Any) -> bytes:
    """Draws one of the figures below."""
    with matplotlib.rc_context(_STYLE):
        image = io.BytesIO()
        draw(*arguments).savefig(image, format="png", dpi=130, metadata={"Software": None})
    return image.getvalue()


def learning_curves(ranking: Ranking, shown: Sequence[Outcome], labels: Sequence[str]) -> Figure:
    """The mean over seeds by round, in a band of one standard deviation."""
    figure = Figure((_WIDTH, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = []
    for outcome, style in _styled(shown, ranking):
        curves = np.array(outcome.curves)
        rounds, mean = curves[0, :, 0], curves[:, :, 1].mean(axis=0)
        lines += axes.plot(rounds, mean, markevery=max(1, len(rounds) // 10), **style)
        if len(curves) > 1:
            spread = curves[:, :, 1].std(axis=0, ddof=1)
            band = mean - spread, mean + spread
            axes.fill_between(rounds, *band, color=style["color"], alpha=0.12, linewidth=0)
    axes.set_xlabel("round")
    axes.locator_params("x", integer=True)
    # Far below the curves, the trivial predictor's line would only flatten them.
    limits, trivial = axes.get_ylim(), shown[0].baseline().get(ranking.metric.name, math.nan)
    if min(limits) <= trivial <= max(limits):
        labels = [*labels[: len(lines)], "trivial predictor"]
        lines.append(axes.axhline(trivial, color="grey", linestyle="--", linewidth=1))
    _annotate(figure, ranking, lines, labels)
    return figure


def rate_sensitivity(ranking: Ranking) -> Figure:
    """Each optimizer's best score at each rate, with a panel per role whose rate was swept."""
    roles, metric = ranking.roles_with_swept_rate, ranking.metric
    styles = {f.optimizers: style for f, style in _styled(ranking.finalists, ranking)}
    scores = [trial.score for trial in ranking.trials if trial.score is not None]
    rising = metric.higher_is_better
    # Hopeless rates would otherwise flatten the differences between the good ones.
    kept = [float(np.percentile(scores, 20 if rising else 80))]
    kept += [winner.score or 0 for winner in ranking.winners.values()]
    low, high = min(kept), max(kept)
    figure = Figure((_WIDTH, 4.2), layout="constrained")
    panels = figure.subplots(1, len(roles), sharey=True, squeeze=False)[0]
    for axes, role in zip(panels, roles, strict=True):
        lines = []
        for name, style in styles.items():
            best = {}
            for trial in reversed(outcomes.ranked(ranking.trials, metric)):
                if trial.optimizers == name:
                    best[trial.setting(role, "learning_rate") or 0] = trial.score
            lines += axes.plot(*zip(*sorted(best.items()), strict=True), **style)
        axes.set(xscale="log", xlabel=f"{role} rate")
        # The default labels are written in maths markup, which is off.
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(matplotlib.ticker.LogFormatter())
    if high > low:
        panels[0].set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))
    _annotate(figure, ranking, lines, list(styles))
    return figure


def _styled(shown: Sequence[Outcome], ranking: Ranking) -> list[tuple[Outcome, dict[str, Any]]]:
    """Styles lines in the sweep's order, so that an optimizer looks the same whatever its rank."""
    shown, tried = shown[: len(_MARKERS)], [trial.optimizers for trial in ranking.trials]
    order = np.argsort([tried.index(outcome.optimizers) for outcome in shown], kind="stable")
    return [
        (outcome, {"color": f"C{n}", "marker": _MARKERS[n], "markersize": 5, "fillstyle": "none"})
        for outcome, n in zip(shown, np.argsort(order), strict=True)
    ]


def _annotate(figure: Figure, ranking: Ranking, lines: list[Any], labels: Sequence[str]) -> None:
    """Adds the metric's name, a grid, the target and the legend."""
    figure.axes[0].set_ylabel(ranking.metric.label)
    legend = [(line, _short(label, 44)) for line, label in zip(lines, labels, strict=False)]
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        if ranking.target is not None:
            target = axes.axhline(ranking.target, color="black", linestyle=":", linewidth=1)
            legend[len(lines) :] = [(target, "target")]
    figure.legend(*zip(*legend, strict=True), loc="outside right upper")


def heat_maps(finished: Sequence[Outcome], metric: Metric) -> Figure:
    """For each pair of optimizers, the best score at each client rate and server rate."""
    candidates = collections.defaultdict(list)
    for outcome in finished:
        if outcome.status != "failed":
            candidates[outcome.optimizers].append(outcome)
    order = list(
        dict.fromkeys([*(w.optimizers for w in outcomes.winners(finished, metric)), *candidates])
    )
    columns = 1 if len(order) == 1 else 2
    rows = math.ceil(len(order) / columns)
    figure = Figure((_WIDTH, 3.3 * rows + 0.2), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    scores = [outcome.score for outcome in finished if outcome.score is not None] or [0.0]
    # The worst tenth would otherwise take most of the colours from the differences that matter.
    rising = metric.higher_is_better
    colours = matplotlib.cm.ScalarMappable(
        matplotlib.colors.Normalize(*np.percentile(scores, [10, 100] if rising else [0, 90])),
        "viridis" if rising else "viridis_r",
    )
    for axes, name in zip(panels, order, strict=False):
        _heat_map(axes, candidates[name], metric, colours)
        axes.set_title(_short(name, 50), fontsize=10.5)
    for axes in panels[len(order) :]:
        axes.set_axis_off()
    figure.colorbar(
        colours,
        ax=list(panels),
        label=metric.label,
        shrink=min(1, 1.6 / rows),
        aspect=30,
    )
    return figure


def _heat_map(axes: Any, trials: Sequence[Outcome], metric: Metric, colours: Any) -> None:
    (xs, x_labels), (ys, y_labels) = (
        _cells([t.setting(role, "learning_rate") or 0 for t in trials])
        for role in ("server", "client")
    )
    by_cell = collections.defaultdict(list)
    for trial, x, y in zip(trials, xs, ys, strict=True):
        by_cell[x, y].append(trial)
    for (x, y), members in by_cell.items():
        diverged = any(member.status == "diverged" for member in members)
        if best := outcomes.ranked(members, metric):
            fill = colours.to_rgba(best[0].score)
            ink = "black" if np.dot(fill[:3], (0.3, 0.6, 0.1)) > 0.5 else "white"
            text = f"{best[0].score:.3g}" + (" \u00d7" if diverged else "")
        else:
            fill, ink, text = (
                ("#fde3e1", "#b3261e", "\u00d7") if diverged else ("#ececec", "#555555", "pruned")
            )
        axes.add_patch(
            matplotlib.patches.Rectangle(
                (x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white", linewidth=1.5
            )
        )
        axes.text(
            x, y, text, color=ink, ha="center", va="center", fontsize=15 if len(text) == 1 else 8.5
        )
    axes.set(
        xlim=(-0.5, len(x_labels) - 0.5),
        ylim=(-0.5, len(y_labels) - 0.5),
        xlabel="server rate",
        ylabel="client rate",
    )
    axes.set_xticks(range(len(x_labels)), x_labels, fontsize=8.5)
    axes.set_yticks(range(len(y_labels)), y_labels, fontsize=8.5)
    axes.spines[:].set_visible(False)


def _cells(rates: Sequence[float]) -> tuple[list[int], list[str]]:
    """Returns each rate's cell along an axis, and the cells' labels."""
    distinct = sorted(set(rates))
    if len(distinct) <= _MOST_CELLS:
        return [distinct.index(rate) for rate in rates], [f"{rate:.3g}" for rate in distinct]
    edges = np.geomspace(distinct[0] or distinct[1], distinct[-1], _MOST_CELLS - 1)
    return np.digitize(rates, edges[1:-1]).tolist(), [
        f"~{mid:.2g}" for mid in np.sqrt(edges[:-1] * edges[1:])
    ]


def label_distribution(distribution: Mapping[str, Any]) -> Figure:
    """A bar per client, largest first, divided by label."""
    counts, labels, clients = (
        np.array(distribution["counts"]),
        distribution["labels"],
        distribution["clients"],
    )
    if len(labels) > _MOST_LABELS:
        common, rare = np.split(np.argsort(-counts.sum(axis=0)), [_MOST_LABELS - 1])
        labels = [*(labels[index] for index in common), "other"]
        counts = np.column_stack([counts[:, common], counts[:, rare].sum(axis=1)])
    order = np.argsort(-counts.sum(axis=1), kind="stable")
    counts, places = counts[order], np.arange(len(order))
    figure = Figure((_WIDTH, 3.6), layout="constrained")
    axes = figure.subplots()
    palette = matplotlib.colormaps["tab10" if len(labels) <= 10 else "tab20"]
    bottoms = counts.cumsum(axis=1) - counts
    bars: list[Any] = [
        axes.bar(places, counts[:, i], 0.85, bottoms[:, i], color=palette(i))
        for i in range(len(labels))
    ]
    axes.set(
        xlabel="clients, largest first",
        ylabel="training labels",
        xticks=[],
        xlim=(-0.7, len(order) - 0.3),
    )
    _name_clients(axes, [clients[index] for index in order])
    figure.legend(
        bars,
        [_short(label, 24) for label in labels],
        loc="outside right upper",
        ncols=1 + (len(labels) > 12),
        title="label",
    )
    return figure


def client_scores(metric: Metric, by_run: Mapping[str, Mapping[str, float]]) -> Figure:
    """Each run's figures by client, worst first."""
    figure = Figure((_WIDTH, 3.6), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], [_short(name, 44) for name in by_run][: len(_MARKERS)]
    for marker, scores in zip(_MARKERS, by_run.values(), strict=False):
        order = sorted(scores, key=scores.__getitem__, reverse=not metric.higher_is_better)
        is_few = len(order) <= 2 * _MOST_NAMES
        style: Any = (
            {"marker": marker, "linestyle": "-" if len(by_run) > 1 else ""} if is_few else {}
        )
        lines += axes.plot([scores[client] for client in order], fillstyle="none", **style)
    axes.set(xlabel="clients, worst first", ylabel=metric.label, xticks=[])
    axes.grid(alpha=0.25)
    if len(by_run) == 1:
        _name_clients(axes, order)
        lines.append(axes.axhline(statistics.fmean(scores.values()), color="black", linewidth=1))
        labels.append("mean over clients")
    figure.legend(lines, labels, loc="outside right upper")
    return figure


def _name_clients(axes: Any, clients: Sequence[str]) -> None:
    if len(clients) <= _MOST_NAMES:
        names = [_short(client, 16) for client in clients]
        crowded = sum(map(len, names)) > 70
        side = "right" if crowded else "center"
        axes.set_xticks(range(len(names)), names, rotation=45 * crowded, ha=side)


def _short(name: str, most: int) -> str:
    name = name if name.isprintable() and name.strip() else repr(name)
    return name if len(name) <= most else name[: most - 1] + "\u2026"
