"""What successive runs share, so that a sweep loads and traces each thing once."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import joblib
import numpy as np

from federated_opt.core.cache import Cache
from federated_opt.core.round_part import Weights
from federated_opt.data.examples import FederatedData
from federated_opt.data.sources.store import DataStore
from federated_opt.engines.base import Host
from federated_opt.experiment import settings
from federated_opt.experiment.given import Given
from federated_opt.rounds.cohorts import Cohorts, Draw
from federated_opt.rounds.task import Inputs
from federated_opt.simulation.scoring.batch_scores import ScoringGraphs
from federated_opt.simulation.scoring.evaluator import Evaluator
from federated_opt.tasks import data_checks, feeding, implied_settings, models
from federated_opt.tasks.data_shape import DataShape
from federated_opt.tasks.task_pool import TaskPool

_MODELS_KEPT = 8
_LOSSES_KEPT = 256


class Resources(contextlib.ExitStack):
    """Sharing them never changes a result. Closing them stops the engines' services.

    Attributes:
        given: What stands in for the experiments' names.
        data: The data that has been loaded and split.
        host: The engines' graphs and services.
        cores: The threads to use where an experiment does not say.
    """

    def __init__(self, given: Given | None = None) -> None:
        super().__init__()
        self.given = given or Given()
        self.data = DataStore(self.given.data, self.given.validation_data)
        self.host = self.enter_context(Host())
        self.cores = joblib.cpu_count()  # This respects affinity and container quotas.
        self._task_pools, self._evaluators = Cache(_MODELS_KEPT), Cache(_MODELS_KEPT)
        self._implied, self._losses = Cache(_MODELS_KEPT), Cache(_LOSSES_KEPT)
        self._inputs, self._draws = Cache(_MODELS_KEPT), Cache(_MODELS_KEPT)

    def for_thread(self, cores: int) -> "Resources":
        """Returns resources with the same data and their own models, to train beside these.

        Only training may overlap: loading, splitting and tracing must take turns.
        """
        other = self.enter_context(Resources(self.given))
        other.data, other.cores = self.data, cores
        return other

    def split(self, experiment: settings.Experiment) -> tuple[settings.Data, FederatedData]:
        """Returns the `[data]` table with all that applies filled in, and the data split by it."""
        source = self.data.examples(experiment.data)
        implied = self._implied.get(
            (id(source), repr(experiment.model)),
            lambda: implied_settings.find(self.data, experiment, self.given.model),
        )
        keys = dataclasses.replace(experiment.data, **implied)
        data = self.data.split(keys, experiment.seed, experiment.model)
        return self.data.resolve(keys), data

    def tasks(self, experiment: settings.Experiment, data: FederatedData) -> TaskPool:
        """Returns the model with its threads, of which there are no more than a cohort can use."""
        shape, chosen = DataShape.of(data.encoded, data.classes, data.train_size), experiment.model
        threads = min(
            experiment.threads or self.cores, experiment.clients_per_round, data.num_clients
        )

        def make_pool() -> TaskPool:
            make_model = models.factory(self.given.model or chosen, models.shape_for(chosen, shape))
            return TaskPool(make_model, shape, chosen, threads)

        return self._task_pools.get(repr((chosen, shape, threads)), make_pool)

    def inputs(
        self, experiment: settings.Experiment, data: FederatedData, tasks: TaskPool
    ) -> Inputs:
        """Returns the training examples, as one object for all runs that have the same."""

        def make() -> tuple[FederatedData, Inputs]:
            rows = feeding.training_rows(data, tasks.task.plan, experiment.model.class_weight)
            # Keeping the split beside its result stops its id from being reused.
            return data, Inputs.of(rows, self.data.input_tensors(data.encoded))

        return self._inputs.get((tasks, id(data)), make)[1]

    def draws(self, cohorts: Cohorts, data: FederatedData) -> Callable[[int], Draw]:
        """Returns `cohorts.draw` by round. Runs that go round by round together share each draw."""
        draw = functools.partial(cohorts.draw, data.rows_of)  # It keeps the data's id in use.
        return self._draws.get((cohorts, id(data)), lambda: functools.lru_cache(maxsize=1)(draw))

    def untrained_loss(
        self, evaluator: Evaluator, seed: int, weights: Weights, rows: np.ndarray
    ) -> float:
        """Returns the loss of a seed's initial weights on some rows."""
        key = evaluator, seed, rows.tobytes()
        return self._losses.get(key, lambda: evaluator.evaluate(weights, rows)["loss"])

    def evaluator(
        self, experiment: settings.Experiment, data: FederatedData, tasks: TaskPool
    ) -> Evaluator:
        """Returns what scores these tasks' weights on this data, unless they cannot take it."""
        graphs = self.host.graphs.get(
            ("scoring", tasks), lambda: ScoringGraphs(tasks, experiment.model)
        )

        def make() -> Evaluator:
            data_checks.check(self.data.examples(experiment.data), data, tasks, experiment)
            return Evaluator(graphs, experiment, data, self.data.input_tensors(data.encoded))

        # The evaluator holds the data, which stops the data's id from being reused.
        return self._evaluators.get((graphs, id(data), experiment.client.batch_size), make)
