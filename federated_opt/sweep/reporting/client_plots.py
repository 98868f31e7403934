"""Plots of the clients: their labels, and their test figures."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.reporting.plot_style import MARKERS, WIDTH, add_legend, short

_MOST_LABELS = 20
_MOST_NAMES = 25  # Of clients along an axis.


def label_distribution(distribution: Mapping[str, Any]) -> Figure:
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
    _name_clients(axes, [distribution["clients"][index] for index in order])
    add_legend(figure, legend, most=24, ncols=1 + (len(labels) > 12), title="label")
    return figure


def client_scores(metric: Metric, by_run: Mapping[str, Mapping[str, float]]) -> Figure:
    """Each run's figures by client, worst first."""
    figure = Figure((WIDTH, 3.6))
    axes, legend = figure.subplots(), {}
    for marker, (run, scores) in zip(MARKERS, by_run.items(), strict=False):
        order = sorted(scores, key=scores.__getitem__, reverse=not metric.higher_is_better)
        line = "-" if len(by_run) > 1 else ""
        style = marker + line if len(order) <= 2 * _MOST_NAMES else "-"
        legend[axes.plot([scores[client] for client in order], style, fillstyle="none")[0]] = run
    axes.set(xlabel="clients, worst first", ylabel=metric.label)
    axes.grid(alpha=0.25)
    _name_clients(axes, order if len(by_run) == 1 else [])
    if len(by_run) == 1:
        mean = statistics.fmean(scores.values())
        legend[axes.axhline(mean, color="black", linewidth=1)] = "mean over clients"
    add_legend(figure, legend)
    return figure


def _name_clients(axes: Any, clients: Sequence[str]) -> None:
    names = [short(client, 16) for client in clients] if len(clients) <= _MOST_NAMES else []
    is_crowded = sum(map(len, names)) > 70
    side = "right" if is_crowded else "center"
    axes.set_xticks(range(len(names)), names, rotation=45 * is_crowded, ha=side)
