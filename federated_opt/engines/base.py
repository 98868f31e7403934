"""What every engine offers, and what it is given."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from federated_opt.core.cache import Cache
from federated_opt.core.round_part import Nest
from federated_opt.engines.cohorts import Assignment
from federated_opt.rounds.state import Broadcast, ClientState, Measured, ServerState
from federated_opt.rounds.task import Inputs

_Service = TypeVar("_Service")
_GRAPHS_KEPT = 48


class Cohort(NamedTuple):
    """The clients of one round, with their states stacked in the order of `assignments`."""

    inputs: Inputs
    assignments: Sequence[Assignment]
    states: ClientState


class RoundResult(NamedTuple):
    """What a round leaves. All that is the clients' is stacked as in the cohort.

    Attributes:
        are_finite: Whether the server's new weights are.
    """

    server: ServerState
    are_finite: bool
    client_states: ClientState
    measured: Measured


class Host(contextlib.ExitStack):
    """What the engines of successive runs share. Closing it stops their services.

    Attributes:
        graphs: Traced graphs.
        figures: Untrained models' losses, and the warnings that have been given.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graphs, self.figures = Cache(_GRAPHS_KEPT), Cache(_GRAPHS_KEPT)
        self._services: dict[str, Any] = {}

    def service(
        self, name: str, start: Callable[[], contextlib.AbstractContextManager[_Service]]
    ) -> _Service:
        """Returns the running service of this name, after starting it if need be."""
        if name not in self._services:
            self._services[name] = self.enter_context(start())
        return self._services[name]


class Engine(abc.ABC):
    """Runs the rounds of one run. Building it traces them, so a fault in the maths shows then.

    Attributes:
        is_batched: Whether clients train in blocks, which those of other runs can share.
        stacked: The specs of what this process holds of every client of a round at once.
    """

    is_batched = False
    stacked: Nest = ()

    @abc.abstractmethod
    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        """Runs each client of the cohort, and then the server."""


@dataclasses.dataclass
class PendingRound:
    """A round that is ready to run.

    Attributes:
        absent: The number of clients that were chosen, but never report.
        state_bytes: The most that the states of all the run's clients may come to take.
        result: Its result, once it has run.
    """

    engine: Engine
    state: ServerState
    broadcast: Broadcast
    cohort: Cohort
    absent: int
    state_bytes: int
    result: RoundResult | None = None
