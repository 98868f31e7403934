"""What a trial, or a group of runs, came to; and how such outcomes are ranked."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from federated_opt.core.errors import InputError
from federated_opt.simulation.experiment import metric_names, names, settings, verdicts
from federated_opt.sweep.planning.dimensions import CANDIDATE, show


@dataclasses.dataclass(frozen=True)
class Metric:
    """What ranks outcomes: a column such as `validation_accuracy`, and which way is better."""

    name: str
    higher_is_better: bool

    @classmethod
    def named(cls, name: str, direction: str | None = None) -> "Metric":
        """Takes `sweep.direction`, which a metric needs if its name does not show one."""
        known = metric_names.higher_is_better(name)
        if direction is None and known is None:
            raise InputError(
                f'Is a higher {name} better? Set sweep.direction = "maximize" or "minimize".'
            )
        return cls(name, bool(known) if direction is None else direction == "maximize")

    @property
    def on_test(self) -> str:
        """The same metric's column for the test set."""
        return "test_" + self.name.partition("_")[2]

    @property
    def label(self) -> str:
        """The name in words."""
        return self.name.replace("_", " ")


@dataclasses.dataclass
class Outcome:
    """One setting over its seeds. Its fields are stored in sweep folders as they stand.

    Attributes:
        name: The trial's number, or the run's folder.
        status: "completed", "diverged", "pruned" or "failed".
        reason: Why it is not completed.
        point: The values of the swept keys.
        experiment: Every setting, for the first seed.
        scores: Per seed, the final value of the metric that ranks it.
        tests: Per seed, the final test metrics.
        curves: Per seed, `[round, metric]` for each evaluation.
        baselines: Per seed, the trivial predictor's figures.
        kept_rounds: Per seed, the round of the best weights, if those are kept and not the last.
        privacy: Under `dp`, what one run spends.
    """

    name: str
    point: dict[str, Any]
    experiment: dict[str, Any]
    status: str = "completed"
    reason: str = ""
    scores: list[float] = dataclasses.field(default_factory=list)
    tests: list[dict[str, float]] = dataclasses.field(default_factory=list)
    curves: list[list[list[float]]] = dataclasses.field(default_factory=list)
    baselines: list[dict[str, float]] = dataclasses.field(default_factory=list)
    kept_rounds: list[int] = dataclasses.field(default_factory=list)
    privacy: dict[str, Any] | None = None

    @property
    def score(self) -> float | None:
        """The mean over seeds, for a completed trial."""
        return statistics.fmean(self.scores) if self.status == "completed" else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over seeds, if there are several."""
        return spread(self.scores) if self.status == "completed" else None

    @property
    def optimizers(self) -> str:
        """Names the candidate: by its table, or by its optimizers, algorithm and aggregator."""
        if CANDIDATE in self.point:
            return self.point[CANDIDATE]
        parts = [f"{self._named('client')} clients", f"{self._named('server')} server"]
        for table in settings.ROUND_TABLES:
            is_default = self._named(table) == settings.NAMING_TABLES[table].default_name
            if f"{table}.name" in self.point or not is_default:
                parts.append(self._named(table))
        return ", ".join(parts)

    def _named(self, table: str) -> str:
        layout = settings.NAMING_TABLES[table]
        name = self.setting(table, layout.name_key) or layout.default_name
        is_compared = layout.prefix + layout.name_key in self.point
        return names.with_module(name) if is_compared else names.short(name)

    def averaged(self, window: int) -> "Outcome":
        """Returns a copy in which a seed's score is the mean of its last `window` evaluations."""
        curves = self.curves[: len(self.scores)]
        for seed, kept in enumerate(self.kept_rounds[: len(curves)]):
            curves[seed] = [point for point in curves[seed] if point[0] <= kept]
        scores = [statistics.fmean(value for _, value in curve[-window:]) for curve in curves]
        return dataclasses.replace(self, scores=scores)

    def setting(self, role: str, keyword: str) -> Any:
        """Returns an optimizer keyword's value or, for a schedule, its highest value."""
        value = self.experiment.get(role, {}).get(keyword)
        return (
            value.get("value", max(value.get("values", [0])))
            if isinstance(value, Mapping)
            else value
        )

    def test_scores(self, metric: Metric) -> list[float]:
        """Returns the test figure of each seed for a metric such as `validation_accuracy`."""
        return [test[metric.on_test] for test in self.tests if metric.on_test in test]

    def baseline(self) -> dict[str, float]:
        """Returns the trivial predictor's figures, as means over the seeds."""
        return _means(self.baselines)

    def against_baseline(self, metric: Metric) -> str | None:
        """Returns a warning, if it does not beat the trivial predictor."""
        figures = _means(self.tests)
        if self.score is not None:
            figures.setdefault(metric.name, self.score)
        directions = dict.fromkeys((metric.name, metric.on_test), metric.higher_is_better)
        return verdicts.against_baseline(figures, self.baseline(), directions)

    def settings_text(self) -> str:
        """Lists the swept values, without the names that `optimizers` shows."""
        return ", ".join(
            f"{key} = {show(value)}"
            for key, value in self.point.items()
            if key not in (CANDIDATE, *settings.METHOD_KEYS)
        )


def _means(by_seed: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for figures in by_seed for name in figures)
    return {n: statistics.fmean(one[n] for one in by_seed if n in one) for n in names}


def ranked(outcomes: Iterable[Outcome], metric: Metric) -> list[Outcome]:
    """Returns the completed outcomes, best first. Of equals, the earlier comes first."""
    sign = -1 if metric.higher_is_better else 1
    completed = [outcome for outcome in outcomes if outcome.score is not None]
    return sorted(completed, key=lambda outcome: sign * statistics.fmean(outcome.scores))


def winners(outcomes: Iterable[Outcome], metric: Metric) -> list[Outcome]:
    """Returns the best outcome of each pair of optimizers, best first."""
    best: dict[str, Outcome] = {}
    for outcome in ranked(outcomes, metric):
        best.setdefault(outcome.optimizers, outcome)
    return list(best.values())


def spread(values: Sequence[float]) -> float | None:
    """Returns the sample standard deviation, if there is one."""
    return statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else None


def mean_and_spread(values: Sequence[float]) -> str:
    """Formats figures from several seeds."""
    if not values:
        return ""
    deviation = spread(values)
    mean = statistics.fmean(values)
    digits = ".4f" if 0.01 <= abs(mean) < 100 else ".4g"
    return f"{mean:{digits}}" + ("" if deviation is None else f" +/- {deviation:{digits}}")


def chance_margin(one: Outcome, other: Outcome) -> float | None:
    """Returns the largest difference that a t-test at 95% puts down to the seeds.

    A seed gives both the same data and cohorts, so the test is paired wherever it can be.
    """
    counts = len(one.scores), len(other.scores)
    if min(counts) < 2:
        return None
    from scipy import special  # Slow to import, and needed with several seeds only.

    samples = [one.scores, other.scores]
    if counts[0] == counts[1]:
        samples = [[a - b for a, b in zip(*samples, strict=True)]]
    noise = math.hypot(*((spread(sample) or 0) / math.sqrt(len(sample)) for sample in samples))
    return noise * float(special.stdtrit(sum(len(sample) - 1 for sample in samples), 0.975))


def confidence(outcomes: Sequence[Outcome], metric: Metric) -> str:
    """Says how sure the best one's lead is, over the next optimizer or else the runner-up."""
    rivals = winners(outcomes, metric)
    rivals = rivals if len(rivals) > 1 else ranked(outcomes, metric)
    if len(rivals) < 2:
        return "Nothing else completed, so there is nothing to compare it with."
    best, second = rivals[:2]
    rival = second.optimizers if second.optimizers != best.optimizers else "the runner-up"
    lead = abs(statistics.fmean(best.scores) - statistics.fmean(second.scores))
    start = f"It leads {rival} by {lead:.4g}" if lead else f"It ties with {rival}"
    if (margin := chance_margin(best, second)) is None:
        return f"{start}. One seed cannot tell that from chance: use 3 or more."
    verdict = "a clear lead" if lead > margin else "too close to call"
    return f"{start}, and chance between seeds explains up to {margin:.2g} (95%): {verdict}."
