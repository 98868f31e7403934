"""Chooses the plots that suit a sweep or some runs, and saves them."""

import dataclasses
import io
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from federated_opt.sweep.reporting import client_plots, curve_plots, plot_style, rate_plots
from federated_opt.sweep.reporting.report_input import ReportInput
from federated_opt.sweep.results import outcomes

MAKER = "federated-opt"  # Every file of a report says so, which lets a later report replace it.
_METADATA: Any = {"png": {"Software": MAKER}, "pdf": {"Creator": MAKER, "CreationDate": None}}
_TRIALS_SHOWN = 6


def draw(found: ReportInput) -> dict[str, Figure]:
    """Returns the figures by name."""
    ranking, figures = found.ranking, {}
    shown = outcomes.ranked(ranking.finalists, ranking.metric)
    labels = [ranking.label(outcome) for outcome in shown]
    if ranking.is_sweep and len(ranking.winners) == 1:
        shown = outcomes.ranked(ranking.trials, ranking.metric)[:_TRIALS_SHOWN]
        labels = [f"trial {outcome.name}" for outcome in shown]
    # By rate, runs that differ in nothing else are one candidate. A changed run has no one rate.
    unchanged = [trial for trial in ranking.trials if not trial.hparam_changes]
    by_rate = dataclasses.replace(ranking, trials=unchanged, is_sweep=True)
    with matplotlib.rc_context(plot_style.STYLE):
        if shown:
            figures["curves"] = curve_plots.curves(ranking, shown, labels, by_bytes=False)
        if any(outcome.sends for outcome in shown[: len(plot_style.MARKERS)]):
            figures["bytes"] = curve_plots.curves(ranking, shown, labels, by_bytes=True)
        if by_rate.winners and by_rate.roles_with_swept_rate:
            figures["sensitivity"] = rate_plots.sensitivity(by_rate)
        if rate_plots.has_maps(by_rate):
            figures["rates"] = rate_plots.maps(by_rate)
        if found.clients:
            figures["clients"] = client_plots.client_scores(*found.clients[:2])
        if "label_distribution" in found.data:
            figures["labels"] = client_plots.label_distribution(found.data["label_distribution"])
    return figures


def saved(figure: Figure, kind: str) -> bytes:
    """Returns a figure as a "png" or a "pdf" file, which is the same every time."""
    with matplotlib.rc_context(plot_style.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page lists the names as text.
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=130, metadata=_METADATA[kind])
    return file.getvalue()
