"""What every engine offers, and what it is given."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from federated_opt.core.cache import Cache
from federated_opt.learning.round.definition import Round, Start
from federated_opt.learning.round.state import Broadcast, ClientState, RoundMetrics, ServerState
from federated_opt.learning.round.task import Inputs
from federated_opt.simulation.round.cohorts import Assignment
from federated_opt.simulation.tasks.task_pool import TaskPool

_Service = TypeVar("_Service")
_GRAPHS_KEPT = 48


class Cohort(NamedTuple):
    """The clients of one round, with their states stacked in the order of `assignments`."""

    inputs: Inputs
    assignments: Sequence[Assignment]
    states: ClientState


class RoundResult(NamedTuple):
    """The states after a round, with the clients' stacked as in the cohort."""

    server: ServerState
    client_states: ClientState
    metrics: RoundMetrics


class Host(contextlib.ExitStack):
    """What the engines of successive runs share. Closing it stops their services.

    Attributes:
        graphs: Traced graphs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graphs = Cache(_GRAPHS_KEPT)
        self._services: dict[str, Any] = {}

    def service(
        self, name: str, start: Callable[[], contextlib.AbstractContextManager[_Service]]
    ) -> _Service:
        """Returns the running service of this name, after starting it if need be."""
        if name not in self._services:
            self._services[name] = self.enter_context(start())
        return self._services[name]


class Engine(abc.ABC):
    """Runs the rounds of one run. Building it traces them, so a fault in the maths shows then."""

    @abc.abstractmethod
    def __init__(self, definition: Round, start: Start, tasks: TaskPool, host: Host) -> None: ...

    @abc.abstractmethod
    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        """Runs each client of the cohort, and then the server."""
