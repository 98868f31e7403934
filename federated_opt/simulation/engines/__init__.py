"""Where the clients of a round run. No engine knows a particular algorithm."""

from federated_opt.core import protocol
from federated_opt.simulation.engines.engine import Engine
from federated_opt.simulation.engines.local_engine import LocalEngine


def find(name: str) -> type[Engine]:
    """Returns the engine that an experiment names, or says what it needs."""
    if name == "local":
        return LocalEngine
    protocol.require_tff("The tff engine")
    from federated_opt.simulation.engines.tff_engine import TffEngine  # It imports TFF.

    return TffEngine
