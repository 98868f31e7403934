"""Repeats each optimizer's best trial on fresh seeds, since the best of many is partly luck."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path

from federated_opt.core.errors import InputError
from federated_opt.simulation.storage import files
from federated_opt.sweep.results.outcomes import Outcome

FILE = "confirmation.json"


def read(folder: Path, seeds: int | None) -> dict[str, Outcome]:
    """Returns the repeats that the folder holds for this number of seeds, by their trial's name."""
    path = folder / FILE
    stored = files.read_json(path) if seeds and path.exists() else {"seeds": 0}
    try:
        fields = stored["repeats"] if stored["seeds"] == seeds else []
        return {repeat["name"]: Outcome(**repeat) for repeat in fields}
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and repeat the sweep.") from error


class Confirmation:
    """The `TrialQueue` of the repeats that a folder still lacks."""

    def __init__(
        self, folder: Path, winners: Iterable[Outcome], searched_seeds: int, seeds: int
    ) -> None:
        self._path, self._searched_seeds, self.seeds = folder / FILE, searched_seeds, seeds
        self.repeats, winners = read(folder, seeds), list(winners)
        self._waiting = [winner for winner in winners if winner.name not in self.repeats]
        self.total, self.remaining = len(winners), len(self._waiting)
        self.on_finish: Callable[[], object] = lambda: None

    def ask(self) -> Outcome | None:
        if not self._waiting:
            return None
        winner = self._waiting.pop(0)
        seed = (winner.experiment["seed"] + self._searched_seeds) % 2**31
        return Outcome(winner.name, winner.point, {**winner.experiment, "seed": seed})

    def should_prune(self, name: str, observation: object) -> bool:
        return False

    def finish(self, outcome: Outcome) -> None:
        self.repeats[outcome.name] = outcome
        repeats = [dataclasses.asdict(repeat) for repeat in self.repeats.values()]
        files.write_text(self._path, json.dumps({"seeds": self.seeds, "repeats": repeats}) + "\n")
        self.remaining -= 1
        self.on_finish()
