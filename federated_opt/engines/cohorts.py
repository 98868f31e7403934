"""Draws a round's clients and the order of their examples. Every engine trains on this."""

import math
from typing import NamedTuple

import numpy as np

from federated_opt.core import seeds
from federated_opt.data.examples import FederatedData
from federated_opt.experiment import settings


class Assignment(NamedTuple):
    """One client's work in one round.

    Attributes:
        client: The client's index.
        order: Row numbers in the order of training, for whole epochs end to end.
        span: As in `ClientData`.
        seed: Seeds dropout and other random layers.
    """

    client: int
    order: np.ndarray
    span: tuple[int, int, int]
    seed: int


class Draw(NamedTuple):
    """The clients that train in a round, and the number that were chosen but never report."""

    assignments: list[Assignment]
    absent: int


def draw(data: FederatedData, experiment: settings.Experiment, round_index: int) -> Draw:
    """Returns the cohort of a round, counted from 0."""

    def generator(stream: seeds.Stream) -> np.random.Generator:
        return seeds.generator(experiment.seed, stream, round_index)

    conditions, size = experiment.cohort, experiment.clients_per_round
    sampler = generator(seeds.Stream.COHORT)
    if conditions.sampling == "poisson":
        # If each client takes part by itself, their number is binomial.
        size = sampler.binomial(data.num_clients, size / data.num_clients)
    clients = np.sort(sampler.choice(data.num_clients, size, replace=False)).tolist()
    shares = np.ones(size)
    if conditions.straggler_rate:
        is_slow, part = generator(seeds.Stream.STRAGGLERS).random((2, size))
        shares = np.where(is_slow < conditions.straggler_rate, part, 1)

    rng, jobs = generator(seeds.Stream.BATCHES), []
    for client, seed, share in zip(
        clients, rng.integers(2**62, size=size).tolist(), shares.tolist(), strict=True
    ):
        order, span = work(data.rows_of(client), experiment.client, rng, round_index, share)
        jobs.append(Assignment(client, order, span, seed))
    if conditions.drop_rate:
        # They are left out last, so that the others train as they would have.
        reports = generator(seeds.Stream.DROPOUTS).random(size) >= conditions.drop_rate
        jobs = [job for job, does_report in zip(jobs, reports, strict=True) if does_report]
    return Draw(jobs, size - len(jobs))


def work(
    rows: np.ndarray,
    client: settings.Client,
    rng: np.random.Generator,
    round_index: int = 0,
    share: float = 1.0,
) -> tuple[np.ndarray, tuple[int, int, int]]:
    """Returns the `order` and the `span` for a client that does this share of its steps."""
    per_epoch = math.ceil(len(rows) / client.batch_size)
    steps = client.steps or client.epochs * per_epoch
    # In a fixed order, a client with few steps would otherwise never reach its later rows.
    first = 0 if client.shuffle else round_index * steps % per_epoch
    order = rows[None].repeat(math.ceil((first + steps) / per_epoch), axis=0)
    order = rng.permuted(order, axis=1) if client.shuffle else order
    if share < 1:
        steps = 1 + int(share * (steps - 1))

    def position(batches: int) -> int:
        return batches // per_epoch * len(rows) + batches % per_epoch * client.batch_size

    return order.reshape(-1), (len(rows), position(first), position(first + steps))
