"""`run`: the Python function behind `fedopt sweep`."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import optuna

from federated_opt.core.errors import InputError, check_names
from federated_opt.simulation import api
from federated_opt.simulation.data import examples, splitting
from federated_opt.simulation.data.examples import FederatedData
from federated_opt.simulation.experiment import experiment_file, settings, user_code
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.storage import files
from federated_opt.sweep.execution import confirmation, local_pool, ray_pool, trial_runner
from federated_opt.sweep.execution.search import Search
from federated_opt.sweep.planning import plan as plans
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.reporting import text_tables
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import resuming, sweep_folder


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What a sweep ended with.

    Attributes:
        metric: What `score` measures, such as "validation_accuracy".
        trials: The rows of `trials.csv`.
        winners: The rows of `leaderboard.csv`: each optimizer's best trial, with test figures.
        best: The winning experiment, which `simulation.run` accepts; `None` if no trial completed.
        warnings: Best values that lie on the edge of their range, and winners that did not hold.
        leaderboard: The ranking as text.
        folder: The sweep folder, if there is one.
    """

    metric: str
    trials: list[dict[str, Any]] = dataclasses.field(repr=False)
    winners: list[dict[str, Any]]
    best: dict[str, Any] | None = dataclasses.field(repr=False)
    warnings: list[str]
    leaderboard: str = dataclasses.field(repr=False)
    folder: Path | None


def run(
    experiment: experiment_file.ExperimentSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    engine: str | None = None,
    out: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    data: Any = None,
    model: Callable[..., Any] | None = None,
    progress: bool = False,
) -> SweepResult:
    """Searches for the best optimizers and settings.

    Args:
        experiment: The path of an experiment file with a `[sweep]` table, or its content.
        overrides: Values by dotted key, such as `{"sweep.trials": 40}`.
        engine: "local" or "tff", in place of the experiment's `engine`.
        out: The sweep folder. A sweep that is already there is resumed. Without it nothing is kept.
        ray: The address of a running Ray cluster to train on.
        data: As for `simulation.run`.
        model: As for `simulation.run`.
        progress: Whether to describe the data and the space, and show a progress bar.

    Raises:
        InputError: If a setting, the space, the data or the folder cannot be used.
    """
    plan = plans.make(api.load_tables(experiment, overrides, engine, data, model))
    for given, key in ((data, "data.source"), (model, "model.name")):
        if given is not None and key in plan.keys:
            raise InputError(
                f"`{key}` cannot be swept while it is given in Python; remove one of them."
            )
    if ray is not None:
        ray_pool.check_address(ray)
    with Resources(data, model) as resources:
        resources.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        split, fingerprint = _load_data(plan, resources)
        metric = _metric(plan, split)
        folder = Path(
            resources.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        )
        resources.enter_context(sweep_folder.claim(folder))
        plan = resuming.open_folder(folder, plan, metric, fingerprint)
        files.write_json(folder / "data.json", split.summary())
        stages = _Stages(plan, folder, metric, resources, ray, progress)
        if progress:
            _describe(plan, split, stages.search)
        ranking = stages.run()

    warnings = text_tables.warnings(ranking, [arm.to_plain() for arm in plan.arms])
    return SweepResult(
        metric,
        trials=sweep_folder.trial_rows(ranking.trials, plan.keys),
        winners=sweep_folder.winner_rows(ranking, plan.keys),
        best=ranking.winners[ranking.best.name].experiment if ranking.best else None,
        warnings=warnings,
        leaderboard=text_tables.text(ranking, warnings),
        folder=None if out is None else folder,
    )


@dataclasses.dataclass
class _Stages:
    """Runs the search and then the confirmation, and keeps the folder's tables current."""

    plan: Plan
    folder: Path
    metric: str
    resources: Resources
    ray: str | None
    progress: bool

    def __post_init__(self) -> None:
        self.search = Search(self.plan, self.folder, self.metric)
        self._repeats = confirmation.read(self.folder, self.plan.settings.confirm_seeds)

    def run(self) -> Ranking:
        self._work_through(self.search, "trial")
        if seeds := self.plan.settings.confirm_seeds:
            winners = self._publish().winners.values()
            queue = confirmation.Confirmation(self.folder, winners, self.search.seeds, seeds)
            self._repeats = queue.repeats
            self._work_through(queue, "winner")
        return self._publish()

    def _publish(self) -> Ranking:
        finished = self.search.finished
        ranking = Ranking.of_sweep(self.plan.settings, self.metric, finished, self._repeats)
        sweep_folder.write_results(self.folder, ranking, self.plan.keys)
        return ranking

    def _work_through(self, queue: trial_runner.TrialQueue, unit: str) -> None:
        done = queue.total - queue.remaining
        with api.progress_bar(queue.total, done, unit, self.progress) as bar:

            def show() -> None:
                if best := self._publish().best:
                    note = f"best {best.score:.4g}: trial {best.name}, {best.optimizers}"
                    bar.set_postfix_str(note, refresh=False)
                bar.update(queue.total - queue.remaining - bar.n)

            queue.on_finish = show
            show()
            if self.ray is None:
                local_pool.run(queue, self.resources, self.metric, self.plan.can_run_side_by_side)
            elif queue.remaining:
                cores = int(self.plan.base.get("threads", 1))
                ray_pool.run(self.ray, queue, self.resources, self.metric, cores)


def _load_data(plan: Plan, resources: Resources) -> tuple[FederatedData, str]:
    """Loads every source. Returns the first trial's split, and a hash of all data and user code."""
    probes = [settings.Experiment.parse(probe) for arm in plan.arms for probe in arm.probes()]
    first = probes[0]
    split = resources.split(first.data, first.seed)
    for note in splitting.unused_keys(
        first.data, splitting.resolve(first.data, resources.examples(first.data))
    ):
        examples.log.warning(note)
    by_source = {id(resources.examples(probe.data)): probe for probe in reversed(probes)}
    hashes = [resources.split(probe.data, probe.seed).fingerprint() for probe in by_source.values()]
    if resources.given_model is not None:
        hashes.append(resources.replicas(first, split).fingerprint(first.seed))
    used = {probe.model.name.rpartition(":")[0] for probe in probes}
    code = [text for path, text in sorted(user_code.SOURCES.items()) if path in used]
    return split, examples.digest([], (hashes, code))


def _metric(plan: Plan, split: FederatedData) -> str:
    available = ("accuracy", "loss") if split.classes else ("rmse", "mae", "loss")
    check_names(
        "`sweep.metric` for this task", [name := plan.settings.metric or available[0]], available
    )
    if name == "accuracy" and (plan.settings.target or 0) > 1:
        raise InputError("`sweep.target` is an accuracy, so it is from 0 to 1: write 80% as 0.8.")
    return f"validation_{name}"


def _describe(plan: Plan, split: FederatedData, search: Search) -> None:
    print(f"Data: {split.description()}")
    print(f"Search: {plan.settings.sampler}, {search.total} trials, {search.seeds} seed(s) each")
    for arm in plan.arms:
        title = " + ".join(arm.names) + (": " if arm.names else "")
        print(f"  {title}" + "; ".join(f"{k} {d}" for k, d in arm.space.items()), flush=True)
    if search.finished:
        print(f"Resuming after {len(search.finished)} trials.", flush=True)
