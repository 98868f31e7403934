"""The Ray engine: workers train shares of the cohort as `local` does, and return partial sums."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.engines.base import Cohort, Engine, RoundResult
from federated_opt.engines.client_side import ClientOutput, Request, joined
from federated_opt.engines.cohorts import Assignment
from federated_opt.engines.local import LocalEngine, run_rounds
from federated_opt.rounds.state import Broadcast, ClientState, ServerState
from federated_opt.rounds.task import Inputs


class Share(NamedTuple):
    """The clients that one worker gets, with their states."""

    assignments: Sequence[Assignment]
    states: ClientState


class Workers(Protocol):
    """Other processes that call `serve`, each with an engine for the same run."""

    count: int

    def run(self, common: Any, shares: Sequence[Share]) -> list[Any]:
        """Returns the answer to each share."""


class RayEngine(Engine):
    """Keeps the server and all state here, so a lost worker costs only its share of a round."""

    def __init__(self, local: LocalEngine, workers: Workers) -> None:
        self._servers, survey = local.servers, local.clients.survey
        self._clients = local.clients._replace(
            survey=survey and _RemotePhase(workers, "survey", survey.result),
            training=_RemotePhase(workers, "training", local.clients.training.result),
        )

    def run_round(self, state: ServerState, broadcast: Broadcast, cohort: Cohort) -> RoundResult:
        return run_rounds(self._clients, self._servers, [(state, Request(broadcast, cohort))])[0]


def serve(
    engine: Engine, inputs: Inputs, common: tuple[str, Broadcast], share: Share
) -> ClientOutput:
    """Runs a share on a worker, given the name of the phase and what all its clients receive."""
    name, broadcast = common
    phase = getattr(typing.cast(LocalEngine, engine).clients, name)
    return _as_arrays(phase([Request(broadcast, Cohort(inputs, *share))])[0])


@dataclasses.dataclass
class _RemotePhase:
    """The `Phase` that has this name in the workers' `ClientSide`."""

    workers: Workers
    name: str
    result: ClientOutput

    def __call__(self, requests: Sequence[Request]) -> list[ClientOutput]:
        return [self._run(request) for request in requests]

    def _run(self, request: Request) -> ClientOutput:
        positions = request.shares(self.workers.count)
        cohorts = [request.part(own).cohort for own in positions]
        shares = [Share(cohort.assignments, cohort.states) for cohort in cohorts]
        return joined(
            self.workers.run((self.name, _as_arrays(request.broadcast)), shares), positions
        )


def _as_arrays(structure: Nest) -> Nest:
    return tf.nest.map_structure(np.asarray, structure)
