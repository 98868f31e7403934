"""The clients' side of a round, apart from the way in which a group of clients is run."""

import functools
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.learning.round.batches import Batches
from federated_opt.learning.round.client_work import ClientWork
from federated_opt.learning.round.definition import Start
from federated_opt.learning.round.graphs import specs_of
from federated_opt.learning.round.state import Broadcast, ClientOutput, ClientState
from federated_opt.learning.round.task import Task
from federated_opt.simulation.engines.engine import Cohort

# What one client does: its answer to a survey, or its training.
Work: TypeAlias = Callable[[Task, Broadcast, Batches, ClientState], ClientOutput]


class Request(NamedTuple):
    """Some clients of one run, and what they receive."""

    broadcast: Broadcast
    cohort: Cohort

    def shares(self, most: int) -> list[list[int]]:
        """Shares the cohort's positions out among up to `most` workers, and at least one."""
        sizes = [end - begin for _, begin, end in (job.span for job in self.cohort.assignments)]
        batch_size = int(self.broadcast.client_settings.batch_size)
        return balance(sizes, min(max(len(sizes), 1), most), batch_size)

    def part(self, positions: list[int]) -> "Request":
        """Returns the request for the clients at these positions."""
        inputs, assignments, states = self.cohort
        states = tf.nest.map_structure(lambda stacked: stacked[positions], states)
        return self._replace(cohort=Cohort(inputs, [assignments[i] for i in positions], states))


class Phase(Protocol):
    """One `Work`, traced for groups of clients.

    Attributes:
        result: The specs of an output.
    """

    result: ClientOutput

    def __call__(self, requests: Sequence[Request]) -> list[ClientOutput]:
        """Returns an output for each request: the totals added, and the rest in its order."""


class ClientSide(NamedTuple):
    """The phases of a round.

    Attributes:
        broadcast: The specs of what clients receive for their training.
    """

    survey: Phase | None
    training: Phase
    broadcast: Broadcast

    @classmethod
    def trace(
        cls, work: ClientWork, start: Start, phase: Callable[[Work, Broadcast, ClientState], Phase]
    ) -> "ClientSide":
        """Has `phase` trace each kind of work, for a broadcast and a state with the given specs."""
        broadcast, state = specs_of((start.broadcast, start.client))
        survey = None
        if work.has_survey:
            survey = phase(functools.partial(_survey, work), broadcast, state)
            answer: Nest = survey.result.totals
            broadcast = broadcast.with_survey(answer)
        return cls(survey, phase(work.run, broadcast, state), broadcast)

    def run(self, requests: Sequence[Request]) -> list[tuple[Broadcast, ClientOutput]]:
        """Returns for each request what its clients trained on, and their output."""
        if self.survey is not None:
            answers: list[Nest] = [output.totals for output in self.survey(requests)]
            requests = [
                Request(broadcast.with_survey(answer), cohort)
                for (broadcast, cohort), answer in zip(requests, answers, strict=True)
            ]
        outputs = self.training(requests)
        return [(r.broadcast, output) for r, output in zip(requests, outputs, strict=True)]


def balance(sizes: Sequence[int], workers: int, batch_size: int) -> list[list[int]]:
    """Shares out positions in the cohort: the largest client first, to the least loaded worker."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        load, worker = loads[0]
        shares[worker].append(position)
        # Starting and finishing a client costs about as much as one more batch.
        heapq.heapreplace(loads, (load + sizes[position] + batch_size, worker))
    return shares


def joined(outputs: Sequence[ClientOutput], shares: Sequence[Sequence[int]]) -> ClientOutput:
    """Returns a cohort's output, from those for these shares of its positions."""
    order = np.argsort(np.concatenate(shares))
    totals = tf.nest.map_structure(_added, *(output.totals for output in outputs))
    rows = [(output.stack, output.state) for output in outputs]
    stack, states = tf.nest.map_structure(lambda *parts: np.concatenate(parts)[order], *rows)
    return ClientOutput(totals, stack, states)


def _added(first: Nest, *others: Nest) -> Nest:
    return tf.raw_ops.AddN(inputs=[first, *others]) if others else first


def _survey(work: ClientWork, *arguments: Nest) -> ClientOutput:
    answer: Nest = work.survey(*arguments)
    return ClientOutput(answer, (), ClientState())
