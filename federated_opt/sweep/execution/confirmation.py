"""Repeats each candidate's best trial on fresh seeds, since the best of many is partly luck."""

from collections.abc import Collection
from pathlib import Path

from federated_opt.sweep.execution.trials import TrialQueue, TrialSpec
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.storage import journal


class Confirmation(TrialQueue):
    """The repeats that a folder still lacks."""

    def __init__(self, folder: Path, winners: Collection[Outcome], seeds: int) -> None:
        self._folder, self._seeds, self._total = folder, seeds, len(winners)
        self._repeats = journal.read_repeats(folder, seeds)
        done = {name for name, repeat in self._repeats.items() if repeat.status != "failed"}
        self._waiting = [winner for winner in winners if winner.name not in done]
        self._remaining = len(self._waiting)

    @property
    def progress(self) -> tuple[int, int]:
        return self._total - self._remaining, self._total

    @property
    def most_at_once(self) -> int:
        return self._remaining

    def ask(self) -> TrialSpec | None:
        if not self._waiting:
            return None
        winner = self._waiting.pop(0)
        experiment = {**winner.experiment, "seed": (winner.seeds[-1].seed + 1) % 2**31}
        return TrialSpec(winner.name, winner.point, experiment, self._seeds)

    def finish(self, outcome: Outcome) -> None:
        self._repeats[outcome.name] = outcome
        journal.write_repeats(self._folder, self._seeds, self._repeats.values())
        self._remaining -= 1
        self.on_finish(outcome)
