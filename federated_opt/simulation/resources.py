"""What successive runs share, so that a sweep loads and traces each thing once."""

import contextlib

import joblib

from federated_opt.core.cache import Cache
from federated_opt.simulation.data.examples import FederatedData
from federated_opt.simulation.data.store import DataStore
from federated_opt.simulation.engines.engine import Host
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.given import Given
from federated_opt.simulation.tasks import models
from federated_opt.simulation.tasks.task_pool import TaskPool

_MODELS_KEPT = 8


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
        self.data = DataStore(self.given.data)
        self.host = self.enter_context(Host())
        self.cores = joblib.cpu_count()  # This respects affinity and container quotas.
        self._task_pools = Cache(_MODELS_KEPT)

    def for_thread(self, cores: int) -> "Resources":
        """Returns resources with the same data and their own models, to train beside these.

        Only training may overlap: loading, splitting and tracing must take turns.
        """
        other = self.enter_context(Resources(self.given))
        other.data, other.cores = self.data, cores
        return other

    def tasks(self, experiment: settings.Experiment, data: FederatedData) -> TaskPool:
        """Returns the model's copies: one per thread, and no more than the cohort can use."""
        shape = models.DataShape.of(data.encoded.x, data.encoded.y, data.classes)
        threads = min(experiment.threads or self.cores, experiment.clients_per_round)
        model = self.given.model or experiment.model
        return self._task_pools.get(
            (experiment.model, shape, threads),
            lambda: TaskPool(models.factory(model, shape), shape, threads),
        )
