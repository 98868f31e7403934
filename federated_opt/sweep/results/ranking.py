"""How the candidates of a sweep stand against each other, and against a target."""

import collections
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from federated_opt.core.errors import listing
from federated_opt.experiment import settings
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.planning.dimensions import Sweep
from federated_opt.sweep.results import gaps, labels, outcomes
from federated_opt.sweep.results.gaps import Gap
from federated_opt.sweep.results.outcomes import Outcome


@dataclasses.dataclass(frozen=True)
class Ranking:
    """What the tables, the terminal and the report all draw on.

    Attributes:
        trials: The finished trials.
        metric: What ranks them.
        target: A value of the metric that counts as good enough.
        repeats: Trials that were run again on fresh seeds, by name.
        window: How many of the last evaluations the scores average.
        is_sweep: Whether these are a sweep's trials. Separate runs are all rivals.
    """

    trials: Sequence[Outcome]
    metric: Metric
    target: float | None = None
    repeats: Mapping[str, Outcome] = dataclasses.field(default_factory=dict)
    window: int = 1
    is_sweep: bool = True

    @classmethod
    def of_sweep(
        cls, sweep: Sweep, metric: Metric, trials: Sequence[Outcome], repeats: Mapping[str, Outcome]
    ) -> "Ranking":
        """Scores what a folder stores, as the `[sweep]` table now says."""
        curves = [seed.curve for one in (*trials, *repeats.values()) for seed in one.seeds]
        window = min(sweep.score_window, max([1, *map(len, curves)]))
        repeats = {name: repeat.averaged(window) for name, repeat in repeats.items()}
        return cls([t.averaged(window) for t in trials], metric, sweep.target, repeats, window)

    @functools.cached_property
    def winners(self) -> dict[str, Outcome]:
        """Each candidate's best trial by its name, best first."""
        best: dict[str, Outcome] = {}
        for trial in outcomes.ranked(self.trials, self.metric):
            best.setdefault(trial.candidate if self.is_sweep else trial.name, trial)
        return {winner.name: winner for winner in best.values()}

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
        """Whether every winner was repeated. Until then, no repeat is used."""
        return bool(self.winners) and self.winners.keys() <= self.repeats.keys()

    @functools.cached_property
    def finalists(self) -> list[Outcome]:
        """The winners or, if confirmed, their repeats: best first, incomplete ones last."""
        if not self.is_sweep:
            return [*self.winners.values(), *(run for run in self.trials if run.score is None)]
        if not self.is_confirmed:
            return list(self.winners.values())
        repeats = [self.repeats[name] for name in self.winners]
        return outcomes.ranked(repeats, self.metric) + [r for r in repeats if r.score is None]

    @property
    def best(self) -> Outcome | None:
        """The finalist to recommend or, if none held on fresh seeds, the best trial."""
        completed = [finalist for finalist in self.finalists if finalist.score is not None]
        return next(iter(completed or self.winners.values()), None)

    def label(self, outcome: Outcome) -> str:
        """Returns the outcome's method, with its own name if another winner is called the same."""
        text = labels.method(outcome)
        if self._methods[text] < 2:
            return text
        return f"{text} ({'trial ' * self.is_sweep}{outcome.name})"

    def gap(self, outcome: Outcome) -> Gap | None:
        """Returns how far a completed outcome is behind the best, unless it is the best."""
        best = self.best
        if best is None or outcome.name == best.name or outcome.score is None:
            return None
        return gaps.between(best, outcome, self.metric)

    def verdict(self, outcome: Outcome) -> str:
        """Returns "best", "behind" or "undecided", or nothing for one that did not complete."""
        if (gap := self.gap(outcome)) is None:
            return "" if outcome.score is None else "best"
        return "behind" if gap.is_clear else "undecided"

    def confidence(self) -> str:
        """Says how sure the best one's lead is over all rivals, or else over its other trials."""
        has_rivals = len(self.winners) > 1
        completed = outcomes.ranked(self.finalists if has_rivals else self.trials, self.metric)
        if len(completed) < 2:
            return "Nothing else completed all its seeds, so there is nothing to compare it with."
        best, *rivals = completed
        found = [gaps.between(best, rival, self.metric) for rival in rivals]
        named = [self.label(r) if has_rivals else f"trial {r.name}" for r in rivals]
        if all(gap.interval is None for gap in found):
            return (
                f"It leads {named[0]} by {found[0]}. Whether that is chance is undecided: it takes "
                "several seeds, with results that differ."
            )
        still_open = [name for name, gap in zip(named, found, strict=True) if not gap.is_clear]
        if not still_open:
            return f"It has a clear lead over all others, and over {named[0]} by {found[0]}."
        return (
            f"It leads {named[0]} by {found[0]}, with a 95% interval over the seeds. Its lead over "
            f"{listing(still_open, most=8)} is undecided; more seeds may settle that."
        )

    @functools.cached_property
    def _methods(self) -> Mapping[str, int]:
        return collections.Counter(map(labels.method, self.finalists))

    def cost_of_target(self, finalist: Outcome) -> tuple[int | None, int | None]:
        """Returns the round and the bytes sent by which half of the seeds had met the target."""
        if finalist.score is None:
            return None, None
        firsts = []
        for seed in finalist.seeds:
            points = itertools.zip_longest(seed.curve, seed.traffic if finalist.sends else ())
            met = (
                (n, sent or math.inf) for (n, value), sent in points if self._meets_target(value)
            )
            firsts.append(next(met, (math.inf, math.inf)))
        medians = map(statistics.median_low, zip(*firsts, strict=True))
        rounds, sent = (int(cost) if math.isfinite(cost) else None for cost in medians)
        return rounds, sent

    def good_rates(self, finalist: Outcome, role: str) -> tuple[float, float] | None:
        """Returns the lowest and highest rate at which a trial of its candidate ended on target."""
        if role == "server" and not labels.is_federated(finalist):
            return None
        own = self.by_candidate[finalist.candidate]
        rates = [t.setting(role, "learning_rate") for t in own if self._meets_target(t.score)]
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
