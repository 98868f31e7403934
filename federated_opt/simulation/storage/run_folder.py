"""The files of a run, kept so that it can be stopped at any moment and resumed."""

import contextlib
import importlib.metadata
import platform
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tomli_w

import federated_opt
from federated_opt.simulation.experiment import experiment_file, settings
from federated_opt.simulation.storage import checkpoints, files
from federated_opt.simulation.trainer import Row, Trainer

CHECKPOINT = "checkpoint.npz"
_OUTPUTS = ("experiment.toml", "metrics.csv", "result.json", "weights.npz", "data.json")
# Unless `checkpoint_every` is set, training runs this many times as long as a checkpoint took.
_TRAINING_PER_CHECKPOINT = 50
_SHORTEST_PAUSE_SECONDS = 1.0


def claim(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Locks a folder that is new, or holds a run."""
    return files.claim(folder, CHECKPOINT, _OUTPUTS)


class RunFolder(contextlib.ExitStack):
    """Records a `Trainer` in a claimed folder, after resuming it from what is there."""

    def __init__(self, folder: Path, training: Trainer) -> None:
        super().__init__()
        self._folder, self._training = folder, training
        self._identity: dict[str, Any] = {
            "experiment": training.experiment.to_dict(),
            "data": training.data.fingerprint(),
            "model": training.replicas.fingerprint(training.experiment.seed),
        }
        if (folder / CHECKPOINT).exists():
            self._resume()
        # The checkpoint comes first: it marks the folder as a run, and all else derives from it.
        self.checkpoint()
        if not training.finished:
            (folder / "result.json").unlink(missing_ok=True)
        files.write_text(folder / "experiment.toml", tomli_w.dumps(self._identity["experiment"]))
        files.write_json(folder / "data.json", training.data.summary())

        scores = ("loss", "accuracy") if training.data.classes else ("loss", "rmse", "mae")
        self._columns = ["round", "train_loss", "round_seconds", "dropped_clients"]
        self._columns += [f"{name}_{score}" for name in training.data.held_out for score in scores]
        rows = [self._columns, *map(self._cells, training.history)]
        files.write_text(folder / "metrics.csv", files.csv_lines(rows))
        self._board = self._open_board() if training.experiment.tensorboard else None
        for row in training.history:
            self._write_scalars(row)

    def record(self, row: Row) -> None:
        """Adds a finished round, and checkpoints if that is due."""
        with (self._folder / "metrics.csv").open("a", newline="") as file:
            file.write(files.csv_lines([self._cells(row)]))
        self._write_scalars(row)
        every = self._training.experiment.checkpoint_every
        due = row["round"] % every == 0 if every else time.perf_counter() >= self._next_checkpoint
        if due or self._training.finished:
            self.checkpoint()

    def checkpoint(self) -> None:
        """Saves the progress now."""
        start = time.perf_counter()
        checkpoints.save(self._folder / CHECKPOINT, self._training, self._identity)
        pause = _TRAINING_PER_CHECKPOINT * (time.perf_counter() - start)
        self._next_checkpoint = time.perf_counter() + max(pause, _SHORTEST_PAUSE_SECONDS)

    def finish(self, weights: list[np.ndarray], result: dict[str, Any]) -> None:
        """Writes the weights and then `result.json`, whose presence says the run is over."""
        digits = max(3, len(str(len(weights))))
        named = {f"weight_{index:0{digits}}": weight for index, weight in enumerate(weights)}
        files.write_npz(self._folder / "weights.npz", named)
        record = {"format_version": checkpoints.FORMAT_VERSION, **result, "versions": versions()}
        files.write_json(self._folder / "result.json", record)

    def _resume(self) -> None:
        path = self._folder / CHECKPOINT
        record, arrays = checkpoints.load(path)
        changes = experiment_file.changes(
            record["experiment"], self._identity["experiment"], settings.FREE_KEYS
        )
        changes = changes or [
            f"the {part} has changed"
            for part in ("data", "model")
            if record[part] != self._identity[part]
        ]
        if (done := len(record["history"])) > self._training.experiment.rounds:
            changes.append(f"it has run {done} rounds, and `rounds` is now lower")
        files.refuse_changes(self._folder, "run", changes)
        checkpoints.restore(path, self._training, record, arrays)

    def _cells(self, row: Row) -> list[Any]:
        return [row.get(column, "") for column in self._columns]

    def _open_board(self) -> Any:
        folder = self._folder / "tensorboard"
        for stale in folder.glob("events.out.tfevents.*.fedopt"):
            stale.unlink()  # They may run past the checkpoint; the history replaces them.
        writer = tf.summary.create_file_writer(
            str(folder), flush_millis=2000, filename_suffix=".fedopt"
        )
        self.callback(writer.close)
        return writer

    def _write_scalars(self, row: Row) -> None:
        if self._board is not None:
            # `tf.summary.scalar` needs the TensorBoard package, which TensorFlow no longer brings.
            values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "round"]
            with self._board.as_default():
                tf.summary.experimental.write_raw_pb(
                    tf.compat.v1.Summary(value=values).SerializeToString(), row["round"]
                )


def versions() -> dict[str, str]:
    """Returns the versions of the libraries that decide a result."""
    found = {"federated_opt": federated_opt.__version__, "python": platform.python_version()}
    found.update(tensorflow=tf.__version__, numpy=np.__version__)
    for name in ("keras", "tensorflow_federated"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
