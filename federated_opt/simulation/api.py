"""`run`: the Python function behind `fedopt run`."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from federated_opt.aggregators import Aggregator
from federated_opt.algorithms import Algorithm
from federated_opt.core.errors import InputError, log
from federated_opt.core.protocol import Optimizer
from federated_opt.data import splitting
from federated_opt.experiment import experiment_file, metric_names, own_code, settings, user_code
from federated_opt.experiment.given import Given
from federated_opt.migrations import older_settings
from federated_opt.simulation import progress_bars
from federated_opt.simulation.personal import personal
from federated_opt.simulation.progress import Row
from federated_opt.simulation.remote import client_workers, cluster
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.storage import checkpoints, code_copies, run_folder
from federated_opt.simulation.trained import model_record
from federated_opt.simulation.trainer import Trainer
from federated_opt.tasks.personal_weights import PersonalWeights
from federated_opt.tasks.task_plan import LossSource


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What a run ended with.

    Attributes:
        status: "completed" or "diverged".
        rounds: The number of rounds run.
        metrics: The figures of `weights`, such as `test_loss` and `test_accuracy`.
        reason: Why the run counts as diverged, if it does.
        history: The rows of `metrics.csv`.
        weights: The last weights or the best, in the model's order, ready for `model.set_weights`.
        folder: The run folder, if there is one.
        weights_round: The round that `weights` are from.
        baseline: The test figures of the trivial predictor: the majority class, or the mean.
        clients: The rows of `clients.csv`: each client's examples and test figures.
        privacy: Under `dp`, what the weights have cost: `epsilon`, `delta`, `sampling`,
            `accountant` and `noise_multiplier`. After `model.weights`, also the `earlier` runs
            that epsilon includes, or the `reason` why it is `None`.
    """

    status: str
    rounds: int
    metrics: dict[str, float]
    reason: str | None
    history: list[dict[str, Any]] = dataclasses.field(repr=False)
    weights: list[np.ndarray] = dataclasses.field(repr=False)
    folder: Path | None
    weights_round: int = 0
    baseline: dict[str, float] = dataclasses.field(default_factory=dict)
    clients: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)
    privacy: dict[str, Any] | None = None
    _private: PersonalWeights = dataclasses.field(default=PersonalWeights([], {}), repr=False)

    def history_frame(self) -> pd.DataFrame:
        """Returns `history` as a DataFrame."""
        return pd.DataFrame(self.history)

    def weights_of(self, client: str | int) -> list[np.ndarray]:
        """Returns the weights of a client, by its name, if the algorithm left each with its own."""
        return self._private.of(client, self.weights)


def run(
    experiment: experiment_file.ExperimentSource = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    engine: str | None = None,
    out: str | os.PathLike[str] | None = None,
    data: Any = None,
    validation_data: Any = None,
    model: Callable[..., Any] | None = None,
    client_optimizer: Optimizer | None = None,
    server_optimizer: Optimizer | None = None,
    algorithm: Algorithm | None = None,
    aggregator: Aggregator | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = False,
    ray: str | None = None,
) -> RunResult:
    """Trains a model by federated averaging, or by another federated algorithm.

    Args:
        experiment: The path of an experiment file, or its content as a dictionary. The default
            trains on the bundled digits.
        overrides: Values by dotted key, such as `{"server.learning_rate": 0.1}`.
        engine: "local" or "tff", in place of the experiment's `engine`.
        out: The run folder. A run that is already there is resumed. Without it nothing is written.
        data: In place of `data.source`: `(x, y)` or `(x, y, sample_weight)`, such tuples by client
            in a list or a dictionary, a `ClientData`, or a train and test pair of any of those; a
            DataFrame; or a dictionary of arrays as in an NPZ file.
        validation_data: In place of `data.validation_path`: the validation rows, in a form that
            `data` takes, without a test set.
        model: In place of `model.name`: a function that returns a new Keras model. It takes no
            arguments, or `(input_shape, num_outputs)`.
        client_optimizer: In place of the optimizer in `[client]`.
        server_optimizer: In place of the optimizer in `[server]`.
        algorithm: In place of `algorithm.name`: an object of `fo.algorithms`, or your own.
        aggregator: In place of `aggregator.name`, likewise. On the `tff` engine, also any of TFF's
            aggregation factories.
        on_round: Called with each round's row of metrics.
        progress: Whether to describe the data and show a progress bar.
        ray: The address of a running Ray cluster, whose workers share each round's clients.

    Raises:
        InputError: If a setting, the data or the folder cannot be used.
    """
    given = Given(
        data, model, client_optimizer, server_optimizer, algorithm, aggregator, validation_data
    )
    folder = None if out is None else Path(out)
    with user_code.frozen(), Resources(given) as resources:
        with user_code.exit_is_failure():
            tables = given.load_experiment(experiment, overrides, engine)
            if folder is not None and (stored := folder / run_folder.CHECKPOINT).exists():
                older_settings.carry_over(tables, checkpoints.load(stored).record["experiment"])
            parsed = _parse(tables, ray)
            trainer = Trainer(parsed, resources, cohorts_a_call=1 if ray is None else 0)
            for note in splitting.unused_keys(parsed.data, trainer.experiment.data):
                log.warning(note)
            if isinstance(experiment, str | os.PathLike):
                _compare_with_origin(Path(experiment).parent, folder, trainer, given)
            if progress:
                print(f"Data: {trainer.data.description()}", flush=True)
            # It runs every metric, so a fault in one shows before the training.
            baseline = metric_names.of_set("test", trainer.evaluator.trivial_figures)
            if ray is not None:
                workers = client_workers.started(ray, parsed, trainer, resources)
                trainer.spread(resources.enter_context(workers))
            record = None if folder is None else _open_folder(folder, trainer, resources)
        if progress and trainer.progress.rounds:
            print(f"Resuming after round {trainer.progress.rounds}.", flush=True)
        _train(trainer, record, on_round, progress)
        with user_code.exit_is_failure():
            result = _finish(trainer, baseline, record, folder)
    return result


def _finish(
    trainer: Trainer,
    baseline: dict[str, float],
    record: run_folder.RunFolder | None,
    folder: Path | None,
) -> RunResult:
    """Scores the weights that are kept, and hands them over."""
    kept, task, metrics = trainer.kept(), trainer.tasks.task, trainer.metrics()
    clients = trainer.evaluator.by_client(personal.weights_of(kept, trainer.sharing))
    if fine_tuned := trainer.fine_tuned():
        tuned, figures = fine_tuned
        metrics.update({metric_names.FINE_TUNED + name: v for name, v in figures.items()})
        for row, later in zip(clients, trainer.evaluator.by_client(tuned), strict=True):
            names = [f"test_{name}" for name in trainer.evaluator.names]
            row.update({metric_names.FINE_TUNED + name: later[name] for name in names})
    progress = trainer.progress
    if not progress.divergence and all(math.isnan(row["train_loss"]) for row in progress.history):
        log.warning(
            "No client reported in any round, so nothing was learned. Raise `rounds` or "
            "`clients_per_round`, or lower `cohort.drop_rate`."
        )
    result: dict[str, Any] = {
        "status": "diverged" if progress.divergence else "completed",
        "rounds": progress.rounds,
        "metrics": metrics,
        "reason": progress.divergence,
        "weights_round": kept.round,
        "baseline": baseline,
    }
    if privacy := trainer.privacy(progress.rounds):
        result["privacy"] = privacy
    weights = task.for_set_weights(kept.weights)
    private = personal.handed_over(kept, trainer.sharing, task, trainer.data)
    if record is not None:
        described = model_record.describe(task, trainer.experiment, trainer.data)
        record.finish(weights, private, described, clients, result)
    return RunResult(
        **result,
        history=progress.history,
        weights=weights,
        folder=folder,
        clients=clients,
        _private=private,
    )


def _parse(tables: dict[str, Any], ray: str | None) -> settings.Experiment:
    sweep = tables.pop("sweep", None)
    if "params" in tables or (isinstance(sweep, Mapping) and "pipeline" in sweep):
        raise InputError(
            "This experiment is for a pipeline of your own, which the simulator cannot run. Give "
            "its settings to that pipeline; `fedopt report` on the sweep writes them as code."
        )
    if sweep is not None:
        log.warning("[sweep] is read by `fedopt sweep` only; this is a single run.")
    parsed = settings.Experiment.parse(tables)
    if ray is not None:
        if parsed.engine != "local":
            raise InputError('`--ray` shares out the local engine only; set engine = "local".')
        cluster.check_address(ray)
    return parsed


def _compare_with_origin(origin: Path, out: Path | None, trainer: Trainer, given: Given) -> None:
    """An experiment file may come from an earlier run or sweep, as `best.toml` does."""
    is_resuming = out is not None and out.resolve() == origin.resolve()
    if (origin / code_copies.FOLDER).is_dir() and not is_resuming:
        code_copies.warn_of_edits(origin, own_code.record([trainer.experiment], given))


def _open_folder(folder: Path, trainer: Trainer, resources: Resources) -> run_folder.RunFolder:
    """Claims the folder, and resumes the trainer from what is there."""
    experiment = trainer.experiment
    if not (folder / run_folder.CHECKPOINT).exists():
        trainer.engine()  # Settings that cannot run must not claim the folder.
    identity = run_folder.Identity(
        experiment,
        trainer.data,
        model=trainer.tasks.fingerprint(experiment.seed),
        code=own_code.record([experiment], resources.given),
        noise_multiplier=(trainer.privacy(experiment.rounds) or {}).get("noise_multiplier"),
    )
    resources.enter_context(run_folder.claim(folder))
    record = resources.enter_context(
        run_folder.RunFolder(folder, identity, trainer.evaluator.names)
    )
    has_own_loss = trainer.tasks.task.plan.source is not LossSource.DEFAULT
    trainer.resume(record.resume(trainer.progress, has_own_loss))
    record.begin(trainer.progress, trainer.finished)
    return record


def _train(
    trainer: Trainer,
    record: run_folder.RunFolder | None,
    on_round: Callable[[Row], object] | None,
    progress: bool,
) -> None:
    shown: dict[str, str] = {}
    rounds, done = trainer.experiment.rounds, trainer.progress.rounds
    with progress_bars.make(rounds, done, "round", progress) as bar:
        try:
            while not trainer.finished:
                with user_code.exit_is_failure():
                    row = trainer.step()
                if record is not None:
                    record.record(trainer.progress, trainer.finished)
                for name, value in row.items():
                    if name.endswith(("train_loss", "accuracy", "rmse")):
                        shown[name] = f"{value:.4g}"
                bar.set_postfix(shown, refresh=False)
                bar.update()
                if on_round is not None:
                    on_round(dict(row))
        except KeyboardInterrupt:
            if record is not None:
                with contextlib.suppress(OSError):  # The last checkpoint still stands.
                    record.checkpoint(trainer.progress)
            raise
