"""Federated training on your data. Only the names listed here are public."""

from typing import TYPE_CHECKING

from federated_opt import _lazy

if TYPE_CHECKING:
    from federated_opt.simulation.local_training import ClientResult, train_client
    from federated_opt.simulation.runner import RunResult, run

__all__ = ["ClientResult", "RunResult", "run", "train_client"]
__getattr__ = _lazy.exports(
    __name__,
    {
        "ClientResult": "local_training",
        "train_client": "local_training",
        "RunResult": "runner",
        "run": "runner",
    },
)
