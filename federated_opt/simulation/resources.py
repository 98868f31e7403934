"""What runs can share: loaded data, replicas, traced graphs and TFF's worker."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import joblib
import tensorflow as tf

from federated_opt.core.protocol import Optimizer
from federated_opt.simulation import builders
from federated_opt.simulation.data import sources, splitting
from federated_opt.simulation.data.examples import Encoded, Examples, FederatedData
from federated_opt.simulation.engines import local_engine
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.round.client_work import ClientWork, RoundMetrics, ServerState
from federated_opt.simulation.round.cohorts import Assignment
from federated_opt.simulation.tasks import models
from federated_opt.simulation.tasks.task_pool import TaskPool

_T = TypeVar("_T")
# How many of each kind are kept. Past that the least recently used goes, so memory stays flat.
_CAPACITY = {"split": 8, "tensors": 8, "replicas": 8, "graph": 48}


class Inputs(NamedTuple):
    """Data split for a seed, with its examples as tensors."""

    data: FederatedData
    x: tf.Tensor
    y: tf.Tensor


# Takes the state, the inputs, the cohort and the kept client states; returns the changed ones.
RunRound = Callable[
    [ServerState, Inputs, Sequence[Assignment], Mapping[int, Any]],
    tuple[ServerState, RoundMetrics, dict[int, Any]],
]


def source_key(data: settings.Data) -> str:
    """Returns a key that is equal for settings that load the same examples."""
    return repr([getattr(data, key) for key in ("source", *sources.SOURCE_KEYS)])


class Resources(contextlib.ExitStack):
    """Caches that never change a result. Closing it stops TFF's worker.

    Attributes:
        loaded: The examples loaded so far, by `source_key`.
        cores: The threads to use where an experiment does not say.
    """

    def __init__(self, data: Any = None, model: Callable[..., Any] | None = None) -> None:
        """Takes data and a model function that stand in for those an experiment names."""
        super().__init__()
        self.given_data, self.given_model = data, model
        self.cores = joblib.cpu_count()  # Respects affinity and container quotas.
        self.loaded: dict[str, Examples] = {}
        self._caches: dict[str, collections.OrderedDict] = collections.defaultdict(
            collections.OrderedDict
        )
        self._tff_context: Any = None

    def lane(self, cores: int) -> "Resources":
        """Returns a resources with the same data and its own replicas, to train beside this one.

        Only training may overlap: loading, splitting and tracing must take turns.
        """
        lane = Resources(self.given_data, self.given_model)
        lane.cores, lane.loaded = cores, self.loaded
        lane._caches.update({kind: self._caches[kind] for kind in ("split", "tensors")})
        return self.enter_context(lane)

    def examples(self, data: settings.Data) -> Examples:
        """Loads the source, once."""
        if (key := source_key(data)) not in self.loaded:
            self.loaded[key] = sources.load(data, self.given_data)
        return self.loaded[key]

    def split(self, data: settings.Data, seed: int) -> FederatedData:
        """Splits the source for a seed."""
        source = self.examples(data)
        data = splitting.resolve(data, source)
        return self._cached(
            "split", (repr(data), seed), lambda: splitting.split(source, data, seed)
        )

    def inputs(self, data: settings.Data, seed: int) -> Inputs:
        """Returns the split with its tensors, which splits of the same arrays share."""
        split = self.split(data, seed)

        def convert(encoded: Encoded = split.encoded) -> tuple[Encoded, tf.Tensor, tf.Tensor]:
            # Holding `encoded` keeps its id from being reused.
            return encoded, tf.constant(encoded.x), tf.constant(encoded.y)

        return Inputs(split, *self._cached("tensors", id(split.encoded), convert)[1:])

    def replicas(self, experiment: settings.Experiment, data: FederatedData) -> TaskPool:
        """Returns the model's replicas: one per thread, and no more than the cohort can use."""
        task = models.DataShape.of(data.encoded.x, data.encoded.y, data.classes)
        threads = min(experiment.threads or self.cores, experiment.clients_per_round)
        model = self.given_model or experiment.model
        key = experiment.model, task, threads
        return self._cached(
            "replicas", key, lambda: TaskPool(models.factory(model, task), task, threads)
        )

    def engine(
        self,
        experiment: settings.Experiment,
        replicas: TaskPool,
        work: ClientWork,
        server: Optimizer,
        state: ServerState,
    ) -> RunRound:
        """Returns the function that runs a round, reusing graphs that differ only in numbers."""
        # Only float64 maths reads the builder's own digits, which a graph then holds.
        exact = any(weight.dtype == tf.float64 for weight in state.broadcast.weights)
        client_key, server_key = (
            (replicas, builders.structure(o), repr(builders.describe(o)) if exact else None)
            for o in (work.optimizer, server)
        )
        keep_state = experiment.client.keep_state
        work_key = client_key, dataclasses.replace(work, optimizer=None), keep_state  # type: ignore[arg-type]
        if experiment.engine == "tff":
            return self._cached(
                "graph", (work_key, server_key), lambda: self._on_tff(replicas, work, server, state)
            )
        clients = self._cached(
            "graph",
            work_key,
            lambda: local_engine.Clients(replicas, work, state.broadcast, keep_state),
        )
        server_step = self._cached(
            "graph", server_key, lambda: local_engine.trace_server(replicas, server, state)
        )

        def run_round(state: ServerState, inputs: Inputs, cohort: Any, client_states: Any) -> Any:
            totals, new_states = clients.run(
                state.broadcast, inputs.x, inputs.y, cohort, client_states
            )
            return *server_step(state, totals), new_states

        return run_round

    def _on_tff(
        self, replicas: TaskPool, work: ClientWork, server: Optimizer, state: ServerState
    ) -> RunRound:
        import tensorflow_federated as tff  # The other stack has none of these three.

        from federated_opt.simulation.engines import tff_engine, tff_worker

        process = tff_engine.build_process(replicas, work, server, state)
        if self._tff_context is None:
            self._tff_context = self.enter_context(tff_worker.execution_context(len(replicas.all)))

        def run_round(state: ServerState, inputs: Inputs, cohort: Any, client_states: Any) -> Any:
            values = tff_engine.client_values(inputs.data.encoded, cohort)
            with tff.framework.get_context_stack().install(self._tff_context):
                output = process.next(tff_engine.as_arrays(state), values)
            return tf.nest.map_structure(tf.convert_to_tensor, output.state), output.metrics, {}

        return run_round

    def _cached(self, kind: str, key: Hashable, make: Callable[[], _T]) -> _T:
        cache = self._caches[kind]
        if key not in cache:
            cache[key] = make()
            if len(cache) > _CAPACITY[kind]:
                cache.popitem(last=False)
        cache.move_to_end(key)
        return cache[key]
