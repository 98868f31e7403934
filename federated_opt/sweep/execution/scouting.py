"""Trains the scouts: the runs with "auto" rates, from whose rates the search starts."""

import dataclasses
from pathlib import Path
from typing import Any

from federated_opt.sweep.execution.trials import TrialQueue, TrialSpec
from federated_opt.sweep.planning import starts
from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.storage import journal


class Scouting(TrialQueue):
    """The scouts that a folder still lacks. One that does not complete shows no rates."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder, self._found = plan, folder, journal.read_scouts(folder)
        self._waiting = [c for c in plan.candidates if c.scout_rounds and not self._record(c)]
        self._running: dict[str, list[Candidate]] = {}
        self._done = 0

    @property
    def plan(self) -> Plan:
        """The plan with the rates that have been found."""
        candidates = [
            dataclasses.replace(candidate, scouted=self._record(candidate).get("rates"))
            for candidate in self._plan.candidates
        ]
        return dataclasses.replace(self._plan, candidates=candidates)

    @property
    def progress(self) -> tuple[int, int]:
        return self._done, self._done + len(self._running) + self.most_at_once

    @property
    def most_at_once(self) -> int:
        return len({repr(starts.scout_of(candidate)) for candidate in self._waiting})

    def ask(self) -> TrialSpec | None:
        if not self._waiting:
            return None
        first = self._waiting[0]
        tables, name = starts.scout_of(first), f"scout-{self._plan.candidates.index(first)}"
        assert tables is not None
        self._running[name] = [c for c in self._waiting if starts.scout_of(c) == tables]
        self._waiting = [c for c in self._waiting if c not in self._running[name]]
        return TrialSpec(name, first.condition, tables, 1, is_watched=self.on_round is not None)

    def finish(self, outcome: Outcome) -> None:
        rates = starts.typical(outcome.seeds[0].rates) if outcome.status == "completed" else None
        for candidate in self._running.pop(outcome.name):
            self._found.append({"candidate": candidate.constants, "rates": rates})
        journal.write_scouts(self._folder, self._found)
        self._done += 1
        self.on_finish(outcome)

    def _record(self, candidate: Candidate) -> dict[str, Any]:
        return next((own for own in self._found if own["candidate"] == candidate.constants), {})
