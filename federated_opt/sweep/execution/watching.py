"""Shows the trials' rounds as they are trained: to `on_round`, and to TensorBoard."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from federated_opt.simulation.storage.board import Board
from federated_opt.sweep.execution.trials import TrialSpec


class Watcher:
    """It runs in the caller's process, wherever the trials do."""

    def __init__(
        self, on_round: Callable[[dict[str, Any]], object] | None, boards: Path | None
    ) -> None:
        """Takes the folder for TensorBoard's events, if those are wanted."""
        self._on_round, self._folder, self._boards = on_round, boards, dict[str, Board]()

    def show(self, spec: TrialSpec, seed: int, row: Mapping[str, Any]) -> None:
        """Takes the figures of one round."""
        is_a_trial = spec.name.isdecimal()
        if self._folder is not None:
            if row["round"] == 1:
                self.end(spec.name)
                name = f"trial-{spec.name}" if is_a_trial else spec.name
                self._boards[spec.name] = Board(self._folder / name / f"seed-{seed}")
            self._boards[spec.name].write(row)
        if self._on_round is not None:
            trial = int(spec.name) if is_a_trial else None
            self._on_round({**spec.point, **row, "trial": trial, "seed": seed})

    def end(self, name: str) -> None:
        """Closes what a trial has open."""
        if board := self._boards.pop(name, None):
            board.close()

    def close(self) -> None:
        """Closes what interrupted trials have left open."""
        for name in list(self._boards):
            self.end(name)
