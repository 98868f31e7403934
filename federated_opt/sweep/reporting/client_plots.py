"""Plots of the clients: their labels, and their test figures."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.sweep.reporting.plot_style import MARKERS, WIDTH, Names, add_legend, look
from federated_opt.sweep.reporting.report_input import ClientScores
from federated_opt.sweep.results.ranking import Ranking

_MOST_LABELS = 20
_MOST_NAMES = 25  # Of clients along an axis.


def label_distribution(distribution: Mapping[str, Any], names: Names) -> Figure:
    """A bar per client, largest first, divided by label."""
    counts, labels = np.array(distribution["counts"]), distribution["labels"]
    if len(labels) > _MOST_LABELS:
        common, rare = np.split(np.argsort(-counts.sum(axis=0)), [_MOST_LABELS - 1])
        labels = [*(labels[index] for index in common), "other"]
        counts = np.column_stack([counts[:, common], counts[:, rare].sum(axis=1)])
    order = np.argsort(-counts.sum(axis=1), kind="stable")
    counts, x = counts[order], np.arange(len(order))
    figure = Figure((WIDTH, 3.6))
    axes = figure.subplots()
    palette = matplotlib.colormaps["tab10" if len(labels) <= 10 else "tab20"]
    bottoms = counts.cumsum(axis=1) - counts
    legend = {
        axes.bar(x, counts[:, i], 0.85, bottoms[:, i], color=palette(i)): label
        for i, label in enumerate(labels)
    }
    axes.set(xlabel="clients, largest first", ylabel="training labels", xlim=(-0.7, len(x) - 0.3))
    _name_clients(axes, [distribution["clients"][index] for index in order], names)
    add_legend(figure, legend, names, most=24, ncols=1 + (len(labels) > 12), title="label")
    return figure


def client_scores(ranking: Ranking, found: ClientScores, names: Names) -> Figure:
    """Each run's figures by client, worst first."""
    figure, (metric, by_run, _) = Figure((WIDTH, 3.6)), found
    axes, legend = figure.subplots(), {}
    for run in [run for run in ranking.results if run.name in by_run][: len(MARKERS)]:
        scores, style = by_run[run.name], look(ranking.entry(run).number)
        order = sorted(scores, key=scores.__getitem__, reverse=not metric.higher_is_better)
        if len(order) > 2 * _MOST_NAMES:
            style["marker"] = ""
        elif len(by_run) == 1:
            style["linestyle"] = ""
        legend[axes.plot([scores[client] for client in order], **style)[0]] = ranking.label(run)
    axes.set(xlabel="clients, worst first", ylabel=names.fit(metric.label, 50))
    axes.grid(alpha=0.25)
    _name_clients(axes, order if len(by_run) == 1 else [], names)
    if len(by_run) == 1:
        mean = statistics.fmean(scores.values())
        legend[axes.axhline(mean, color="black", linewidth=1)] = "mean over clients"
    add_legend(figure, legend, names)
    return figure


def _name_clients(axes: Any, clients: Sequence[str], names: Names) -> None:
    ticks = [names.fit(client, 22) for client in clients] if len(clients) <= _MOST_NAMES else []
    is_crowded = len(ticks) * max(map(len, ticks), default=0) > 80
    side = "right" if is_crowded else "center"
    axes.set_xticks(range(len(ticks)), ticks, rotation=45 * is_crowded, ha=side)
