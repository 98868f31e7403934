"""`run`: the Python function behind `fedopt run`."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tqdm

from federated_opt.core.errors import InputError
from federated_opt.core.protocol import Optimizer
from federated_opt.simulation.data import examples, splitting
from federated_opt.simulation.experiment import experiment_file, settings
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.storage import run_folder
from federated_opt.simulation.trainer import Row, Trainer

FROM_PYTHON = "<python>"


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What a run ended with.

    Attributes:
        status: "completed" or "diverged".
        rounds: The number of rounds run.
        metrics: The last evaluation, such as `test_loss` and `test_accuracy`.
        reason: Why the run counts as diverged, if it does.
        history: The rows of `metrics.csv`.
        weights: The final weights in the model's order, ready for `model.set_weights`.
        folder: The run folder, if there is one.
    """

    status: str
    rounds: int
    metrics: dict[str, float]
    reason: str | None
    history: list[dict[str, Any]] = dataclasses.field(repr=False)
    weights: list[np.ndarray] = dataclasses.field(repr=False)
    folder: Path | None


def run(
    experiment: experiment_file.ExperimentSource = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    engine: str | None = None,
    out: str | os.PathLike[str] | None = None,
    data: Any = None,
    model: Callable[..., Any] | None = None,
    client_optimizer: Optimizer | None = None,
    server_optimizer: Optimizer | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = False,
) -> RunResult:
    """Trains a model by federated averaging.

    Args:
        experiment: The path of an experiment file, or its content as a dictionary. The default
            trains on the bundled digits.
        overrides: Values by dotted key, such as `{"server.learning_rate": 0.1}`.
        engine: "local" or "tff", in place of the experiment's `engine`.
        out: The run folder. A run that is already there is resumed. Without it nothing is written.
        data: In place of `data.source`: a `ClientData` or a train and test pair of them, `(x, y)`,
            `((x, y), (x_test, y_test))`, a dictionary of arrays as in an NPZ file, or `(x, y)`
            tuples by client, in a list or a dictionary.
        model: In place of `model.name`: a function that returns a new Keras model. It takes no
            arguments, or `(input_shape, num_outputs)`.
        client_optimizer: In place of the optimizer in `[client]`.
        server_optimizer: In place of the optimizer in `[server]`.
        on_round: Called with each round's row of metrics.
        progress: Whether to describe the data and show a progress bar.

    Raises:
        InputError: If a setting, the data or the folder cannot be used.
    """
    tables = load_tables(experiment, overrides, engine, data, model)
    if tables.pop("sweep", None) is not None:
        examples.log.warning("[sweep] is read by `fedopt sweep` only; this is a single run.")
    parsed = settings.Experiment.parse(tables)
    given = {"client": client_optimizer, "server": server_optimizer}
    optimizers = {role: optimizer for role, optimizer in given.items() if optimizer is not None}
    for role, optimizer in optimizers.items():
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"`{role}_optimizer` must be built already, as by `build_adamw(1e-3)`."
            )
        if clash := tables.get(role, {}).keys() - getattr(parsed, role).own_keys():
            raise InputError(
                f"`{role}_optimizer` replaces `{role}.{min(clash)}`; remove one of them."
            )

    folder = None if out is None else Path(out)
    with Resources(data, model) as resources:
        training = Trainer(parsed, resources, optimizers)
        for note in splitting.unused_keys(parsed.data, training.experiment.data):
            examples.log.warning(note)
        if progress:
            print(f"Data: {training.data.description()}", flush=True)
        record = None
        if folder is not None:
            if not (folder / run_folder.CHECKPOINT).exists():
                training.trace()  # Settings that cannot run must not claim the folder.
            resources.enter_context(run_folder.claim(folder))
            record = resources.enter_context(run_folder.RunFolder(folder, training))
        if progress and training.progress.rounds:
            print(f"Resuming after round {training.progress.rounds}.", flush=True)
        _train(training, record, on_round, progress)

        reason, weights = training.progress.divergence, training.weights()
        result: dict[str, Any] = {
            "status": "diverged" if reason else "completed",
            "rounds": training.progress.rounds,
            "metrics": evaluation_in(training.history[-1]),
            "reason": reason,
        }
        if record is not None:
            record.finish(weights, result)
    return RunResult(**result, history=training.history, weights=weights, folder=folder)


def load_tables(
    experiment: experiment_file.ExperimentSource,
    overrides: Mapping[str, Any] | None,
    engine: str | None,
    data: Any,
    model: Any,
) -> dict[str, Any]:
    """Loads an experiment, and records in it what the caller gives in Python instead."""
    tables = experiment_file.load(
        experiment, {**(overrides or {}), **({"engine": engine} if engine else {})}
    )
    flat = dict(experiment_file.flatten(tables))
    for argument, value, key in (("data", data, "data.source"), ("model", model, "model.name")):
        if value is None and flat.get(key) == FROM_PYTHON:
            raise InputError(
                f"This experiment's {argument} came from Python; pass `{argument}=` again."
            )
        if value is not None:
            for replaced in (key, "data.path") if argument == "data" else (key,):
                if flat.get(replaced, FROM_PYTHON) != FROM_PYTHON:
                    examples.log.warning(
                        "`%s` is not used: `%s=` takes its place.", replaced, argument
                    )
            experiment_file.set_key(tables, key, FROM_PYTHON)
    return tables


def evaluation_in(row: Row) -> dict[str, float]:
    """Returns the held-out metrics of a row."""
    return {name: value for name, value in row.items() if name.startswith(("validation_", "test_"))}


def _train(
    training: Trainer,
    record: run_folder.RunFolder | None,
    on_round: Callable[[Row], object] | None,
    progress: bool,
) -> None:
    shown: dict[str, str] = {}
    with progress_bar(
        training.experiment.rounds, training.progress.rounds, "round", progress
    ) as bar:
        try:
            while not training.finished:
                row = training.step()
                if record is not None:
                    record.record(row)
                shown.update(
                    {
                        k: f"{v:.4g}"
                        for k, v in row.items()
                        if k.endswith(("train_loss", "accuracy", "rmse"))
                    }
                )
                bar.set_postfix(shown, refresh=False)
                bar.update()
                if on_round is not None:
                    on_round(dict(row))
        except KeyboardInterrupt:
            if record is not None:
                with contextlib.suppress(OSError):  # The last checkpoint still stands.
                    record.checkpoint()
            raise


def progress_bar(total: int, done: int, unit: str, visible: bool) -> tqdm.tqdm:
    """Returns a bar that redraws only rarely when it goes to a log instead of a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm.tqdm(
        total=total, initial=done, unit=unit, disable=not visible, mininterval=interval
    )
