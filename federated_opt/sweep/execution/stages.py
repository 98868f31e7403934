"""Runs the search and then the confirmation, and keeps the folder's tables current."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from federated_opt.core import progress_bars
from federated_opt.engines import choose
from federated_opt.rounds import steering
from federated_opt.simulation.remote import cluster
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.trainer import Trainer
from federated_opt.sweep.execution import batched_pool, confirmation, local_pool, ray_pool
from federated_opt.sweep.execution.search import Search
from federated_opt.sweep.execution.simulated import Simulation
from federated_opt.sweep.execution.trial_runner import Training, TrialQueue
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import repeats, sweep_folder

# The tables take longer to write as they grow, so trials run this many times as long in between.
_TRAINING_PER_PUBLICATION = 20


@dataclasses.dataclass
class Stages:
    """The work of one call of `run`."""

    plan: Plan
    folder: Path
    search: Search
    resources: Resources
    training: Callable[[Resources], Training]
    ray: str | None
    progress: bool
    on_trial: Callable[[dict[str, Any]], object] | None

    def __post_init__(self) -> None:
        self._repeats = repeats.read(self.folder, self.plan.settings.confirm_seeds)
        self._next_publication = 0.0

    def run(self) -> Ranking:
        """Runs all that the folder still lacks."""
        try:
            self._work_through(self.search, "round" if self.plan.settings.budget else "trial")
            if seeds := self.plan.settings.confirm_seeds:
                winners = self._publish().winners.values()
                queue = confirmation.Confirmation(self.folder, winners, self.search.seeds, seeds)
                self._repeats = queue.repeats
                self._work_through(queue, "winner")
        except BaseException:
            with contextlib.suppress(OSError):  # The journal still stands.
                self._publish()
            raise
        return self._publish()

    def _publish(self) -> Ranking:
        start, search = time.perf_counter(), self.search
        ranking = Ranking.of_sweep(
            self.plan.settings, search.metric, search.finished, self._repeats
        )
        sweep_folder.write_results(self.folder, ranking, self.plan.keys)
        now = time.perf_counter()
        self._next_publication = now + _TRAINING_PER_PUBLICATION * (now - start)
        return ranking

    def _work_through(self, queue: TrialQueue, unit: str) -> None:
        done, total = queue.progress
        with progress_bars.make(total, done, unit, self.progress) as bar:

            def show(outcome: Outcome) -> None:
                if time.perf_counter() >= self._next_publication:
                    ranking = self._publish()
                    if best := ranking.best:
                        note = f"best {best.score:.4g}: trial {best.name}, {ranking.label(best)}"
                        bar.set_postfix_str(note, refresh=False)
                bar.update(queue.progress[0] - bar.n)
                if self.on_trial is not None and queue is self.search:
                    self.on_trial(sweep_folder.trial_rows([outcome], self.plan.keys)[0])

            queue.on_finish = show
            training = self.training(self.resources)
            if self.ray is None and isinstance(training, Simulation) and self._is_batched():
                batched_pool.run(queue, training)
            elif self.ray is None:
                local_pool.run(queue, self.resources, self.training, self.plan.can_run_side_by_side)
            elif queue.most_at_once:
                cores = int(self.plan.base.get("threads", 1))
                shipment = cluster.Shipment.of(self.resources, self.plan.probes())
                job = ray_pool.Job(shipment, queue.seeds, self.training)
                ray_pool.run(self.ray, queue, job, cores)
            bar.set_postfix_str("", refresh=False)  # Later trials may have overtaken that best.

    def _is_batched(self) -> bool:
        """Returns whether the trials are many, and the first of them is trained in blocks."""
        if not self.plan.has_many_independent_trials or not self.search.most_at_once:
            return False
        try:
            trainer = Trainer(self.plan.probes()[0], self.resources)
            zeros = steering.always_zero(trainer.spec.method, trainer.first)
            return trainer.engine(choose.for_many_runs, zeros).is_batched
        except Exception:  # Its trial will fail with that error, and the others go on.
            return False
