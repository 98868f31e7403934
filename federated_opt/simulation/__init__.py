"""Federated training on your data. Only the names listed here are public."""

from typing import TYPE_CHECKING

from federated_opt import _lazy

if TYPE_CHECKING:
    from federated_opt.simulation.api import RunResult, run
    from federated_opt.simulation.process import tune_process
    from federated_opt.simulation.single_client import ClientResult, train_client

__all__ = ["ClientResult", "RunResult", "run", "train_client", "tune_process"]
__getattr__ = _lazy.exports(
    __name__,
    {
        "ClientResult": "single_client",
        "train_client": "single_client",
        "RunResult": "api",
        "run": "api",
        "tune_process": "process",
    },
)
