"""Runs trials on an existing Ray cluster."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from federated_opt.simulation import process
from federated_opt.simulation.remote import cluster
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


class TrialWorker(cluster.Worker):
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
    with cluster.connected(address, TrialWorker, cores) as nodes:
        payload = nodes.ray.put(job)
        # Each call in flight, with its actor, its trial if it has one, and the deaths so far.
        calls: dict[Any, tuple[Any, Outcome | None, int]] = {}

        def launch(trial: Outcome | None, deaths: int) -> None:
            actor = nodes.start_worker()
            calls[actor.load.remote(payload)] = actor, trial, deaths

        for _ in range(min(nodes.capacity, queue.most_at_once)):
            launch(None, 0)
        idle: list[Any] = []
        while calls:
            call = nodes.first_finished(calls)
            actor, trial, deaths = calls.pop(call)
            try:
                answer = nodes.answer(call, actor)
            except cluster.WorkerDiedError as error:
                if trial is not None and idle and deaths + 1 < cluster.ATTEMPTS:
                    actor = idle.pop()  # A new one might find no free core.
                    calls[actor.start.remote(trial)] = actor, trial, deaths + 1
                    continue
                if deaths + 1 < cluster.ATTEMPTS:
                    launch(trial, deaths + 1)
                    continue
                if trial is None:
                    raise cluster.cannot_start(error) from error
                answer, actor = trial, None
                trial.status, trial.reason = "failed", f"its worker died {cluster.ATTEMPTS} times"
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
