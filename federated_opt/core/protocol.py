"""Decides the base class of every optimizer: TFF's where TFF is installed."""

import abc
import importlib.util
from typing import TYPE_CHECKING, Any

import wrapt

from federated_opt import _lazy
from federated_opt.core.errors import InputError

# Looking TFF up, instead of catching ImportError, lets a broken installation raise.
HAS_TFF = importlib.util.find_spec("tensorflow_federated") is not None

if not TYPE_CHECKING and HAS_TFF and not _lazy.defers_tff:
    import tensorflow_federated as tff

    Optimizer = tff.learning.optimizers.Optimizer
else:

    class Optimizer(abc.ABC):
        """The four methods of `tff.learning.optimizers.Optimizer`."""

        @abc.abstractmethod
        def initialize(self, specs: Any) -> Any:
            """Returns the initial state for weights with these `tf.TensorSpec`s."""

        @abc.abstractmethod
        def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
            """Takes one step, and returns the new state and the new weights."""

        @abc.abstractmethod
        def get_hparams(self, state: Any) -> Any:
            """Returns the hyperparameters held in `state`."""

        @abc.abstractmethod
        def set_hparams(self, state: Any, hparams: Any) -> Any:
            """Returns a copy of `state` with these hyperparameters."""

    if HAS_TFF:  # Should the user's code import TFF after all, it has to accept these optimizers.
        wrapt.register_post_import_hook(
            lambda module: module.learning.optimizers.Optimizer.register(Optimizer),
            "tensorflow_federated",
        )


def require_tff(feature: str) -> Any:
    """Returns the TFF module, or says how to get it."""
    if not HAS_TFF:
        raise InputError(
            f"{feature} needs TensorFlow Federated: on Linux with Python 3.11, run "
            "`pip install --no-deps -r pins.txt .` in a clone of federated-opt."
        )
    return importlib.import_module("tensorflow_federated")
