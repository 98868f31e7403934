"""Runs trials on an existing Ray cluster."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from federated_opt.simulation import process
from federated_opt.simulation.remote import cluster, pool
from federated_opt.sweep.results.outcomes import Outcome

if TYPE_CHECKING:
    from federated_opt.simulation.resources import Resources
    from federated_opt.sweep.execution.trial_runner import Training, TrialQueue


class Job(NamedTuple):
    """What every worker is sent.

    Attributes:
        training: Returns what trains a trial, given the worker's resources.
    """

    shipment: cluster.Shipment
    seeds: int
    training: Callable[["Resources"], "Training"]


class TrialWorker(pool.Worker):
    """The Ray actor."""

    def load(self, job: "Job") -> None:
        """Receives the data and what the driver's program defined."""
        from federated_opt.sweep.execution.trial_runner import TrialRunner

        self._for_life.enter_context(process.own_tff_worker())
        self._runner = TrialRunner(job.training(job.shipment.unpack()), job.seeds)

    def start(self, trial: Outcome) -> Any:
        """See `TrialRunner.start`."""
        return self._runner.start(trial)

    def advance(self, reason_to_stop: str | None) -> Any:
        """See `TrialRunner.advance`."""
        return self._runner.advance(reason_to_stop)


def run(address: str, queue: "TrialQueue", job: Job, cores: int) -> None:
    """Runs the queue's trials, one per `cores` cores of the cluster at a time."""

    def next_errand() -> pool.Errand | None:
        if (trial := queue.ask()) is None:
            return None

        def reply(answer: Any) -> pool.Call | None:
            if isinstance(answer, Outcome):
                queue.finish(answer)
                return None
            return "advance", queue.should_prune(trial.name, answer)

        def give_up(error: Exception) -> None:
            trial.status, trial.reason = "failed", f"its worker died {pool.ATTEMPTS} times"
            queue.finish(trial)

        return pool.Errand(("start", trial), reply, give_up)

    with pool.connected(address, TrialWorker, cores) as workers:
        workers.start(min(workers.capacity, queue.most_at_once), ("load", workers.ray.put(job)))
        workers.work(next_errand)
