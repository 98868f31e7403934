"""The `tff` engine: the round as a `LearningProcess`, run by TFF's own runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from federated_opt.core.protocol import Optimizer
from federated_opt.simulation.data.examples import Encoded
from federated_opt.simulation.round import client_work
from federated_opt.simulation.round.client_loop import ClientData
from federated_opt.simulation.round.client_work import Broadcast, ClientWork, ServerState
from federated_opt.simulation.round.cohorts import Assignment
from federated_opt.simulation.tasks.task_pool import TaskPool, specs_of


def build_process(
    replicas: TaskPool, work: ClientWork, server_optimizer: Optimizer, initial: ServerState
) -> Any:
    """Returns a `tff.learning.templates.LearningProcess` whose clients take `client_values`."""
    values = as_arrays(initial)
    state_type = tff.types.tensorflow_to_type(specs_of(initial))
    data_specs = ClientData(
        *replicas.task.specs(), tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([], tf.int64)
    )
    data_type = tff.types.tensorflow_to_type(data_specs)

    @tff.tensorflow.computation
    def initial_state() -> ServerState:
        return tf.nest.map_structure(tf.constant, values)

    @tff.tensorflow.computation(state_type.broadcast, data_type)
    def client_update(broadcast: Broadcast, data: ClientData) -> client_work.Totals:
        replica = replicas.new_replica()
        return tf.function(lambda: work.update(replica, broadcast, data)[0], autograph=False)()

    @tff.tensorflow.computation(state_type, client_update.type_signature.result)
    @tf.function(autograph=False)
    def server_update(state: ServerState, totals: client_work.Totals) -> Any:
        return client_work.server_update(server_optimizer, replicas.first, state, totals)

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_eval(initial_state, tff.SERVER)

    @tff.federated_computation(
        tff.FederatedType(state_type, tff.SERVER), tff.FederatedType(data_type, tff.CLIENTS)
    )
    def next_round(state: Any, data: Any) -> Any:
        shares = tff.federated_map(client_update, (tff.federated_broadcast(state.broadcast), data))
        state, metrics = tff.federated_map(server_update, (state, tff.federated_sum(shares)))
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    @tff.tensorflow.computation(state_type)
    def get_weights(state: ServerState) -> Any:
        return state.broadcast.weights

    @tff.tensorflow.computation(state_type, state_type.broadcast.weights)
    def set_weights(state: ServerState, weights: Any) -> ServerState:
        return state._replace(broadcast=state.broadcast._replace(weights=weights))

    return tff.learning.templates.LearningProcess(initialize, next_round, get_weights, set_weights)


def client_values(encoded: Encoded, cohort: Sequence[Assignment]) -> list[ClientData]:
    """Returns each client's own examples as tensors, which TFF moves much faster than datasets."""
    values = []
    for job in cohort:
        rows, order = np.unique(job.order, return_inverse=True)
        order = order.reshape(job.order.shape).astype(np.int32)
        values.append(ClientData(encoded.x[rows], encoded.y[rows], order, np.int64(job.seed)))
    return values


def as_arrays(structure: Any) -> Any:
    """Returns a structure of tensors as NumPy values."""
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), structure)
