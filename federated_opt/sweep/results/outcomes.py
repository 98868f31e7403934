"""The outcome of a trial or of a group of runs, and how outcomes are ranked."""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from federated_opt.experiment import metric_names, names, settings, verdicts
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.planning.dimensions import CANDIDATE, show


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
        rounds: The rounds that it trained, over all seeds.
        traffic: Per seed, the bytes sent both ways by each point of its curve, if that is known.
        rows: Per seed, a hash of the rows that it was ranked on.
        seeds: Its seeds, unless they count up from the experiment's.
        metric: For a pipeline, the name of the figure in `scores`.
        directions: Which way is better for its model's metrics.
        dropped_clients: The updates that were dropped as not finite, over all rounds and seeds.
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
    rounds: int | None = None
    traffic: list[list[int]] = dataclasses.field(default_factory=list)
    rows: list[str] = dataclasses.field(default_factory=list)
    seeds: list[int] = dataclasses.field(default_factory=list)
    metric: str | None = None
    directions: dict[str, bool | None] = dataclasses.field(default_factory=dict)
    dropped_clients: int | None = None

    @property
    def rounds_trained(self) -> int:
        """`rounds` or, for a trial from before that was recorded, what its curves show."""
        if self.rounds is not None:
            return self.rounds
        if failed_in := re.match(r"round (\d+)", self.reason):
            return int(sum(curve[-1][0] for curve in self.curves[:-1]) + int(failed_in[1]))
        return int(sum(curve[-1][0] for curve in self.curves if curve))

    @property
    def seed_numbers(self) -> list[int]:
        """The seed of each curve and score."""
        first, count = self.experiment.get("seed", 0), max(len(self.curves), len(self.scores))
        return self.seeds or [(first + repeat) % 2**31 for repeat in range(count)]

    @property
    def sends(self) -> bool:
        """Whether it is known to have sent something, and how much by each evaluation."""
        is_known = bool(self.traffic) and list(map(len, self.traffic)) == list(
            map(len, self.curves)
        )
        return is_known and all(sent and sent[-1] for sent in self.traffic)

    @property
    def is_of_a_pipeline(self) -> bool:
        """Whether the user's own loop trained it."""
        return "sweep" in self.experiment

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
        """Tells the candidates apart: by their tables, or by the names that they train with."""
        if CANDIDATE in self.point:
            return self.point[CANDIDATE]
        parts = [f"{self.named('client')} clients", f"{self.named('server')} server"]
        for table in settings.ROUND_TABLES:
            is_default = self.named(table) == settings.NAMING_TABLES[table].default_name
            if f"{table}.name" in self.point or not is_default:
                parts.append(self.named(table))
        return ", ".join(parts)

    def named(self, table: str) -> str:
        """Returns the name in one of `settings.NAMING_TABLES`."""
        layout = settings.NAMING_TABLES[table]
        name = self.setting(table, layout.name_key) or layout.default_name
        is_compared = layout.prefix + layout.name_key in self.point
        return names.with_module(name) if is_compared else names.short(name)

    def count_dropped(self, row: Mapping[str, Any]) -> None:
        """Adds the updates that a round lost. Absent clients were planned, and do not count."""
        dropped, absent = (int(row.get(f"{kind}_clients") or 0) for kind in ("dropped", "absent"))
        self.dropped_clients = (self.dropped_clients or 0) + dropped - absent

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

    def against_trivial(self, metric: Metric) -> str | None:
        """Returns a warning, if it does not beat the trivial predictor."""
        figures = _means(self.tests)
        if self.score is not None:
            figures.setdefault(metric.name, self.score)
        directions = metric_names.as_recorded(self.experiment, self.directions)
        directions[metric.name.partition("_")[2]] = metric.higher_is_better
        return verdicts.against_trivial(figures, self.baseline(), directions)

    def settings_text(self) -> str:
        """Lists the swept values, without the names that `optimizers` shows."""
        return ", ".join(
            f"{key} = {show(value)}"
            for key, value in self.point.items()
            if key not in (CANDIDATE, *settings.METHOD_KEYS)
        )


def metric_shown(finished: Iterable[Outcome]) -> str:
    """Returns the metric of a pipeline that was told of none, which its first figures show."""
    return next((outcome.metric for outcome in finished if outcome.metric), "validation_loss")


def _means(by_seed: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for figures in by_seed for name in figures)
    return {n: statistics.fmean(one[n] for one in by_seed if n in one) for n in names}


def ranked(outcomes: Iterable[Outcome], metric: Metric) -> list[Outcome]:
    """Returns the completed outcomes, best first. Of equals, the earlier comes first."""
    completed = [outcome for outcome in outcomes if outcome.score is not None]
    return sorted(completed, key=lambda outcome: metric.sign * statistics.fmean(outcome.scores))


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
