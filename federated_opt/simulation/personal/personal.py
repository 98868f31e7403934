"""Models that differ from client to client: by private weights, or by fine-tuning."""

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from federated_opt.aggregators import Mean
from federated_opt.algorithms import FedAvg
from federated_opt.core import randomness, seeds
from federated_opt.core.errors import InputError, log
from federated_opt.core.protocol import Optimizer
from federated_opt.core.round_part import Weights
from federated_opt.data.examples import NO_OWNER, FederatedData
from federated_opt.engines import cohorts
from federated_opt.engines.base import Host
from federated_opt.experiment import descriptions, settings
from federated_opt.rounds import hooks
from federated_opt.rounds.batches import ClientData
from federated_opt.rounds.client_optimizer import ClientOptimizer, zeros_of
from federated_opt.rounds.definition import Round, sides
from federated_opt.rounds.graphs import FlatFunction, specs_of
from federated_opt.rounds.sharing import Sharing
from federated_opt.rounds.state import Broadcast, ClientState
from federated_opt.rounds.task import Rows
from federated_opt.simulation.personal import fine_tuning_rate
from federated_opt.simulation.progress import Best
from federated_opt.simulation.scoring.evaluator import ScoredWeights
from federated_opt.tasks.keras_task import KerasTask
from federated_opt.tasks.personal_weights import PersonalWeights


def check_owners(data: FederatedData, who: str) -> None:
    """Refuses held-out rows for which `who` would have no client's model."""
    start = f"{who} scores each client's own model on that client's held-out rows"
    for name, owners in data.owners.items():
        if unowned := np.count_nonzero(owners == NO_OWNER):
            raise InputError(
                f"{start}, but {unowned:,} {name} rows belong to no client. Give them their "
                "clients, or leave that set out and use `data.test_fraction`."
            )
        strangers = np.count_nonzero(owners >= data.num_clients)
        if strangers == len(owners):
            raise InputError(
                f"{start}, but no client that trains has any {name} rows. Hold out some of each "
                'client\'s rows, as data.holdout = "rows" does.'
            )
        if strangers:
            log.warning(
                "%d %s rows belong to clients without training rows, so the model that scores "
                "them has learned nothing of its own.",
                strangers,
                name,
            )


def weights_of(kept: Best, sharing: Sharing) -> ScoredWeights:
    """Returns one round's weights: all clients' alike, or a function that gives each its own."""
    clients, arrays = kept.private

    def of_client(client: int) -> Weights:
        row = bisect.bisect_left(clients, client)
        if row == len(clients) or clients[row] != client:
            return kept.weights
        return sharing.with_private(kept.weights, [tf.constant(array[row]) for array in arrays])

    return of_client if sharing.private else kept.weights


def handed_over(
    kept: Best, sharing: Sharing, task: KerasTask, data: FederatedData
) -> PersonalWeights:
    """Returns the private weights by the clients' names."""
    clients, arrays = kept.private
    if sharing.private and (idle := data.num_clients - len(clients)):
        log.warning(
            "%d clients were never chosen, so they are scored with untrained private weights. "
            "Raise `rounds` or `clients_per_round`.",
            idle,
        )
    by_place = dict(zip(task.places_in_set_weights(sharing.private), arrays, strict=True))
    return PersonalWeights([data.client_names[client] for client in clients], by_place)


class FineTuning:
    """Trains a copy of the final model on each client, as FedAvg's first round would."""

    def __init__(
        self, experiment: settings.Experiment, optimizer: Optimizer, task: KerasTask, host: Host
    ) -> None:
        self._experiment = experiment
        rate = fine_tuning_rate.of(experiment, optimizer)
        # Schedules that count rounds stand still within a round.
        fresh = ClientOptimizer(optimizer, rate.clock is not None, zeros=zeros_of(optimizer))
        work, server = sides(task, fresh, optimizer, FedAvg(), Mean())  # The server never steps.
        one_round = Round(work, server, experiment.seed, experiment.client.batch_size, None, None)
        start = one_round.start(task, task.read())
        self._broadcast = rate.applied_to(start.broadcast)

        def train(broadcast: Broadcast, data: ClientData) -> Weights:
            with randomness.seeded(data.seed, hooks.Noise.CLIENT):
                return work.train(task, broadcast, data.batches(broadcast), ClientState()).weights

        self._train = host.graphs.get(
            ("fine tuning", task, descriptions.graph_keys(one_round, start)),
            lambda: FlatFunction(train, specs_of(start.broadcast), ClientData.specs(task.specs)),
        )

    def of(self, final: ScoredWeights, data: FederatedData, examples: Rows) -> ScoredWeights:
        """Returns a function that fine-tunes a client's model each time it is called."""
        experiment = self._experiment
        if not (steps := experiment.fine_tune.steps):
            return final
        length = dataclasses.replace(experiment.client, epochs=1, steps=steps)

        def of_client(client: int) -> Sequence[tf.Tensor]:
            weights = final(client) if callable(final) else final
            if client >= data.num_clients:
                return weights
            rng = seeds.generator(experiment.seed, seeds.Stream.FINE_TUNING, client)
            order, span = cohorts.work(data.rows_of(client), length, rng)
            own = ClientData(examples, order, np.array(span, np.int32), rng.integers(2**62))
            return self._train(self._broadcast._replace(weights=tuple(weights)), own)

        return of_client
