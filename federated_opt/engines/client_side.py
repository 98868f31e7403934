"""The clients' side of a round, apart from the way in which a group of clients is run."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.engines.base import Cohort
from federated_opt.rounds.batches import Batches
from federated_opt.rounds.definition import Round, Start
from federated_opt.rounds.graphs import FlatFunction, specs_of
from federated_opt.rounds.state import Broadcast, ClientResult, ClientState, Upload
from federated_opt.rounds.task import Task
from federated_opt.rounds.uploads import Uploads


class ClientOutput(NamedTuple):
    """The results of one client or of a group: `totals` are added up, and the rest is stacked."""

    totals: Upload
    stack: Upload | tuple[()]
    state: ClientState
    measured: Nest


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
        combine_answers: Takes the survey's totals and stack, and returns its result.
        broadcast: The specs of what clients receive for their training.
    """

    survey: Phase | None
    combine_answers: Any
    training: Phase
    broadcast: Broadcast

    @classmethod
    def trace(
        cls,
        definition: Round,
        start: Start,
        phase: Callable[[Work, Broadcast, ClientState], Phase],
    ) -> "ClientSide":
        """Has `phase` trace each kind of work, for a broadcast and a state with the given specs."""
        work, (broadcast, state) = definition.client, specs_of((start.broadcast, start.client))
        survey, combine_answers = None, None
        if work.has_survey:
            survey = phase(as_work(work.uploads, work.survey), broadcast, state)
            combine_answers = FlatFunction(definition.server.survey, *survey.result[:2])
            broadcast = broadcast.with_survey(combine_answers.result)
        training = phase(as_work(work.uploads, work.run), broadcast, state)
        return cls(survey, combine_answers, training, broadcast)

    def run(self, requests: Sequence[Request]) -> list[tuple[Broadcast, ClientOutput]]:
        """Returns for each request what its clients trained on, and their output."""
        if self.survey is None:
            outputs = self.training(requests)
        else:
            answers = self.survey(requests)
            requests = [
                Request(broadcast.with_survey(self.combine_answers(*answer[:2])), cohort)
                for (broadcast, cohort), answer in zip(requests, answers, strict=True)
            ]
            outputs = [
                output._replace(measured=np.add(output.measured, answer.measured))
                for output, answer in zip(self.training(requests), answers, strict=True)
            ]
        return [(r.broadcast, output) for r, output in zip(requests, outputs, strict=True)]


def as_work(uploads: Uploads, work: Callable[..., ClientResult]) -> Work:
    """Has each client take the server's first step too, so that uploads need not be held."""

    def run(*arguments: Nest) -> ClientOutput:
        upload, state, measured, _ = work(*arguments)
        return ClientOutput(uploads.summand(upload), uploads.row(upload), state, measured)

    return run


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
    rows = [output[1:] for output in outputs]
    return ClientOutput(
        totals, *tf.nest.map_structure(lambda *parts: np.concatenate(parts)[order], *rows)
    )


def _added(first: Nest, *others: Nest) -> Nest:
    return tf.raw_ops.AddN(inputs=[first, *others]) if others else first
