"""Trains one trial through its seeds, on this machine or on a worker. Loads no TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from federated_opt.core.errors import InputError
from federated_opt.experiment import settings, user_code
from federated_opt.sweep.planning.dimensions import Point
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Curve, Outcome


class SweepError(InputError):
    """A fault that every trial would have, so it ends the sweep."""


class TrialSpec(NamedTuple):
    """What is to be trained.

    Attributes:
        seeds: How many seeds to train, counting up from the experiment's.
        may_be_pruned: Whether the queue is asked about it at each evaluation of its first seed.
        is_judged: Whether a verdict may rest on it, which takes some further scoring.
        is_watched: Whether the queue is told of each round.
    """

    name: str
    point: Point
    experiment: dict[str, Any]
    seeds: int
    may_be_pruned: bool = False
    is_judged: bool = False
    is_watched: bool = False


class Pause(NamedTuple):
    """What a trial tells the queue between two rounds.

    Attributes:
        rounds: If it is watched, the seed and the figures of each round since its last pause.
        curve: If it may be pruned now, its curve.
    """

    rounds: list[tuple[int, dict[str, Any]]]
    curve: Curve | None


class TrialQueue(Protocol):
    """Hands out trials, and takes their outcomes back.

    Attributes:
        on_finish: Called with each outcome, once that is recorded.
        on_round: If set, called with a trial, its seed and the figures of each round.
    """

    on_finish: Callable[[Outcome], object] = lambda *_: None
    on_round: Callable[[TrialSpec, int, dict[str, Any]], object] | None = None

    @property
    def progress(self) -> tuple[int, int]:
        """The work that is done, and all the work."""

    @property
    def most_at_once(self) -> int:
        """How many trials could run side by side. It is 0 if none is left."""

    def ask(self) -> TrialSpec | None:
        """Returns the next trial. After `None`, only the end of a running one can bring another."""

    def answer(self, spec: TrialSpec, pause: Pause) -> str | None:
        """Takes what a trial tells, and returns why it should stop, if it should."""
        for seed, row in pause.rounds:
            if self.on_round is not None:
                self.on_round(spec, seed, row)
        return self.reason_to_prune(spec.name, pause.curve) if pause.curve else None

    def reason_to_prune(self, name: str, curve: Curve) -> str | None:
        """Returns why a trial with this curve should stop, if it should."""
        return None

    def finish(self, outcome: Outcome) -> None:
        """Records a trial's end."""


class SeedRun(Protocol):
    """One seed of a trial in training.

    Attributes:
        is_over: Whether it has no further round.
        divergence: Why it counts as diverged, if it does.
        rounds: How many it has trained.
    """

    is_over: bool = False
    divergence: str | None = None
    rounds: int = 0

    def row(self) -> dict[str, Any]:
        """Returns the number and the figures of the latest round."""

    def step(self) -> None:
        """Trains one round."""

    def outcome(self) -> Outcome:
        """Returns what it has given so far."""

    def has_evaluated(self) -> bool:
        """Returns whether the latest round added to the curve."""

    def close(self) -> None:
        """Frees what it holds."""
        return


_Run = TypeVar("_Run", bound=SeedRun)
# Takes an experiment, and `TrialSpec.is_judged`.
StartSeed = Callable[[settings.Experiment, bool], _Run]


class TrialRun(Generic[_Run]):
    """A trial in training, which collects the outcomes of its seeds.

    Attributes:
        spec: What it trains.
        run: The seed that is in training.
        is_live: Whether it has a further round.
    """

    run: _Run

    def __init__(self, spec: TrialSpec, start_seed: StartSeed[_Run]) -> None:
        self.spec, self._runs, self.is_live = spec, self._through_seeds(start_seed), False
        self._untold: list[tuple[int, dict[str, Any]]] = []
        self._seed = self._rounds_told = 0
        self._parts: list[Outcome] = []
        self._ending: dict[str, Any] = {}
        with self.working():
            self.is_live = next(self._runs)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Encloses work on `run`, after which any next seed starts. An error fails the trial."""
        try:
            with user_code.exit_is_failure():
                yield
                if self.spec.is_watched and self.run.rounds > self._rounds_told:
                    self._untold.append((self._seed, self.run.row()))
                    self._rounds_told = self.run.rounds
                if self.run.is_over:
                    self.is_live = next(self._runs, False)
        except (ConnectionError, MemoryError, SweepError):
            self._runs.close()
            raise  # This is no fault of the trial's, so it stays open, to be resumed.
        except Exception as error:
            self.stop("failed", " ".join(f"{type(error).__name__}: {error}".split())[:500])

    def step(self) -> None:
        """Trains one round."""
        with self.working():
            self.run.step()

    def stop(self, status: str, reason: str) -> None:
        """Ends the trial without a score."""
        self.is_live, self._ending = False, {"status": status, "reason": reason}
        self._runs.close()

    def pause(self) -> Pause | None:
        """Returns what it has to tell after a round, if anything."""
        may_stop = self.is_live and self.spec.may_be_pruned and not self._parts
        curve = self.run.outcome().seeds[0].curve if may_stop and self.run.has_evaluated() else None
        rounds, self._untold = self._untold, []
        return Pause(rounds, curve) if rounds or curve else None

    def outcome(self) -> Outcome:
        """Returns the result, once the trial has ended."""
        whole = outcomes.joined(self._parts or [Outcome(self.spec.experiment)])
        ending = {"name": self.spec.name, "point": self.spec.point, **self._ending}
        return dataclasses.replace(whole, **ending)

    def _through_seeds(self, start_seed: StartSeed[_Run]) -> Generator[bool, None, None]:
        """Starts each seed and pauses until it is over, or until one has diverged."""
        tables = {name: table for name, table in self.spec.experiment.items() if name != "sweep"}
        first = settings.Experiment.parse(tables)
        for repeat in range(self.spec.seeds):
            seed = (first.seed + repeat) % 2**31
            self._seed, self._rounds_told = seed, 0
            self.run = start_seed(dataclasses.replace(first, seed=seed), self.spec.is_judged)
            try:
                yield True
            finally:
                self._parts.append(self.run.outcome())
                self.run.close()
            if self.run.divergence:
                reason = f"round {self._parts[-1].rounds}, seed {seed}: {self.run.divergence}"
                self._ending = {"status": "diverged", "reason": reason}
                return


class TrialRunner:
    """Runs trials one after another, and pauses wherever one has something to tell.

    Attributes:
        interrupted: Set from another thread to raise `KeyboardInterrupt` before the next round.
    """

    def __init__(self, start_seed: StartSeed[SeedRun]) -> None:
        self._start_seed, self.interrupted = start_seed, False

    def start(self, spec: TrialSpec) -> Pause | Outcome:
        """Runs a trial up to its first pause, or to its end."""
        self._trial = TrialRun(spec, self._start_seed)
        return self.advance(reason_to_prune=None)

    def advance(self, reason_to_prune: str | None) -> Pause | Outcome:
        """Runs on to the next pause or to the end, unless told to stop."""
        if reason_to_prune is not None:
            with self._trial.working():
                self._trial.stop("pruned", reason_to_prune)
        while self._trial.is_live:
            if self.interrupted:
                raise KeyboardInterrupt
            self._trial.step()
            if pause := self._trial.pause():
                return pause
        return self._trial.outcome()
