"""Runs trials on an existing Ray cluster. Data and user code travel through Ray."""

import contextlib
import importlib.util
import os
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from federated_opt.core.errors import InputError
from federated_opt.simulation.experiment import user_code
from federated_opt.sweep.results.outcomes import Outcome

if TYPE_CHECKING:
    from federated_opt.simulation.data.examples import Examples
    from federated_opt.simulation.given import Given
    from federated_opt.simulation.resources import Resources
    from federated_opt.sweep.execution.trial_runner import Training, TrialQueue

_ATTEMPTS = 3
# These decide rounding, so workers copy the driver's, and results do not depend on where they ran.
_SHARED_VARIABLES = ("TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTRAOP_THREADS", "TF_CPP_MIN_LOG_LEVEL")


class Job(NamedTuple):
    """What every worker is sent.

    Attributes:
        loaded: The data, as `DataStore` holds it.
        given: What the program gave, without the data.
        registered: The program's own classes that the trials call by name.
        training: Returns what trains a trial, given the worker's resources.
    """

    loaded: dict[str, "Examples"]
    given: "Given"
    registered: list[type[Any]]
    seeds: int
    training: Callable[["Resources"], "Training"]


class TrialWorker:
    """The Ray actor. TensorFlow loads only after the environment is set."""

    def __init__(self, environment: dict[str, str | None], snapshots: user_code.Snapshots) -> None:
        """Takes the text of the driver's code, which imports then get in place of any file."""
        for name, value in environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        self._for_life = contextlib.ExitStack()
        self._for_life.enter_context(user_code.frozen(snapshots))

    def load(self, job: "Job") -> None:
        """Receives the data and what the driver's program defined."""
        from federated_opt.core import registry
        from federated_opt.simulation import process
        from federated_opt.simulation.resources import Resources
        from federated_opt.sweep.execution.trial_runner import TrialRunner

        self._for_life.enter_context(process.own_tff_worker())
        for declared in job.registered:
            registry.register(declared)
        resources = Resources(job.given)
        resources.data.loaded, resources.cores = job.loaded, 1
        self._runner = TrialRunner(job.training(resources), job.seeds)

    def start(self, trial: Outcome) -> Any:
        """See `TrialRunner.start`."""
        return self._runner.start(trial)

    def advance(self, reason_to_stop: str | None) -> Any:
        """See `TrialRunner.advance`."""
        return self._runner.advance(reason_to_stop)


def check_address(address: str) -> None:
    """Refuses, quickly, an address at which Ray would wait for minutes or start a new cluster."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("`--ray` needs Ray: install the `ray` extra, or run `pip install ray`.")
    if address == "auto":
        return
    try:
        place = urlsplit(address if "//" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((place.hostname, place.port), timeout=5).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at {address!r} ({error}). Start one with `ray start --head`."
        ) from error


def run(address: str, queue: "TrialQueue", job: Job, cores: int) -> None:
    """Runs the queue's trials, one per `cores` cores of the cluster at a time."""
    with _connected(address) as ray:
        count = min(int(ray.cluster_resources().get("CPU", 0)) // cores, queue.most_at_once)
        if count < 1:
            raise InputError(
                f"A trial needs {cores} cores, and the Ray cluster has fewer; lower `threads`."
            )
        payload = ray.put(job)
        actor_class = ray.remote(num_cpus=cores)(TrialWorker)
        environment = {name: os.environ.get(name) for name in _SHARED_VARIABLES}
        # Each call in flight, with its actor, its trial if it has one, and the deaths so far.
        calls: dict[Any, tuple[Any, Outcome | None, int]] = {}

        def launch(trial: Outcome | None, deaths: int) -> None:
            actor = actor_class.remote(environment, user_code.snapshots())
            calls[actor.load.remote(payload)] = actor, trial, deaths

        for _ in range(count):
            launch(None, 0)
        idle: list[Any] = []
        while calls:
            (call,), _ = ray.wait(list(calls))
            actor, trial, deaths = calls.pop(call)
            try:
                answer = ray.get(call)
            except InputError as error:  # Ray has put the worker's traceback into its message.
                raise getattr(error, "cause", error) from None
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                ray.kill(actor)
                if trial is not None and idle and deaths + 1 < _ATTEMPTS:
                    actor = idle.pop()  # A new one might find no free core.
                    calls[actor.start.remote(trial)] = actor, trial, deaths + 1
                    continue
                if deaths + 1 < _ATTEMPTS:
                    launch(trial, deaths + 1)
                    continue
                if trial is None:
                    raise ConnectionError(
                        "Ray's workers do not start; is federated-opt installed on every node? "
                        f"{error}"
                    ) from error
                answer, actor = trial, None
                trial.status, trial.reason = "failed", f"its worker died {_ATTEMPTS} times"
            if isinstance(answer, Outcome):
                queue.finish(answer)
                trial = None
            if actor is None:
                launch(None, 0)
            elif trial is None:
                idle.append(actor)
            elif answer is None:  # This actor has just taken the place of one that died.
                calls[actor.start.remote(trial)] = actor, trial, deaths
            else:
                reason = queue.should_prune(trial.name, answer)
                calls[actor.advance.remote(reason)] = actor, trial, deaths
            while idle and (trial := queue.ask()):
                actor = idle.pop()
                calls[actor.start.remote(trial)] = actor, trial, 0
            if idle and not any(trial for _, trial, _ in calls.values()):
                break  # No trial is left or running, so actors that are still starting are spare.


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    # Under `uv run`, Ray would upload the working folder and rebuild the environment.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():
        yield ray
        return
    ray.init(address=address, logging_level="ERROR", log_to_driver=False)
    try:
        yield ray
    finally:
        ray.shutdown()
