"""Trains each candidate's finalists on fresh seeds, since the best of many is partly luck."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from federated_opt.sweep.execution.trials import TrialQueue, TrialSpec
from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.dimensions import Point
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.entries import Entry
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.storage import journal


class Confirmation(TrialQueue):
    """The seeds that a folder's finalists, and the default settings, still lack."""

    def __init__(self, plan: Plan, folder: Path, entries: Sequence[Entry]) -> None:
        """Takes an entry for each of the plan's candidates."""
        self._plan, self._folder, self._entries = plan, folder, list(entries)
        self._repeats = journal.read_repeats(folder)
        for name, repeat in list(self._repeats.items()):
            if repeat.status == "failed":  # It goes on from the seed that failed.
                del self._repeats[name]
                if repeat.scores:
                    self._repeats[name] = repeat.first(len(repeat.scores))
        self._running: dict[str, int] = {}  # The place of each one's entry.
        self._waiting = [self._lacking(place) for place in range(len(self._entries))]
        self._done = 0

    @property
    def progress(self) -> tuple[int, int]:
        return self._done, self._done + len(self._running) + self.most_at_once

    @property
    def most_at_once(self) -> int:
        return sum(map(len, self._waiting))

    def ask(self) -> TrialSpec | None:
        place = next((place for place, specs in enumerate(self._waiting) if specs), None)
        if place is None:
            return None
        spec = self._waiting[place].pop(0)
        self._running[spec.name] = place
        return spec._replace(is_watched=self.on_round is not None)

    def finish(self, outcome: Outcome) -> None:
        earlier = [self._repeats[outcome.name]] if outcome.name in self._repeats else []
        self._repeats[outcome.name] = outcomes.joined([*earlier, outcome])
        journal.write_repeats(self._folder, self._repeats.values())
        place = self._running.pop(outcome.name)
        self._waiting[place], self._done = self._lacking(place), self._done + 1
        self.on_finish(outcome)

    def _lacking(self, place: int) -> list[TrialSpec]:
        sweep, candidate = self._plan.settings, self._plan.candidates[place]
        repeats = self._repeats
        entry, specs = dataclasses.replace(self._entries[place], repeats=repeats), {}
        for name, point, tables in _settings(entry, candidate):
            if entry.repeat(name) is None and name not in self._running:
                done = len(repeats[name].seeds) if name in repeats else 0
                seed = (tables.get("seed", 0) + sweep.seeds + done) % 2**31
                tables, seeds = {**tables, "seed": seed}, entry.fresh_seeds - done
                specs[name] = TrialSpec(name, point, tables, seeds, is_judged=True)
        return list(specs.values())


def _settings(entry: Entry, candidate: Candidate) -> Iterator[tuple[str, Point, dict[str, Any]]]:
    """Yields the name, the point and the experiment of all that is to meet the fresh seeds."""
    if entry.wants_default and entry.default_name:
        point = {**candidate.constants, **(candidate.defaults or {})}
        yield entry.default_name, point, candidate.untuned()
    yield from ((trial.name, trial.point, trial.experiment) for trial in entry.finalists)
