"""The files of a run, kept so that it can be stopped at any moment and resumed."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import federated_opt
from federated_opt.core.errors import log
from federated_opt.data import row_keys
from federated_opt.data.examples import FederatedData
from federated_opt.experiment import experiment_file, moves, names, settings
from federated_opt.experiment.code_record import CodeRecord
from federated_opt.migrations import formats
from federated_opt.simulation.progress import Progress, Row
from federated_opt.simulation.storage import checkpoints, code_copies, files
from federated_opt.tasks import personal_weights

CHECKPOINT = "checkpoint.npz"
MODEL = "model.json"
_OUTPUTS = (
    "experiment.toml",
    "metrics.csv",
    "result.json",
    "weights.npz",
    "data.json",
    "clients.csv",
    MODEL,
    row_keys.IN_RUN_FOLDER,
    personal_weights.IN_RUN_FOLDER,
    code_copies.FOLDER,
)
# Fine-tuning comes after the last round, so a finished run can be given one, or another.
_FREE_KEYS = (*settings.FREE_KEYS, *dict(settings.FineTune.keys()))
# Unless `checkpoint_every` is set, training runs this many times as long as a checkpoint took.
_TRAINING_PER_CHECKPOINT = 50
_SHORTEST_PAUSE_SECONDS = 1.0


class Identity(NamedTuple):
    """What decides a run's results, and so must not change when it is resumed.

    Attributes:
        model: A hash of the initial weights and the layers.
        noise_multiplier: Under `dp`, the one in use, which may follow from `rounds`.
    """

    experiment: settings.Experiment
    data: FederatedData
    model: str
    code: CodeRecord
    noise_multiplier: float | None


def claim(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Locks a folder that is new, or holds a run."""
    return files.claim(folder, CHECKPOINT, _OUTPUTS)


class RunFolder(contextlib.ExitStack):
    """Records a run in a claimed folder. Call `resume`, `begin`, `record` and then `finish`."""

    def __init__(self, folder: Path, identity: Identity, metrics: Sequence[str]) -> None:
        super().__init__()
        self._folder, self._identity = folder, identity
        self._stored_identity: dict[str, Any] = {
            "experiment": identity.experiment.to_dict(),
            "data": identity.data.fingerprint(),
            "model": identity.model,
            "code": code_copies.digests(identity.code),
            "noise_multiplier": identity.noise_multiplier,
        }
        self._columns = ["round", "train_loss", "round_seconds", "dropped_clients"]
        self._columns += [
            f"{name}_{metric}" for name in identity.data.held_out for metric in metrics
        ]
        self._columns += ["bytes_up", "bytes_down"]
        if identity.experiment.cohort.varies_in_size:
            self._columns += ["clients", "absent_clients"]

    def resume(self, fresh: Progress, has_own_loss: bool) -> Progress:
        """Returns the progress that the folder holds, if any, and refuses that of another run."""
        if not (self._folder / CHECKPOINT).exists():
            return fresh
        checkpoint = checkpoints.load(self._folder / CHECKPOINT)
        files.refuse_changes(self._folder, "run", self._changes(checkpoint.record))
        progress = checkpoints.restore(checkpoint, fresh)
        # An earlier release may have reported other metrics for this model.
        earlier = (column for row in progress.rows for column in row)
        self._columns = list(dict.fromkeys([*self._columns, *earlier]))
        if checkpoint.record["format_version"] == 1 and has_own_loss:
            log.warning(
                "The rounds in %s were trained with the default loss, and further ones use the "
                "model's own. For a run with that loss alone, choose another `--out`.",
                self._folder,
            )
        return progress

    def begin(self, progress: Progress, is_finished: bool) -> None:
        """Brings every file up to this progress."""
        folder, experiment = self._folder, self._identity.experiment
        # The checkpoint comes first: it marks the folder as a run, and all else derives from it.
        self.checkpoint(progress)
        if not is_finished:
            (folder / "result.json").unlink(missing_ok=True)
        code_copies.write(folder, self._identity.code)
        files.write_text(
            folder / "experiment.toml", experiment_file.dumps(experiment.to_dict(), folder)
        )
        files.write_json(folder / "data.json", self._identity.data.summary())
        files.write_npz(folder / row_keys.IN_RUN_FOLDER, self._identity.data.row_keys()._asdict())
        rows = [self._columns, *map(self._cells, progress.history)]
        files.write_text(folder / "metrics.csv", files.csv_lines(rows))
        self._board = self._open_board() if experiment.tensorboard else None
        for row in progress.history:
            self._write_scalars(row)

    def record(self, progress: Progress, is_finished: bool) -> None:
        """Adds the latest round, and checkpoints if that is due."""
        row = progress.rows[progress.rounds - 1]
        with (self._folder / "metrics.csv").open("a", newline="") as file:
            file.write(files.csv_lines([self._cells(row)]))
        self._write_scalars(row)
        every = self._identity.experiment.checkpoint_every
        due = row["round"] % every == 0 if every else time.perf_counter() >= self._next_checkpoint
        if due or is_finished:
            self.checkpoint(progress)

    def checkpoint(self, progress: Progress) -> None:
        """Saves the progress now."""
        start = time.perf_counter()
        checkpoints.save(self._folder / CHECKPOINT, progress, self._stored_identity)
        pause = _TRAINING_PER_CHECKPOINT * (time.perf_counter() - start)
        self._next_checkpoint = time.perf_counter() + max(pause, _SHORTEST_PAUSE_SECONDS)

    def finish(
        self,
        weights: list[np.ndarray],
        private: personal_weights.PersonalWeights,
        model: dict[str, Any],
        clients: list[dict[str, Any]],
        result: dict[str, Any],
    ) -> None:
        """Writes the results, and last `result.json`, whose presence says the run is over."""
        files.write_json(self._folder / MODEL, model)
        # NaN, the figure of a client with no test rows, is the one value that differs from itself.
        rows = [[cell if cell == cell else "" for cell in row.values()] for row in clients]
        files.write_text(self._folder / "clients.csv", files.csv_lines([clients[0], *rows]))
        digits = max(3, len(str(len(weights))))
        named = {f"weight_{index:0{digits}}": weight for index, weight in enumerate(weights)}
        files.write_npz(self._folder / "weights.npz", named)
        if private.by_place:
            files.write_npz(self._folder / personal_weights.IN_RUN_FOLDER, private.to_arrays())
            result = {**result, "has_private_weights": True}
        record = {"format_version": formats.NEWEST, **result, "versions": versions()}
        files.write_json(self._folder / "result.json", record)

    def _changes(self, record: dict[str, Any]) -> list[str]:
        """Describes how this run differs from the one in a checkpoint's record."""
        now = self._stored_identity
        moved = moves.find(record["experiment"], now["experiment"])
        before, after = moves.follow(record["experiment"], moved), now["experiment"]
        before, after = (experiment_file.map_values(t, _comparable) for t in (before, after))
        differences = experiment_file.changes(before, after, _FREE_KEYS)
        changes = list(differences.values())
        if not changes:
            changes = code_copies.edits(self._folder, record.get("code"), self._identity.code)
            changes += [f"the {p} has changed" for p in ("data", "model") if record[p] != now[p]]
        if not changes and record.get("noise_multiplier") != now["noise_multiplier"]:
            changes.append(
                f"its noise was set to spend `aggregator.epsilon` in {before['rounds']} rounds"
            )
        if (done := len(record["history"])) > self._identity.experiment.rounds:
            changes.append(f"it has run {done} rounds, and `rounds` is now lower")
        return changes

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


def _comparable(key: str, value: Any) -> Any:
    """Drops a name's letter case and its mark as the user's own, which the code's record shows."""
    if key not in settings.METHOD_KEYS or ":" in value:
        return value
    return (names.unmarked(value) if names.mark_of(value) == "own" else value).lower()


def versions() -> dict[str, str]:
    """Returns the versions of the libraries that decide a result."""
    found = {"federated_opt": federated_opt.__version__, "python": platform.python_version()}
    found.update(tensorflow=tf.__version__, numpy=np.__version__)
    for name in ("keras", "tensorflow_federated"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
