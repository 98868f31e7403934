"""The outcome of a trial or of a group of runs, and how outcomes are ranked."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from federated_opt.core.auto_names import RATE_COLUMNS, is_auto
from federated_opt.experiment import names, settings
from federated_opt.experiment.metric_names import Directions, Metric
from federated_opt.sweep.planning.dimensions import CANDIDATE, Point

Curve: TypeAlias = Sequence[Sequence[float]]  # `[round, metric]` for each evaluation.

_MOST_RATES = 200  # That a seed keeps of each role.


class SeedResult(NamedTuple):
    """What one seed gave. Under `patience`, the curves of two seeds may differ in length.

    Attributes:
        traffic: The bytes sent both ways by each point of the curve, if that is known.
        score: The final value of the metric that ranks it, if it got that far.
        test: The final test figures.
        trivial: The trivial predictor's figures.
        kept_round: The round of the best weights, if those are kept and not the last.
        rows: A hash of the rows that it was ranked on.
        partition: A hash of who holds which training rows.
        shifts: How far its score moves without each group of those rows, if that was measured.
        loss: Its final validation loss, which decides between equal scores.
        fair_score: With the best weights, its score where other rows have chosen the round.
        rates: By role, a rate that is "auto" in some of the rounds.
    """

    seed: int
    curve: Curve = ()
    traffic: Sequence[int] = ()
    score: float | None = None
    test: Mapping[str, float] = {}
    trivial: Mapping[str, float] = {}
    kept_round: int | None = None
    rows: str | None = None
    partition: str | None = None
    shifts: Sequence[float | None] = ()
    loss: float | None = None
    fair_score: float | None = None
    rates: Mapping[str, Curve] = {}

    @property
    def is_flattered(self) -> bool:
        """Whether its only score is from the rows that chose its round."""
        return self.kept_round is not None and self.fair_score is None

    @classmethod
    def of_history(cls, seed: int, history: Sequence[Mapping], metric: str) -> "SeedResult":
        """Returns the curve, the traffic and the rates that the rows of a run's rounds show."""
        curve, traffic, sent = [], [], 0.0
        for row in history:
            sent += row.get("bytes_up", math.nan) + row.get("bytes_down", math.nan)
            if metric in row:
                curve.append([int(row["round"]), row[metric]])
                traffic.append(sent)
        some = history[:: 1 + len(history) // _MOST_RATES]
        rates = {
            role: own
            for role, column in RATE_COLUMNS.items()
            if (own := [[int(r["round"]), r[column]] for r in some if r.get(column, 0) > 0])
        }
        return cls(seed, curve, [] if math.isnan(sent) else list(map(int, traffic)), rates=rates)

    def averaged(self, window: int) -> "SeedResult":
        """Scores it by the mean of `window` evaluations, which end at the weights that it keeps."""
        if self.score is None:
            return self
        values = [value for number, value in self.curve if number <= (self.kept_round or number)]
        return self._replace(score=statistics.fmean(values[-window:]))


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One setting over its seeds.

    Attributes:
        experiment: Every setting, for the first seed.
        name: The trial's number, or the run's folder.
        point: The values of the swept keys.
        status: "completed", "diverged", "pruned" or "failed".
        reason: Why it is not completed.
        rounds: The rounds that it trained, over all seeds.
        dropped_clients: The updates that were dropped as not finite, over all rounds and seeds.
        privacy: What one run spends, if its aggregator accounts for that.
        metric: For a pipeline, the name of the figure that scores it.
        directions: Which way is better for its model's metrics.
        content: For a run, a hash of its data that no seed changes, if its folder has one.
        hparam_changes: For a run, what `set_hparams` changed on the way.
    """

    experiment: dict[str, Any]
    seeds: Sequence[SeedResult] = ()
    name: str = ""
    point: Point = dataclasses.field(default_factory=dict)
    status: str = "completed"
    reason: str = ""
    rounds: int = 0
    dropped_clients: int = 0
    privacy: dict[str, Any] | None = None
    metric: str | None = None
    directions: Directions = dataclasses.field(default_factory=dict)
    content: str | None = None
    hparam_changes: Sequence[Mapping[str, Any]] = ()

    @property
    def scores(self) -> list[float]:
        """The score of each seed that has one."""
        return [seed.score for seed in self.seeds if seed.score is not None]

    @functools.cached_property
    def score(self) -> float | None:
        """The mean over seeds, for a completed trial."""
        return statistics.fmean(self.scores) if self.status == "completed" else None

    @property
    def scored(self) -> float:
        """That mean, where it is known to exist."""
        assert self.score is not None
        return self.score

    @property
    def trivial(self) -> dict[str, float]:
        """The trivial predictor's figures, as means over the seeds."""
        return means([seed.trivial for seed in self.seeds])

    @property
    def sends(self) -> bool:
        """Whether it is known to have sent something, and how much by each evaluation."""
        return all(seed.traffic and seed.traffic[-1] for seed in self.seeds)

    @property
    def auto_roles(self) -> list[str]:
        """The roles in which the rate sets itself."""
        values = self.setting("client", "learning_rate"), self.setting("server", "optimizer")
        return [role for role, value in zip(RATE_COLUMNS, values, strict=True) if is_auto(value)]

    @property
    def is_of_a_pipeline(self) -> bool:
        """Whether the user's own loop trained it."""
        return "sweep" in self.experiment

    @functools.cached_property
    def candidate(self) -> str:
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

    def setting(self, role: str, keyword: str) -> Any:
        """Returns an optimizer keyword's value or, for a schedule, its highest value."""
        value = self.experiment.get(role, {}).get(keyword)
        if isinstance(value, Mapping):
            return value.get("value", max(value.get("values", [0])))
        return value

    def test_scores(self, column: str) -> list[float]:
        """Returns each seed's figure in a column such as `test_accuracy`, if all completed."""
        found = [seed.test[column] for seed in self.seeds if column in seed.test]
        return found if self.status == "completed" else []

    def averaged(self, window: int) -> "Outcome":
        """Returns a copy in which a seed's score is the mean of its last `window` evaluations."""
        return dataclasses.replace(self, seeds=[seed.averaged(window) for seed in self.seeds])

    def fairly_scored(self) -> "Outcome":
        """Returns a copy with the scores that no choice of a round has flattered, where known."""
        seeds = [s if s.fair_score is None else s._replace(score=s.fair_score) for s in self.seeds]
        return dataclasses.replace(self, seeds=seeds)

    def first(self, count: int) -> "Outcome":
        """Returns the outcome of its first seeds, which must have completed."""
        seeds = self.seeds[:count]
        rounds = sum(int(seed.curve[-1][0]) for seed in seeds)
        return dataclasses.replace(self, seeds=seeds, rounds=rounds, status="completed", reason="")


def joined(parts: Sequence[Outcome]) -> Outcome:
    """Returns one outcome for several that differ only in their seeds."""
    worst = next((part for part in parts if part.status != "completed"), parts[0])
    # Another seed may deal out other clients, for which no epsilon holds.
    least_private = next((part for part in parts if "reason" in (part.privacy or {})), parts[0])
    return dataclasses.replace(
        parts[0],
        seeds=[seed for part in parts for seed in part.seeds],
        status=worst.status,
        reason=worst.reason,
        rounds=sum(part.rounds for part in parts),
        dropped_clients=sum(part.dropped_clients for part in parts),
        privacy=least_private.privacy,
    )


def dropped_in(history: Sequence[Mapping]) -> int:
    """Counts the updates that a run lost. Absent clients were planned, and do not count."""
    return int(sum(row.get("dropped_clients", 0) - row.get("absent_clients", 0) for row in history))


def metric_shown(finished: Iterable[Outcome]) -> str:
    """Returns the metric of a pipeline that was told of none, which its first figures show."""
    return next((outcome.metric for outcome in finished if outcome.metric), "validation_loss")


def ranked(outcomes: Iterable[Outcome], metric: Metric) -> list[Outcome]:
    """Returns the completed outcomes, best first.

    On few rows many trials have the same accuracy or F1. Of those, the one with the lower loss
    comes first if all have the same model, and else the earlier.
    """
    completed = [outcome for outcome in outcomes if outcome.score is not None]
    models = [one.experiment.get("model") for one in completed]
    if all(model == models[0] for model in models):
        completed.sort(key=lambda one: sum(seed.loss or 0 for seed in one.seeds))
    return sorted(completed, key=lambda outcome: metric.sign * outcome.scored)


def means(by_seed: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns the mean of each figure, over the seeds that have it."""
    columns = dict.fromkeys(name for figures in by_seed for name in figures)
    return {n: statistics.fmean(one[n] for one in by_seed if n in one) for n in columns}


def spread(values: Sequence[float]) -> float | None:
    """Returns the sample standard deviation, if there is one."""
    return statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else None
