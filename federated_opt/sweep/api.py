"""`run`: the Python function behind `fedopt sweep`."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
import pandas as pd

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm
from federated_opt.core.errors import InputError, check_names, log
from federated_opt.data import splitting
from federated_opt.data.examples import FederatedData
from federated_opt.experiment import experiment_file, metric_names, names, own_code, user_code
from federated_opt.experiment.given import Given
from federated_opt.experiment.metric_names import Metric
from federated_opt.migrations import older_settings
from federated_opt.simulation.remote import cluster
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.scoring.evaluator import Evaluator
from federated_opt.simulation.storage import files
from federated_opt.sweep.execution import pipeline as pipelines
from federated_opt.sweep.execution.search import Search
from federated_opt.sweep.execution.simulated import Simulation
from federated_opt.sweep.execution.stages import Stages
from federated_opt.sweep.execution.trial_runner import Training
from federated_opt.sweep.planning import plan as plans
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.reporting import notes, text_tables
from federated_opt.sweep.reporting.report_input import ReportInput
from federated_opt.sweep.storage import directions, resuming, sweep_folder
from federated_opt.tasks import global_seeds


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
    _found: ReportInput | None = dataclasses.field(default=None, repr=False, compare=False)

    def trials_frame(self) -> pd.DataFrame:
        """Returns `trials` as a DataFrame."""
        return pd.DataFrame(self.trials)

    def leaderboard_frame(self) -> pd.DataFrame:
        """Returns `winners` as a DataFrame."""
        return pd.DataFrame(self.winners)

    def history_frame(self) -> pd.DataFrame:
        """Returns the learning curves in long form, as in `curves.csv`."""
        return pd.DataFrame(sweep_folder.curve_rows(self._found.ranking) if self._found else [])

    def figures(self) -> dict[str, Any]:
        """Returns the report's plots as Matplotlib figures, by name."""
        from federated_opt.sweep.reporting import figures  # Matplotlib is slow to import.

        return figures.draw(self._found) if self._found else {}


@global_seeds.kept()
def run(
    experiment: experiment_file.ExperimentSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    engine: str | None = None,
    out: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    data: Any = None,
    validation_data: Any = None,
    model: Callable[..., Any] | None = None,
    algorithm: Algorithm | None = None,
    aggregator: Aggregator | None = None,
    progress: bool = False,
    pipeline: Callable[[pipelines.Trial], Any] | None = None,
    on_trial: Callable[[dict[str, Any]], object] | None = None,
) -> SweepResult:
    """Searches for the best optimizers and settings.

    Args:
        experiment: The path of an experiment file with a `[sweep]` table, or its content.
        overrides: Values by dotted key, such as `{"sweep.trials": 40}`.
        engine: "local" or "tff", in place of the experiment's `engine`.
        out: The sweep folder. A sweep that is already there is resumed. Without it nothing is kept.
        ray: The address of a running Ray cluster to train on.
        data: As for `simulation.run`.
        validation_data: As for `simulation.run`. These rows rank the trials.
        model: As for `simulation.run`.
        algorithm: As for `simulation.run`. The space may hold its keywords.
        aggregator: Likewise.
        progress: Whether to describe the data and the space, and show a progress bar.
        pipeline: In place of the simulator, and of `sweep.pipeline`: a generator function that
            takes a `Trial`, trains, and yields a dictionary of figures once a round.
        on_trial: Called with the row of each trial that ends.

    Raises:
        InputError: If a setting, the space, the data or the folder cannot be used.
    """
    given = Given(
        data, model, algorithm=algorithm, aggregator=aggregator, validation_data=validation_data
    )
    with user_code.frozen(), user_code.exit_is_failure(), Resources(given) as resources:
        tables = _with_pipeline(given.load_experiment(experiment, overrides, engine), pipeline)
        if out is not None and Path(out, sweep_folder.RECORD).exists():
            older_settings.carry_over(tables, sweep_folder.read_record(Path(out))["experiment"])
        plan = plans.make(tables, given)
        replaced = {
            "data.source": data,
            "data.validation_path": validation_data,
            "model.name": model,
        }
        for key, argument in replaced.items():
            if argument is not None and key in plan.keys:
                raise InputError(
                    f"`{key}` cannot be swept while it is given in Python; remove one of them."
                )
        if ray is not None:
            cluster.check_address(ray)
        resources.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        folder = Path(
            resources.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        )
        subject = (
            _simulated(plan, resources, folder)
            if plan.settings.pipeline is None
            else _piped(plan, pipeline, folder)
        )
        resources.enter_context(sweep_folder.claim(folder))
        plan = resuming.open_folder(folder, plan, subject.metric, subject.inputs)
        files.write_json(folder / "data.json", subject.data)
        search = Search(plan, folder, subject.metric, given)
        if progress:
            _describe(plan, subject.data, search)
        ranking = Stages(
            plan, folder, search, resources, subject.training, ray, progress, on_trial
        ).run()

    found = ReportInput(folder.name, ranking, notes.of_sweep(ranking, plan.spaces()), subject.data)
    warnings = [note.text for note in found.notes]
    return SweepResult(
        ranking.metric.name,
        trials=sweep_folder.trial_rows(ranking.trials, plan.keys),
        winners=sweep_folder.winner_rows(ranking, plan.keys),
        best=ranking.winners[ranking.best.name].experiment if ranking.best else None,
        warnings=warnings,
        leaderboard=text_tables.text(ranking, warnings),
        folder=None if out is None else folder,
        baseline=ranking.best.baseline() if ranking.best else {},
        _found=found,
    )


class _Subject(NamedTuple):
    """What a sweep trains: the simulator's model on its data, or a pipeline.

    Attributes:
        metric: What ranks trials, unless a pipeline has yet to show it.
        data: The content of `data.json`.
    """

    training: Callable[[Resources], Training]
    metric: Metric | None
    inputs: resuming.Inputs
    data: dict[str, Any]


def _with_pipeline(tables: dict[str, Any], pipeline: Any) -> dict[str, Any]:
    """Records a pipeline that is given in Python."""
    named = dict(experiment_file.flatten(tables)).get("sweep.pipeline")
    if pipeline is None and named == names.FROM_PYTHON:
        raise InputError("This sweep's pipeline came from Python; pass `pipeline=` again.")
    if pipeline is None and named is not None and not user_code.is_reference(named):
        raise InputError(f'`sweep.pipeline` is written "module:function", found {named!r}.')
    if pipeline is not None:
        if not callable(pipeline):
            raise InputError("`pipeline=` takes the function itself, which each trial then calls.")
        if named not in (None, names.FROM_PYTHON):
            log.warning("`sweep.pipeline` is not used: `pipeline=` takes its place.")
        experiment_file.set_key(tables, "sweep.pipeline", names.FROM_PYTHON)
    return tables


def _piped(plan: Plan, function: Any, folder: Path) -> _Subject:
    sweep, metric = plan.settings, None
    if sweep.metric is not None:
        if sweep.metric.startswith("test_"):
            raise InputError("Test figures never rank trials; name a validation figure instead.")
        column = pipelines.column_of(sweep.metric)
        metric = Metric(column, metric_names.higher_is_better(column))
    metric = directions.settled(metric, sweep.direction, folder)
    code = own_code.record(plan.probes(), Given(), function or sweep.pipeline)
    training = pipelines.Pipeline(sweep, function, metric.name if metric else None)
    return _Subject(lambda _: training, metric, resuming.Inputs([], code), {})


def _simulated(plan: Plan, resources: Resources, folder: Path) -> _Subject:
    split, inputs = _load_inputs(plan, resources)
    asked = _metric(plan, resources)
    metric = directions.settled(asked, plan.settings.direction, folder)
    training = functools.partial(
        Simulation, metric=asked.name, among_many=plan.has_many_independent_trials
    )
    return _Subject(training, metric, inputs, split.summary())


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
    column = f"validation_{name}"
    metric = Metric(column, metric_names.higher_is_better(column, evaluator.directions))
    if metric.higher_is_better is not None and metric != metric.towards(sweep.direction):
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


def _describe(plan: Plan, data: Mapping[str, Any], search: Search) -> None:
    if data:
        print(f"Data: {data['description']}")
    amount = f"{search.progress[1]:,} {'rounds' if plan.settings.budget else 'trials'}"
    print(f"Search: {plan.settings.sampler}, {amount}, {search.seeds} seed(s) in each trial")
    for candidate in plan.candidates:
        title = " + ".join(candidate.names) + (": " if candidate.names else "")
        print(f"  {title}" + "; ".join(f"{k} {d}" for k, d in candidate.space.items()), flush=True)
    if search.finished:
        print(f"Resuming after {len(search.finished)} trials.", flush=True)
