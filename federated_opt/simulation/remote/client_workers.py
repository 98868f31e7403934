"""The Ray workers that train one run's clients. They keep the data, and nothing else."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from federated_opt.core.errors import InputError, log
from federated_opt.experiment import settings
from federated_opt.simulation import process
from federated_opt.simulation.remote import cluster

if TYPE_CHECKING:
    from federated_opt.engines.ray import Share
    from federated_opt.simulation.resources import Resources
    from federated_opt.simulation.trainer import Trainer

_LOSS_TOLERANCE = 1e-3  # Another kind of processor rounds differently.


class ClientWorker(cluster.Worker):
    """The Ray actor."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        process.tune_for_command()

    def load(
        self, shipment: cluster.Shipment, experiment: settings.Experiment, workers: int
    ) -> float:
        """Builds the run as the driver did, and returns `Trainer.first_loss`."""
        from federated_opt.simulation.trainer import Trainer

        self._trainer = Trainer(experiment, shipment.unpack(), cohorts_a_call=1 / workers)
        self._trainer.engine()
        return self._trainer.first_loss()

    def run(self, common: Any, share: "Share") -> Any:
        """See `ray.serve`."""
        from federated_opt.engines import ray

        return ray.serve(self._trainer.engine(), self._trainer.inputs, common, share)


class _Call(NamedTuple):
    """A call under way: the number of its share, or none while its worker loads."""

    actor: Any
    share: int | None


class ClientWorkers:
    """The `ray.Workers` of a run. Each share goes to whichever worker is free.

    Attributes:
        count: The number of shares in a round. It stays when workers die, so rounding does too.
    """

    def __init__(
        self,
        nodes: cluster.Cluster,
        experiment: settings.Experiment,
        trainer: "Trainer",
        resources: "Resources",
    ) -> None:
        self._nodes, self._experiment, self._first_loss = nodes, experiment, trainer.first_loss()
        self.count = min(nodes.capacity, trainer.experiment.clients_per_round)
        self._shipment = nodes.ray.put(cluster.Shipment.of(resources, [trainer.experiment]))
        self._calls: dict[Any, _Call] = {}
        self._idle: list[Any] = []
        self._failed_starts = 0
        for _ in range(self.count):
            self._start_worker()

    def run(self, common: Any, shares: Sequence["Share"]) -> list[Any]:
        """Returns the answer to each share."""
        stored = self._nodes.ray.put(common)  # It then travels once to each node.
        waiting, deaths = collections.deque(range(len(shares))), collections.Counter[int]()
        answers: dict[int, Any] = {}
        while len(answers) < len(shares):
            while waiting and self._idle:
                actor, number = self._idle.pop(), waiting.popleft()
                self._calls[actor.run.remote(stored, shares[number])] = _Call(actor, number)
            finished = self._nodes.first_finished(self._calls)
            actor, share = self._calls.pop(finished)
            try:
                answer = self._nodes.answer(finished, actor)
            except cluster.WorkerDiedError as error:
                self._replace_worker(share, deaths, error)
                waiting.extend([] if share is None else [share])
                continue
            if share is None:
                self._check_first_loss(answer)
            else:
                answers[share] = answer
            self._idle.append(actor)
        return [answers[number] for number in range(len(shares))]

    def _start_worker(self) -> None:
        actor = self._nodes.start_worker()
        call = actor.load.remote(self._shipment, self._experiment, self.count)
        self._calls[call] = _Call(actor, None)

    def _replace_worker(
        self, share: int | None, deaths: collections.Counter[int], error: cluster.WorkerDiedError
    ) -> None:
        # One lost node takes many workers with it, so each may die before the run gives up.
        most = self.count + cluster.ATTEMPTS - 1
        if share is None:
            self._failed_starts += 1
            if self._failed_starts >= most:
                raise cluster.cannot_start(error) from error
        else:
            deaths[share] += 1
            if deaths[share] >= most:
                raise ConnectionError(
                    f"Ray's workers died {most} times on the same clients. {error}"
                ) from error
            log.warning("A Ray worker died. Its clients are trained again by another.")
        self._start_worker()

    def _check_first_loss(self, loss: float) -> None:
        self._failed_starts = 0
        expected = self._first_loss
        both_undefined = math.isnan(loss) and math.isnan(expected)
        if not both_undefined and not math.isclose(loss, expected, rel_tol=_LOSS_TOLERANCE):
            raise InputError(
                f"The untrained model's loss is {loss:.6g} on a Ray worker, but {expected:.6g} "
                "here. Install the same versions on every node, and seed any random numbers that "
                "the model function draws for other than its weights."
            )


@contextlib.contextmanager
def started(
    address: str, experiment: settings.Experiment, trainer: "Trainer", resources: "Resources"
) -> Iterator[ClientWorkers]:
    """Starts the workers for a trainer that was built from this experiment."""
    with cluster.connected(address, ClientWorker, experiment.threads or 1) as nodes:
        yield ClientWorkers(nodes, experiment, trainer, resources)
