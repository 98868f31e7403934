"""Hyperparameter sweeps and their reports. Only the names listed here are public."""

from typing import TYPE_CHECKING

from federated_opt import _lazy

if TYPE_CHECKING:
    from federated_opt.sweep.driver import SweepResult, run
    from federated_opt.sweep.reporting import report

__all__ = ["SweepResult", "report", "run"]
__getattr__ = _lazy.exports(
    __name__, {"SweepResult": "driver", "run": "driver", "report": "reporting"}
)
