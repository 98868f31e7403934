"""What runs and sweeps share on a Ray cluster. Data and user code travel through Ray.

Importing this module does not load TensorFlow, since a worker must set its environment first.
"""

import contextlib
import dataclasses
import importlib.util
import os
import socket
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from federated_opt.core.errors import InputError, log
from federated_opt.experiment import settings, user_code

if TYPE_CHECKING:
    from federated_opt.data.examples import Examples
    from federated_opt.experiment.given import Given
    from federated_opt.simulation.resources import Resources

ATTEMPTS = 3
_PATIENCE = 60  # Seconds.
# These decide rounding, so workers copy the driver's, and results do not depend on where they ran.
_SHARED_VARIABLES = (
    *("TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTRAOP_THREADS", "TF_CPP_MIN_LOG_LEVEL"),
    "FEDOPT_XLA",
)
# Workers ask for no GPU. Ray 2.52 then hides them, but in 2.61 each worker would take them all.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


class Shipment(NamedTuple):
    """What a worker needs of the driver's program.

    Attributes:
        loaded: The data, as `DataStore` holds it.
        earlier: Likewise the rows of earlier runs, which may have been found from given data.
        given: What the program gave, without the data.
        registered: The program's own classes that the experiments call by name.
        floatx: Keras's default dtype.
        policy: The name of Keras's global precision policy.
    """

    loaded: dict[str, "Examples"]
    earlier: dict[Any, Any]
    given: "Given"
    registered: list[type[Any]]
    floatx: str
    policy: str

    @classmethod
    def of(cls, resources: "Resources", experiments: Iterable[settings.Experiment]) -> "Shipment":
        """Packs what these experiments train with."""
        import tensorflow as tf

        from federated_opt.experiment import own_code

        given = dataclasses.replace(resources.given, data=None, validation_data=None)
        precision = tf.keras.backend.floatx(), tf.keras.mixed_precision.global_policy().name
        return cls(
            resources.data.loaded,
            resources.data.earlier,
            given,
            own_code.registered(experiments, given),
            *precision,
        )

    def unpack(self) -> "Resources":
        """Sets a worker's process up like the driver's."""
        import tensorflow as tf

        from federated_opt.core import registry
        from federated_opt.simulation.resources import Resources

        tf.keras.backend.set_floatx(self.floatx)
        if tf.keras.mixed_precision.global_policy().name != self.policy:
            tf.keras.mixed_precision.set_global_policy(self.policy)
        for declared in self.registered:
            registry.register(declared)
        resources = Resources(self.given)
        resources.data.loaded, resources.data.earlier = self.loaded, self.earlier
        resources.cores = 1
        return resources


class Worker:
    """The base of the Ray actors."""

    def __init__(self, environment: dict[str, str | None], snapshots: user_code.Snapshots) -> None:
        """Takes the text of the driver's code, which imports then get in place of any file."""
        for name, value in environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        self._for_life = contextlib.ExitStack()
        self._for_life.enter_context(user_code.frozen(snapshots))


class WorkerDiedError(Exception):
    """A worker was lost in the middle of a call."""


class Cluster:
    """Starts workers of one kind, and waits for their answers.

    Attributes:
        ray: The connected module.
        capacity: The number of workers that the nodes can hold.
    """

    def __init__(self, ray: Any, worker: type[Worker], cores: int) -> None:
        self.ray = ray
        sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        self.capacity = sum(size // cores for size in sizes)  # No worker can span two nodes.
        if not self.capacity:
            advice = "lower `threads`" if any(sizes) else "add a node with cores"
            raise InputError(
                f"A worker needs {cores} cores on one node, and the Ray cluster's largest has "
                f"{max(sizes, default=0)}; {advice}."
            )
        self._actor_class = ray.remote(num_cpus=cores)(worker)
        self._actors: list[Any] = []
        self._has_answered = False

    def start_worker(self) -> Any:
        """Returns a new actor, which may have to wait for its cores."""
        environment = {**{name: os.environ.get(name) for name in _SHARED_VARIABLES}, **_NO_GPUS}
        self._actors.append(self._actor_class.remote(environment, user_code.snapshots()))
        return self._actors[-1]

    def first_finished(self, calls: Iterable[Any]) -> Any:
        """Waits for one of these calls."""
        calls = list(calls)
        if not self._has_answered and not self.ray.wait(calls, timeout=_PATIENCE)[0]:
            log.warning("Still waiting for a worker. `ray status` shows whether cores are free.")
        self._has_answered = True
        return self.ray.wait(calls)[0][0]

    def answer(self, call: Any, actor: Any) -> Any:
        """Returns a call's result, or raises its error as the worker's own code raised it."""
        exceptions = self.ray.exceptions
        try:
            return self.ray.get(call)
        except exceptions.RayTaskError as error:  # Ray has put a traceback into its message.
            raise error.cause from error
        except (
            exceptions.RayActorError,
            exceptions.OutOfMemoryError,
            exceptions.ObjectLostError,
        ) as error:
            self.ray.kill(actor)
            raise WorkerDiedError(str(error)) from error

    def stop_workers(self) -> None:
        """Frees their cores, also where the user's program stays connected."""
        for actor in self._actors:
            self.ray.kill(actor)


def cannot_start(error: WorkerDiedError) -> ConnectionError:
    """Returns the error for workers that die before they get any work."""
    return ConnectionError(
        f"Ray's workers do not start; is federated-opt installed on every node? {error}"
    )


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


@contextlib.contextmanager
def connected(address: str, worker: type[Worker], cores: int) -> Iterator[Cluster]:
    """Connects, unless the program has, for workers of this class with this many cores each."""
    # Under `uv run`, Ray would upload the working folder and rebuild the environment.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            ray.init(address=address, logging_level="ERROR", log_to_driver=False)
            stack.callback(ray.shutdown)
        cluster = Cluster(ray, worker, cores)
        stack.callback(cluster.stop_workers)
        yield cluster
