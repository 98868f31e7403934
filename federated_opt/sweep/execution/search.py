"""Hands out trials, each chosen on its own candidate's evidence, and records their outcomes."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import optuna

from federated_opt.core import seeds
from federated_opt.experiment.given import Given
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.execution import samplers, stopping
from federated_opt.sweep.execution.trial_runner import Observation
from federated_opt.sweep.execution.turns import Share
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning import plan as plans
from federated_opt.sweep.planning.candidates import Candidate, Point
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.storage import journal

_RANDOM_TRIALS, _RANDOM_TRIALS_PER_CANDIDATE = 8, 4  # Before TPE starts to model.
_TRIALS_FOR_THE_RATES = 20  # Whole trials that a candidate spends before it varies other keywords.


@dataclasses.dataclass(frozen=True)
class _Running:
    """A trial that has been handed out, with all that decides whether it is stopped."""

    candidate: Candidate
    point: Point
    evidence: Sequence[Outcome]
    in_optuna: optuna.Trial | None


class Search:
    """The `TrialQueue` of a locked folder.

    A trial follows from its number and from earlier trials, and nothing is stored until it ends.
    So one that was interrupted, or that failed, is simply handed out again.
    """

    def __init__(self, plan: Plan, folder: Path, metric: Metric | None, given: Given) -> None:
        self._plan, self._metric, self._given = plan, metric, given
        self.seeds, self._journal = plan.settings.seeds, journal.Writer(folder)
        self.on_finish: Callable[..., object] = lambda _: None
        stored = {int(outcome.name): outcome for outcome in journal.read_outcomes(folder)}
        self._stored_points = {number: outcome.point for number, outcome in stored.items()}
        self._finished = {n: self._scored(o) for n, o in stored.items() if o.status != "failed"}
        self._running: dict[int, _Running] = {}
        self._shares = [Share.of(plan, c) for c in plan.candidates] if plan.takes_turns else []
        self._schedule = [] if plan.takes_turns else plan.schedule()
        self._numbers: dict[str, list[int]] = collections.defaultdict(list)
        self._next = 0
        self._rounds = sum(outcome.rounds_trained for outcome in self._finished.values())

    @property
    def finished(self) -> list[Outcome]:
        """The trials that have ended, in order."""
        return [self._finished[number] for number in sorted(self._finished)]

    @property
    def metric(self) -> Metric:
        """What ranks the trials."""
        return self._metric or Metric.named(
            outcomes.metric_shown(self._finished.values()), self._plan.settings.direction
        )

    @property
    def progress(self) -> tuple[int, int]:
        if budget := self._plan.settings.budget:
            return self._rounds, budget
        return len(self._finished), self._plan.settings.trials or len(self._schedule)

    @property
    def most_at_once(self) -> int:
        if self._shares:
            return sum(share.at_once for share in self._shares)
        return max(0, len(self._schedule) - len(self._finished))

    def ask(self) -> Outcome | None:
        number, running = self._next_in_turn() if self._shares else self._next_on_schedule()
        if running is None:
            return None
        self._running[number], self._next = running, number + 1
        candidate, point = running.candidate, running.point
        return Outcome(str(number), {**candidate.fixed, **point}, candidate.tables(point))

    def should_prune(self, name: str, observation: Observation) -> str | None:
        running, (number, value) = self._running[int(name)], observation.curve[-1]
        if self._plan.settings.prune and (trial := running.in_optuna) is not None:
            if number not in trial.study.get_trials(deepcopy=False)[-1].intermediate_values:
                trial.report(value, int(number))  # After a worker's death, rounds come twice.
            if trial.should_prune():
                return f"below the median trial in round {number}"
        if self._plan.settings.budget and self._plan.settings.sampler == "gp":
            experiment = running.candidate.tables(running.point)
            if stopping.is_hopeless(observation.curve, experiment, running.evidence, self.metric):
                return f"too far behind in round {number} to catch up with the best trial"
        return None

    def finish(self, outcome: Outcome) -> None:
        number = int(outcome.name)
        candidate, scored = self._running.pop(number).candidate, self._scored(outcome)
        self._finished[number] = scored
        self._rounds += outcome.rounds_trained
        self._journal.add(samplers.as_frozen(candidate, scored), outcome, self.metric)
        self.on_finish(scored)

    def _scored(self, outcome: Outcome) -> Outcome:
        return outcome.averaged(self._plan.settings.score_window)

    def _next_on_schedule(self) -> tuple[int, _Running | None]:
        """For a fixed number of trials, which never wait: they learn from what has finished."""
        settings = self._plan.settings
        for number in range(self._next, len(self._schedule)):
            candidate, point = self._schedule[number]
            earlier = self._numbers[repr(candidate.fixed)]
            earlier.append(number)
            self._next = number + 1
            if number not in self._finished:
                learns = settings.sampler == "tpe" or settings.prune
                evidence = (
                    [self._finished[n] for n in earlier if n in self._finished] if learns else []
                )
                return number, self._draw(number, candidate, evidence, point or None)
        return self._next, None

    def _next_in_turn(self) -> tuple[int, _Running | None]:
        """For a budget. The candidate with the fewest trials is next, and others wait for it."""
        while (number := self._next) < dimensions.MAX_TRIALS:
            stored = self._stored_points.get(number)
            owner = next(
                (s for s in self._shares if stored is not None and s.candidate.has(stored)), None
            )
            if owner is not None and number in self._finished:
                owner.numbers.append(number)
                self._next += 1
                continue
            still_open = [share for share in self._shares if not share.is_spent]
            if not still_open:
                break
            share = owner if owner in still_open else min(still_open, key=lambda s: len(s.numbers))
            if (evidence := share.evidence(self._finished)) is None and not share.is_spent:
                break
            if evidence is not None and (running := self._choose(number, share, evidence)):
                share.numbers.append(number)
                return number, running
            share.is_spent = True
        return self._next, None

    def _choose(self, number: int, share: Share, evidence: list[Outcome]) -> _Running | None:
        candidate = share.candidate
        if self._plan.settings.sampler != "gp":
            return self._draw(number, candidate, evidence, None)
        from federated_opt.sweep.execution import surrogate  # Its libraries are slow to import.

        searched = list(candidate.space)
        is_early = sum(map(share.charge, evidence)) < _TRIALS_FOR_THE_RATES * share.cost
        if candidate.is_declared and is_early and any(map(surrogate.is_a_rate, searched)):
            searched = [
                k for k in searched if surrogate.is_a_rate(k) or k not in candidate.defaults
            ]
        chooser = surrogate.Surrogate(
            candidate,
            searched,
            self._plan.widens(candidate),
            lambda point: plans.is_valid(candidate.tables(point), self._given),
            self.metric,
            self._seed,
        )
        tried = [(self._finished.get(n) or self._running[n]).point for n in share.numbers]
        # Seeding by its place among its own trials keeps a candidate's search apart from the rest.
        rng = seeds.generator(self._seed, seeds.Stream.SEARCH, len(tried))
        considered = samplers.recent_and_best(evidence, self.metric)
        point = chooser.choose(considered, tried, tried[len(evidence) :], rng)
        return None if point is None else self._draw(number, candidate, evidence, point)

    def _draw(
        self, number: int, candidate: Candidate, evidence: list[Outcome], point: Point | None
    ) -> _Running:
        """Brings in Optuna, to choose the point unless it is given, and to prune."""
        settings, trial = self._plan.settings, None
        evidence = samplers.recent_and_best(evidence, self.metric)
        if point is None or settings.prune:
            frozen = [samplers.as_frozen(candidate, outcome) for outcome in evidence]
            trial = samplers.new_trial(self._sampler(number), frozen, self.metric)
            point = samplers.draw(trial, candidate) if point is None else point
        return _Running(candidate, point, evidence, trial)

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        # Seeded by the trial's number, so that a resumed sweep draws what an undisturbed one would.
        seed = int(seeds.generator(self._seed, seeds.Stream.SEARCH, number).integers(2**31))
        if self._plan.settings.sampler != "tpe":
            return optuna.samplers.RandomSampler(seed)
        startup = max(_RANDOM_TRIALS // len(self._plan.candidates), _RANDOM_TRIALS_PER_CANDIDATE)
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup, multivariate=False)

    @property
    def _seed(self) -> int:
        return int(self._plan.base.get("seed", 0))
