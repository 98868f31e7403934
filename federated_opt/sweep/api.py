"""`run`: the Python function behind `fedopt sweep`."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import optuna

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm
from federated_opt.core.errors import InputError, check_names, log
from federated_opt.simulation import own_code, progress_bars
from federated_opt.simulation.data import splitting
from federated_opt.simulation.data.examples import FederatedData
from federated_opt.simulation.experiment import experiment_file, metric_names, user_code
from federated_opt.simulation.given import Given
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.scoring.evaluator import Evaluator
from federated_opt.simulation.storage import files
from federated_opt.sweep.execution import confirmation, local_pool, ray_pool, trial_runner
from federated_opt.sweep.execution.search import Search
from federated_opt.sweep.planning import plan as plans
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.reporting import text_tables
from federated_opt.sweep.results.outcomes import Metric
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.storage import repeats, resuming, sweep_folder


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What a sweep ended with.

    Attributes:
        metric: What `score` measures, such as "validation_accuracy".
        trials: The rows of `trials.csv`.
        winners: The rows of `leaderboard.csv`: each optimizer's best trial, with test figures.
        best: The winning experiment, which `simulation.run` accepts; `None` if no trial completed.
        warnings: Best values on the edge of their range, and winners that did not hold or that do
            not beat the trivial predictor.
        leaderboard: The ranking as text.
        folder: The sweep folder, if there is one.
        baseline: The trivial predictor's validation and test figures, on the winner's data.
    """

    metric: str
    trials: list[dict[str, Any]] = dataclasses.field(repr=False)
    winners: list[dict[str, Any]]
    best: dict[str, Any] | None = dataclasses.field(repr=False)
    warnings: list[str]
    leaderboard: str = dataclasses.field(repr=False)
    folder: Path | None
    baseline: dict[str, float] = dataclasses.field(default_factory=dict)


def run(
    experiment: experiment_file.ExperimentSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    engine: str | None = None,
    out: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    data: Any = None,
    model: Callable[..., Any] | None = None,
    algorithm: Algorithm | None = None,
    aggregator: Aggregator | None = None,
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
        algorithm: As for `simulation.run`. The space may hold its keywords.
        aggregator: Likewise.
        progress: Whether to describe the data and the space, and show a progress bar.

    Raises:
        InputError: If a setting, the space, the data or the folder cannot be used.
    """
    given = Given(data, model, algorithm=algorithm, aggregator=aggregator)
    with user_code.frozen(), user_code.exit_is_failure(), Resources(given) as resources:
        plan = plans.make(given.load_experiment(experiment, overrides, engine), given)
        for argument, key in ((data, "data.source"), (model, "model.name")):
            if argument is not None and key in plan.keys:
                raise InputError(
                    f"`{key}` cannot be swept while it is given in Python; remove one of them."
                )
        if ray is not None:
            ray_pool.check_address(ray)
        resources.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        split, inputs = _load_inputs(plan, resources)
        metric = _metric(plan, resources)
        folder = Path(
            resources.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        )
        resources.enter_context(sweep_folder.claim(folder))
        plan = resuming.open_folder(folder, plan, metric.name, inputs)
        files.write_json(folder / "data.json", split.summary())
        stages = _Stages(plan, folder, metric, resources, ray, progress)
        if progress:
            _describe(plan, split, stages.search)
        ranking = stages.run()

    warnings = text_tables.warnings(
        ranking, [candidate.to_plain() for candidate in plan.candidates]
    )
    return SweepResult(
        metric.name,
        trials=sweep_folder.trial_rows(ranking.trials, plan.keys),
        winners=sweep_folder.winner_rows(ranking, plan.keys),
        best=ranking.winners[ranking.best.name].experiment if ranking.best else None,
        warnings=warnings,
        leaderboard=text_tables.text(ranking, warnings),
        folder=None if out is None else folder,
        baseline=ranking.best.baseline() if ranking.best else {},
    )


@dataclasses.dataclass
class _Stages:
    """Runs the search and then the confirmation, and keeps the folder's tables current."""

    plan: Plan
    folder: Path
    metric: Metric
    resources: Resources
    ray: str | None
    progress: bool

    def __post_init__(self) -> None:
        self.search = Search(self.plan, self.folder, self.metric)
        self._repeats = repeats.read(self.folder, self.plan.settings.confirm_seeds)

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
        with progress_bars.make(queue.total, done, unit, self.progress) as bar:

            def show() -> None:
                if best := self._publish().best:
                    note = f"best {best.score:.4g}: trial {best.name}, {best.optimizers}"
                    bar.set_postfix_str(note, refresh=False)
                bar.update(queue.total - queue.remaining - bar.n)

            queue.on_finish = show
            show()
            if self.ray is None:
                local_pool.run(
                    queue, self.resources, self.metric.name, self.plan.can_run_side_by_side
                )
            elif queue.remaining:
                cores = int(self.plan.base.get("threads", 1))
                ray_pool.run(self.ray, queue, self._job_for_ray(queue.seeds), cores)

    def _job_for_ray(self, seeds: int) -> ray_pool.Job:
        given = dataclasses.replace(self.resources.given, data=None)
        registered = own_code.registered(self.plan.probes(), given)
        return ray_pool.Job(self.resources.data.loaded, given, registered, seeds, self.metric.name)


def _load_inputs(plan: Plan, resources: Resources) -> tuple[FederatedData, resuming.Inputs]:
    """Loads every source, and returns the first trial's split with a record of data and code."""
    probes, store = plan.probes(), resources.data
    first = probes[0]
    resolved, split = resources.split(first)
    for note in splitting.unused_keys(first.data, resolved):
        log.warning(note)
    by_source = {id(store.examples(resources.split(p)[0])): p for p in reversed(probes)}
    hashes = [resources.split(probe)[1].fingerprint() for probe in by_source.values()]
    if resources.given.model is not None:
        hashes.append(resources.tasks(first, split).fingerprint(first.seed))
    for probe in {p.model.weights: p for p in probes if p.model.weights}.values():
        hashes.append(resources.tasks(probe, resources.split(probe)[1]).fingerprint(probe.seed))
    return split, resuming.Inputs(hashes, own_code.record(probes, resources.given))


def _metric(plan: Plan, resources: Resources) -> Metric:
    """Returns what ranks the trials, from the figures of the first one whose model can be built."""
    sweep, evaluator = plan.settings, _first_evaluator(plan, resources)
    name = metric_names.column_of(sweep.metric or evaluator.headline)
    name = next((known for known in evaluator.names if known.lower() == name.lower()), name)
    check_names("`sweep.metric` for this task", [name], evaluator.names)
    if name in metric_names.FOR_CLASSES and not 0 <= (sweep.target or 0) <= 1:
        raise InputError(
            f"`sweep.target` is a value of {name}, so it is from 0 to 1: write 80% as 0.8."
        )
    metric = Metric.named(f"validation_{name}", sweep.direction)
    is_ours = name in ("loss", *metric_names.FOR_CLASSES, *metric_names.FOR_VALUES)
    if is_ours and metric != Metric.named(metric.name):
        raise InputError(
            f"`sweep.direction` would seek the worst {name}. Remove it, or set `sweep.metric`."
        )
    return metric


def _first_evaluator(plan: Plan, resources: Resources) -> Evaluator:
    errors = []
    for probe in {repr((p.data, p.model)): p for p in plan.probes()}.values():
        try:
            _, data = resources.split(probe)
            return resources.evaluator(probe, data, resources.tasks(probe, data))
        except Exception as error:  # Its trials will fail, and the others go on.
            errors.append(error)
    raise errors[0]


def _describe(plan: Plan, split: FederatedData, search: Search) -> None:
    print(f"Data: {split.description()}")
    print(f"Search: {plan.settings.sampler}, {search.total} trials, {search.seeds} seed(s) each")
    for candidate in plan.candidates:
        title = " + ".join(candidate.names) + (": " if candidate.names else "")
        print(f"  {title}" + "; ".join(f"{k} {d}" for k, d in candidate.space.items()), flush=True)
    if search.finished:
        print(f"Resuming after {len(search.finished)} trials.", flush=True)
