"""The algorithms as processes for TFF's own models."""

from typing import TYPE_CHECKING

from federated_opt import _lazy

if TYPE_CHECKING:
    from federated_opt.learning.api import (
        StatefulOutput,
        StatefulProcess,
        build_process,
        build_stateful_process,
    )

__all__ = ["StatefulOutput", "StatefulProcess", "build_process", "build_stateful_process"]
__getattr__ = _lazy.exports(__name__, dict.fromkeys(__all__, "api"))
