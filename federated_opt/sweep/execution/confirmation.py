"""Repeats each optimizer's best trial on fresh seeds, since the best of many is partly luck."""

from collections.abc import Callable, Iterable
from pathlib import Path

from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.storage import repeats


class Confirmation:
    """The `TrialQueue` of the repeats that a folder still lacks."""

    def __init__(
        self, folder: Path, winners: Iterable[Outcome], searched_seeds: int, seeds: int
    ) -> None:
        self._folder, self._searched_seeds, self.seeds = folder, searched_seeds, seeds
        self.repeats, winners = repeats.read(folder, seeds), list(winners)
        done = {name for name, repeat in self.repeats.items() if repeat.status != "failed"}
        self._waiting = [winner for winner in winners if winner.name not in done]
        self._total, self._remaining = len(winners), len(self._waiting)
        self.on_finish: Callable[..., object] = lambda _: None

    @property
    def progress(self) -> tuple[int, int]:
        return self._total - self._remaining, self._total

    @property
    def most_at_once(self) -> int:
        return self._remaining

    def ask(self) -> Outcome | None:
        if not self._waiting:
            return None
        winner = self._waiting.pop(0)
        seed = (winner.experiment["seed"] + self._searched_seeds) % 2**31
        return Outcome(winner.name, winner.point, {**winner.experiment, "seed": seed})

    def should_prune(self, name: str, observation: object) -> str | None:
        return None

    def finish(self, outcome: Outcome) -> None:
        self.repeats[outcome.name] = outcome
        repeats.write(self._folder, self.seeds, self.repeats.values())
        self._remaining -= 1
        self.on_finish(outcome)
