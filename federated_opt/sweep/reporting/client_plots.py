"""Plots of the clients: their labels, and their test figures."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.reporting.plot_style import MARKERS, WIDTH, short

_MOST_LABELS = 20
_MOST_NAMES = 25  # Of clients along an axis.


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
    figure = Figure((WIDTH, 3.6), layout="constrained")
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
        [short(label, 24) for label in labels],
        loc="outside right upper",
        ncols=1 + (len(labels) > 12),
        title="label",
    )
    return figure


def client_scores(metric: Metric, by_run: Mapping[str, Mapping[str, float]]) -> Figure:
    """Each run's figures by client, worst first."""
    figure = Figure((WIDTH, 3.6), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], [short(name, 44) for name in by_run][: len(MARKERS)]
    for marker, scores in zip(MARKERS, by_run.values(), strict=False):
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
        names = [short(client, 16) for client in clients]
        crowded = sum(map(len, names)) > 70
        side = "right" if crowded else "center"
        axes.set_xticks(range(len(names)), names, rotation=45 * crowded, ha=side)
