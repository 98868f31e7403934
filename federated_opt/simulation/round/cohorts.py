"""Draws a round's clients and the order of their examples. Both engines train on this."""

from typing import NamedTuple

import numpy as np

from federated_opt.simulation.data.examples import FederatedData
from federated_opt.simulation.experiment import seeds, settings


class Assignment(NamedTuple):
    """One client's work in one round.

    Attributes:
        client: The client's index.
        order: Row numbers in the order of training, a line per epoch.
        seed: Seeds dropout and other random layers.
    """

    client: int
    order: np.ndarray
    seed: int


def draw(
    data: FederatedData, experiment: settings.Experiment, round_index: int
) -> list[Assignment]:
    """Returns the cohort of a round, counted from 0, sampled without replacement."""
    sampler = seeds.generator(experiment.seed, seeds.Stream.COHORT, round_index)
    clients = np.sort(sampler.choice(data.num_clients, experiment.clients_per_round, replace=False))
    rng = seeds.generator(experiment.seed, seeds.Stream.BATCHES, round_index)
    layer_seeds = rng.integers(2**62, size=len(clients))
    return [
        Assignment(client, epoch_orders(data.rows_of(client), experiment.client, rng), seed)
        for client, seed in zip(clients.tolist(), layer_seeds.tolist(), strict=True)
    ]


def epoch_orders(rows: np.ndarray, client: settings.Client, rng: np.random.Generator) -> np.ndarray:
    """Returns `rows` once per epoch, shuffled anew each time unless that is off."""
    order = rows[None].repeat(client.epochs, axis=0)
    if client.shuffle:
        for epoch in order:
            rng.shuffle(epoch)
    return order
