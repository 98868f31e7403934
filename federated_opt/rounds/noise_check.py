"""Warns of noise in a user's rule, algorithm or aggregator that the run's seed does not decide."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from federated_opt.aggregators.routes import Route
from federated_opt.algorithms import ModelWeight
from federated_opt.core import randomness
from federated_opt.core.declarations import is_built_in
from federated_opt.core.round_part import Nest, Weights
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.rounds.batches import ClientData
from federated_opt.rounds.definition import Round, Start
from federated_opt.rounds.graphs import specs_of, trace
from federated_opt.rounds.state import Upload, zeros
from federated_opt.rounds.task import Batch, BatchResult, Gradient, Rows, Task


@dataclasses.dataclass
class _StandInTask(Task):
    """Takes the place of the model, whose noise is another matter. It is traced, but never run."""

    trainable: Sequence[int]
    specs: Sequence[tf.TensorSpec]
    statistics: Sequence[int] = ()
    described: Sequence[ModelWeight] = ()

    def start(self, all_weights: Sequence[tf.Tensor], seed: tf.Tensor) -> None:
        pass

    def hold(self, weights: Weights) -> None:
        pass

    def gradient(self, batch: Batch) -> BatchResult:
        weights = tuple(zeros(self.specs[i]) for i in self.trainable)
        return BatchResult(tf.zeros((), tf.float64), weights, weights, ())

    def gradient_at(self, weights: Weights, buffers: Nest, batch: Batch) -> Gradient:
        return self.gradient(batch).gradient

    def loss_sum(self, batch: Batch) -> tf.Tensor:
        return self.gradient(batch).loss_sum

    def trained(self) -> dict[int, tf.Tensor]:
        return {}


def warning(definition: Round, task: Task, start: Start) -> str | None:
    """Returns what to tell a user whose own code in this round has such noise."""
    optimizers = definition.method.client, definition.method.server
    in_optimizers = [part for o in optimizers if isinstance(o, RuleOptimizer) for part in o.parts]
    parts = [*in_optimizers, definition.client.algorithm, definition.client.aggregator]
    names = dict.fromkeys(part.name for part in parts if not is_built_in(type(part)))
    if not names:
        return None
    stand_in = _StandInTask(task.trainable, specs_of(start.server.weights))

    def received(upload: Upload) -> Nest:
        """Returns what the server has of a cohort of one."""
        uploads = definition.client.uploads
        stack = tf.nest.map_structure(lambda tensor: tensor[None], uploads.row(upload))
        return uploads.summand(upload), stack, uploads.on_routes(upload, Route.PROCESS).items

    def whole_round(start: Start, data: ClientData) -> Nest:
        first = definition.start(stand_in, start.server.weights)
        work, broadcast, batches = definition.client, start.broadcast, data.batches(start.broadcast)
        if work.has_survey:
            answer = work.survey(stand_in, broadcast, batches, start.client)
            broadcast = broadcast.with_survey(definition.server.survey(*received(answer.upload)))
        client = work.run(stand_in, broadcast, batches, start.client)
        state = start.server._replace(processes={})
        server = definition.server.run(
            stand_in, state, broadcast.settings, *received(client.upload)
        )
        return first, client, server

    data = ClientData.specs(Rows(x=(), y=()))
    graphs = [trace(whole_round, specs_of(start), data).graph for _ in range(2)]
    if source := randomness.unseeded_source(*graphs):
        return (
            f"{' or '.join(names)} draws random numbers from {source}. Use `tf.random.stateless_*` "
            "with `fo.random_seed()`, so that the noise follows the run's seed and round."
        )
    return None
