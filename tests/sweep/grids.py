"""A small sweep that several tests share."""

import federated_opt as fo
from federated_opt.sweep.reporting import html_report

GRID = {
    "rounds": 4,
    "eval_every": 2,
    "clients_per_round": 4,
    "model": {"name": "linear"},
    "sweep": {
        "seeds": 2,
        "space": {
            "server.optimizer": ["sgdm", "adamw"],
            "server.learning_rate": [0.1, 1e6],
            "server.beta_1": [0.5, 0.9],
        },
    },
}


def page_of(*folders):
    """The report's HTML without its plots, which take seconds to draw."""
    return html_report.page(html_report.read(folders), {"clients": ""}, {})


def sweep(space=None, overrides=None, **arguments):
    tables = GRID if space is None else {**GRID, "sweep": {"space": space}}
    return fo.sweep.run(tables, overrides=overrides, **arguments)
