"""Optimizers for TensorFlow Federated, with a fast simulator to compare them."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from federated_opt import aggregators as aggregators
    from federated_opt import algorithms as algorithms
    from federated_opt import learning as learning
    from federated_opt import simulation as simulation
    from federated_opt import sweep as sweep
    from federated_opt import testing as testing
    from federated_opt import toolkit as toolkit
    from federated_opt._api import *  # noqa: F403

_SUBMODULES = (
    "aggregators",
    "algorithms",
    "learning",
    "schedules",
    "simulation",
    "sweep",
    "testing",
    "toolkit",
)


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `fedopt --help` does not wait for TensorFlow.
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = vars(importlib.import_module(f"{__name__}._api"))
        if name == "__all__":
            return sorted(public for public in api if not public.startswith("_"))
        if name in api:
            return api[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *_SUBMODULES, "__version__"})
