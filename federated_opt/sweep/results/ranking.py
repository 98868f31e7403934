"""How the optimizers of a sweep stand against each other, and against a target."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence

from federated_opt.sweep.planning.dimensions import Sweep
from federated_opt.sweep.results import outcomes
from federated_opt.sweep.results.outcomes import Metric, Outcome


@dataclasses.dataclass(frozen=True)
class Ranking:
    """What the tables, the terminal and the report all draw on.

    Attributes:
        trials: The finished trials.
        metric: What ranks them.
        target: A value of the metric that counts as good enough.
        repeats: Trials that were run again on fresh seeds, by name.
        window: How many of the last evaluations the scores average.
    """

    trials: Sequence[Outcome]
    metric: Metric
    target: float | None = None
    repeats: Mapping[str, Outcome] = dataclasses.field(default_factory=dict)
    window: int = 1

    @classmethod
    def of_sweep(
        cls, sweep: Sweep, metric: Metric, trials: Sequence[Outcome], repeats: Mapping[str, Outcome]
    ) -> "Ranking":
        """Scores what a folder stores, as the `[sweep]` table now says."""
        window = sweep.score_window
        repeats = {name: repeat.averaged(window) for name, repeat in repeats.items()}
        return cls([t.averaged(window) for t in trials], metric, sweep.target, repeats, window)

    @functools.cached_property
    def winners(self) -> dict[str, Outcome]:
        """Each optimizer's best trial by its name, best first."""
        return {winner.name: winner for winner in outcomes.winners(self.trials, self.metric)}

    @property
    def is_confirmed(self) -> bool:
        """Whether every winner was repeated. Until then, no repeat is used."""
        return bool(self.winners) and self.winners.keys() <= self.repeats.keys()

    @functools.cached_property
    def finalists(self) -> list[Outcome]:
        """The winners or, if confirmed, their repeats: best first, incomplete ones last."""
        if not self.is_confirmed:
            return list(self.winners.values())
        repeats = [self.repeats[name] for name in self.winners]
        return outcomes.ranked(repeats, self.metric) + [r for r in repeats if r.score is None]

    @property
    def best(self) -> Outcome | None:
        """The finalist to recommend or, if none held on fresh seeds, the best trial."""
        completed = [finalist for finalist in self.finalists if finalist.score is not None]
        return next(iter(completed or self.winners.values()), None)

    def confidence(self) -> str:
        """Says how sure the best one's lead is."""
        has_rival = len(outcomes.ranked(self.finalists, self.metric)) > 1
        is_fresh = self.is_confirmed and (has_rival or len(self.winners) > 1)
        return outcomes.confidence(self.finalists if is_fresh else self.trials, self.metric)

    def is_clearly_behind(self, finalist: Outcome) -> bool | None:
        """Returns whether the best one leads by more than chance, or `None` with too few seeds."""
        if self.best is None or self.best.score is None or finalist.score is None:
            return None
        margin = outcomes.chance_margin(self.best, finalist)
        return None if margin is None else abs(self.best.score - finalist.score) > margin

    def rounds_to_target(self, finalist: Outcome) -> int | None:
        """Returns the first evaluated round by which half of the seeds had met the target."""
        firsts = [
            next((number for number, value in curve if self._meets_target(value)), math.inf)
            for curve in finalist.curves
        ]
        rounds = statistics.median_low(firsts) if finalist.score is not None else math.inf
        return int(rounds) if math.isfinite(rounds) else None

    def good_rates(self, finalist: Outcome, role: str) -> tuple[float, float] | None:
        """Returns the lowest and highest rate at which a trial of its optimizer ended on target."""
        rates = [
            trial.setting(role, "learning_rate")
            for trial in self.trials
            if trial.optimizers == finalist.optimizers and self._meets_target(trial.score)
        ]
        return (min(rates), max(rates)) if rates and None not in rates else None

    @functools.cached_property
    def roles_with_swept_rate(self) -> list[str]:
        """The roles in which some optimizer was tried at more than one rate."""
        tried = [trial for trial in self.trials if trial.status != "failed"]
        return [
            role
            for role in ("client", "server")
            if len({(t.optimizers, t.setting(role, "learning_rate")) for t in tried})
            > len({t.optimizers for t in tried})
        ]

    def _meets_target(self, value: float | None) -> bool:
        if value is None or self.target is None:
            return False
        rising = self.metric.higher_is_better
        return value >= self.target if rising else value <= self.target
