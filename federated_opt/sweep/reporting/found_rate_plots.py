"""The rates that set themselves, by round."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from federated_opt.core.auto_names import RATE_COLUMNS
from federated_opt.sweep.reporting.curve_plots import Line
from federated_opt.sweep.reporting.plot_style import Names, add_legend, look, use_logarithms


def by_round(lines: Sequence[Line], names: Names) -> Figure | None:
    """Has a panel for each role in which any rate was "auto", and a line for each seed."""
    roles = [r for r in RATE_COLUMNS if any(r in line.outcome.seeds[0].rates for line in lines)]
    if not roles:
        return None
    figure, by_label = Figure(), {}
    for axes, role in zip(figure.subplots(1, len(roles), squeeze=False)[0], roles, strict=True):
        for outcome, label, number in lines:
            for seed in outcome.seeds:
                if rates := seed.rates.get(role):
                    style = {**look(number), "markevery": max(1, len(rates) // 10), "lw": 1}
                    [by_label[label]] = axes.plot(*np.transpose(rates), **style)
        if role == "client":  # The server's rate decays to zero.
            use_logarithms(axes, "y")
        axes.set(xlabel="round", ylabel=f"{role} rate")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.25)
    add_legend(figure, {line: label for label, line in by_label.items()}, names)
    return figure
