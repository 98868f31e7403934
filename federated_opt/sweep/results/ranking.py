"""How the candidates of a sweep stand against each other, and against a target."""

import collections
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Sequence

from federated_opt.core.auto_names import is_auto
from federated_opt.experiment import settings
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.planning.dimensions import Point
from federated_opt.sweep.results import differences, gaps, labels, simplicity
from federated_opt.sweep.results.entries import Entry
from federated_opt.sweep.results.gaps import Gap
from federated_opt.sweep.results.outcomes import Outcome


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The candidates under one condition, or some groups of runs.

    Attributes:
        entries: Those that have any trial.
        metric: What ranks them.
        target: A value of the metric that counts as good enough.
        is_sweep: Whether these are a sweep's candidates.
        condition: Their values of the keys in `sweep.across`.
        title: Those values in words.
        tables: How many conditions share the risk of a wrong verdict.
        is_final: Whether the sweep has finished. Until then there is no verdict.
    """

    entries: Sequence[Entry]
    metric: Metric
    target: float | None = None
    is_sweep: bool = True
    condition: Point = dataclasses.field(default_factory=dict)
    title: str = ""
    tables: int = 1
    is_final: bool = True

    @classmethod
    def of_settings(cls, settings: Sequence[Outcome], metric: Metric, is_sweep: bool) -> "Ranking":
        """Ranks outcomes as they are, each as a candidate of its own."""
        entries = [Entry([outcome], metric, number) for number, outcome in enumerate(settings)]
        return cls(entries, metric, is_sweep=is_sweep)

    @functools.cached_property
    def trials(self) -> list[Outcome]:
        """The finished trials of all entries."""
        trials = [trial for entry in self.entries for trial in entry.trials]
        return sorted(trials, key=lambda trial: int(trial.name)) if self.is_sweep else trials

    @functools.cached_property
    def results(self) -> list[Outcome]:
        """The leaderboard's rows: best first, and last those that have no score."""
        found = [e.result or (None if self.is_sweep else e.trials[0]) for e in self.entries]
        sign = self.metric.sign
        return sorted(filter(None, found), key=lambda r: (r.score is None, sign * (r.score or 0)))

    @functools.cached_property
    def without_result(self) -> list[Outcome]:
        """The last trial of each candidate that has completed none."""
        return [e.trials[-1] for e in self.entries if self.is_sweep and e.result is None]

    def entry(self, outcome: Outcome) -> Entry:
        """Returns the entry of a trial, or of its result."""
        return self._entries_by_trial[outcome.name]

    @functools.cached_property
    def by_candidate(self) -> dict[str, list[Outcome]]:
        """Each candidate's trials in order, without those that failed."""
        tried: dict[str, list[Outcome]] = {}
        for trial in self.trials:
            if trial.status != "failed":
                tried.setdefault(trial.candidate, []).append(trial)
        return tried

    @property
    def is_confirmed(self) -> bool:
        """Whether the results are those of fresh seeds."""
        return any(entry.confirm_seeds for entry in self.entries)

    @property
    def leader(self) -> Outcome | None:
        """The result with the best score."""
        return next((result for result in self.results if result.score is not None), None)

    @property
    def winner(self) -> Outcome | None:
        """The trial behind `best`, whose experiment is handed over."""
        return self.best and self.entry(self.best).winner

    @property
    def best(self) -> Outcome | None:
        """The result to recommend: the simplest of those that tie with the leader."""
        return self._choice[0].result if self.ties else self.leader

    @property
    def reason_for_best(self) -> str:
        """Why that one is preferred to the other `ties`."""
        return self._choice[1]

    @functools.cached_property
    def ties(self) -> list[Outcome]:
        """The leader and those that cannot be told from it, if there are any."""
        if (leader := self.leader) is None or not self.has_verdicts:
            return []
        rivals = [(rival, gap) for rival in self.results if (gap := self.gap(rival))]
        close = [rival for rival, gap in rivals if simplicity.is_a_tie(leader, gap)]
        return [leader, *close] if close else []

    @functools.cached_property
    def differences(self) -> dict[str, str]:
        """What sets each result's problem apart, by its name. It is empty if all had the same."""
        return differences.of(self.results, self.metric, are_runs=not self.is_sweep)

    @property
    def has_verdicts(self) -> bool:
        """Whether these results may be called ahead of or behind each other."""
        return self.is_final and not self.differences

    def label(self, outcome: Outcome) -> str:
        """Returns the outcome's method, with its own name if another winner is called the same."""
        text = labels.method(outcome)
        if self._methods[text] < 2:
            return text
        return f"{text} ({'trial ' * self.is_sweep}{outcome.name})"

    def gap(self, result: Outcome) -> Gap | None:
        """Returns how far a result is behind the leader, if it gets a verdict and is not that."""
        return self._gaps.get(result.name)

    def verdict(self, result: Outcome) -> str:
        """Returns "best", "behind" or "undecided", or nothing if it cannot be judged."""
        if result.score is None or not self.has_verdicts:
            return ""
        gap = self.gap(result)
        return "best" if gap is None else "behind" if gap.is_clear else "undecided"

    @functools.cached_property
    def _gaps(self) -> dict[str, Gap]:
        scored = [result for result in self.results if result.score is not None]
        if not self.has_verdicts:
            return {}
        return {
            rival.name: gaps.between(
                self.entry(scored[0]), self.entry(rival), len(scored), self.tables
            )
            for rival in scored[1:]
        }

    @functools.cached_property
    def _choice(self) -> tuple[Entry, str]:
        return simplicity.choose(list(map(self.entry, self.ties)))

    @functools.cached_property
    def _entries_by_trial(self) -> dict[str, Entry]:
        return {trial.name: entry for entry in self.entries for trial in entry.trials}

    @functools.cached_property
    def _methods(self) -> collections.Counter[str]:
        return collections.Counter(map(labels.method, self.results))

    def cost_of_target(self, result: Outcome) -> tuple[int | None, int | None]:
        """Returns the round and the bytes sent by which half of the seeds had met the target."""
        if result.score is None:
            return None, None
        firsts = []
        for seed in result.seeds:
            points = itertools.zip_longest(seed.curve, seed.traffic if result.sends else ())
            met = (
                (n, sent or math.inf) for (n, value), sent in points if self._meets_target(value)
            )
            firsts.append(next(met, (math.inf, math.inf)))
        medians = map(statistics.median_low, zip(*firsts, strict=True))
        rounds, sent = (int(cost) if math.isfinite(cost) else None for cost in medians)
        return rounds, sent

    def good_rates(self, result: Outcome, role: str) -> tuple[float, float] | None:
        """Returns the lowest and highest rate at which a trial of its candidate ended on target."""
        if role == "server" and not labels.is_federated(result):
            return None
        own = self.by_candidate[result.candidate]
        rates = [t.setting(role, "learning_rate") for t in own if self._meets_target(t.score)]
        rates = [rate for rate in rates if not is_auto(rate)]
        return (min(rates), max(rates)) if rates and None not in rates else None

    @functools.cached_property
    def roles_with_swept_rate(self) -> list[str]:
        """The roles in which some candidate was tried at more than one rate."""
        return [
            role
            for role in settings.ROLES
            if any(
                len({trial.setting(role, "learning_rate") for trial in own}) > 1
                for own in self.by_candidate.values()
            )
        ]

    def _meets_target(self, value: float | None) -> bool:
        if value is None or self.target is None:
            return False
        return self.metric.sign * value <= self.metric.sign * self.target
