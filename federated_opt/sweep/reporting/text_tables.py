"""The ranking of a sweep, as the terminal and the report show it."""

import collections
import statistics
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from federated_opt.experiment import metric_names
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.results import labels, outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking


def trial_table(ranking: Ranking, most: int) -> list[dict[str, str]]:
    """Returns a sweep's `most` best trials. Only a sole winner shows its test figure."""
    tested = () if has_finalist_table(ranking) else ranking.winners
    rows = []
    for rank, outcome in enumerate(outcomes.ranked(ranking.trials, ranking.metric)[:most], 1):
        row = {"rank": str(rank), **figures(outcome, ranking, outcome.name in tested)}
        rows.append({**row, "settings": labels.point(outcome)})
    return _without_empty_columns(rows)


def has_finalist_table(ranking: Ranking) -> bool:
    """Returns whether a sweep's winners have more to show than the table of trials does."""
    is_judged = ranking.is_confirmed or ranking.target is not None
    return len(ranking.winners) > (0 if is_judged or not ranking.is_sweep else 1)


def finalist_table(ranking: Ranking) -> list[dict[str, str]]:
    """Returns each candidate's best trial, against the best of all and against the target."""
    rows = []
    for finalist in ranking.finalists:
        row = figures(finalist, ranking)
        row["gap (95% interval)"] = str(ranking.gap(finalist) or "")
        row["verdict"] = ranking.verdict(finalist) if len(ranking.finalists) > 1 else ""
        if ranking.target is not None:
            rounds, sent = ranking.cost_of_target(finalist)
            row[f"rounds to {ranking.target:g}"] = str(rounds or "never")
            row["bytes by then"] = "" if sent is None else tqdm.format_sizeof(sent, "B")
            for role in ranking.roles_with_swept_rate:
                ends = dict.fromkeys(ranking.good_rates(finalist, role) or ["none"])
                row[f"good {role} rates"] = " to ".join(map(dimensions.show, ends))
        rows.append({**row, "settings": labels.point(finalist)})
    return _without_empty_columns(rows)


def finalist_title(ranking: Ranking) -> str:
    """Says what the finalists' figures are."""
    return "Each candidate's best trial" + (", on fresh seeds" if ranking.is_confirmed else "")


def figures(outcome: Outcome, ranking: Ranking, shows_test: bool = True) -> dict[str, str]:
    """Returns the columns that both tables have."""
    metric, tests = (
        ranking.metric,
        (ranking.metric.on_test, metric_names.GLOBAL + ranking.metric.on_test),
    )
    on_test = {n: _mean_and_spread(outcome.test_scores(n)) if shows_test else "" for n in tests}
    return {
        "trial" if ranking.is_sweep else "run": outcome.name,
        "method": labels.method(outcome),
        metric.name: outcome.status if outcome.score is None else _mean_and_spread(outcome.scores),
        **{name: text for name, text in on_test.items() if name != metric.name},
        "dropped_clients": str(outcome.dropped_clients or ""),
    }


def _mean_and_spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    mean, deviation = statistics.fmean(values), outcomes.spread(values)
    digits = ".4f" if 0.01 <= abs(mean) < 100 else ".4g"
    return f"{mean:{digits}}" + ("" if deviation is None else f" +/- {deviation:{digits}}")


def _without_empty_columns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    return [{k: v for k, v in row.items() if any(other[k] for other in rows)} for row in rows]


def tally(finished: Sequence[Outcome]) -> str:
    """Counts the outcomes by status."""
    counts = collections.Counter(outcome.status for outcome in finished)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def trivial_figures(ranking: Ranking) -> dict[str, str]:
    """Returns the trivial predictor's figures in the ranking's metric, on the best one's data."""
    trivial, metric = ranking.best.trivial if ranking.best else {}, ranking.metric
    return {
        n: _mean_and_spread([trivial[n]]) for n in (metric.name, metric.on_test) if n in trivial
    }


def text(ranking: Ranking, warnings: Sequence[str]) -> str:
    """Returns the summary with which `fedopt sweep` ends."""
    lines = [f"Trials: {tally(ranking.trials)}."]
    for failed in [trial for trial in ranking.trials if trial.status == "failed"][:1]:
        lines.append(f"Trial {failed.name} failed: {failed.reason}")
    # A trial that lost clients may have the best figures, so the summary says why it cannot win.
    lossy = [t for t in ranking.trials if t.status == "diverged" and t.dropped_clients]
    for trial in sorted(lossy, key=lambda trial: -trial.dropped_clients)[:3]:
        count = f"{trial.dropped_clients:,} dropped client update(s)"
        lines.append(f"Trial {trial.name} diverged, with {count}: {trial.reason}")
    if ranking.best is None:
        return "\n".join([*lines, "No trial completed; trials.csv gives the reasons."])
    if ranking.window > 1:
        lines[0] += f" Validation figures average the last {ranking.window} evaluations."
    lines += _aligned(trial_table(ranking, most=10))
    if has_finalist_table(ranking):
        lines += ["", f"{finalist_title(ranking)}:", *_aligned(finalist_table(ranking))]
    if trivial := [f"{name} {figure}" for name, figure in trivial_figures(ranking).items()]:
        lines.append(f"The trivial predictor has {' and '.join(trivial)}.")
    lines.append(
        f"Best: trial {ranking.best.name}, {labels.method(ranking.best)}. {ranking.confidence()}"
    )
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])


def _aligned(rows: Sequence[Mapping[str, str]]) -> list[str]:
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
