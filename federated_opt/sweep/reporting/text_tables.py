"""The ranking of a sweep, as the terminal and the report show it."""

import collections
import statistics
from collections.abc import Sequence

from tqdm import tqdm

from federated_opt.experiment import metric_names
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.results import labels, outcomes
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking

_EFFORT_KEYS = ("rounds", "clients_per_round")


def trial_table(ranking: Ranking, most: int) -> list[dict[str, str]]:
    """Returns a sweep's `most` best trials. Only a sole winner shows its test figure."""
    tested = () if has_result_table(ranking) else [result.name for result in ranking.results]
    rows = []
    for rank, outcome in enumerate(outcomes.ranked(ranking.trials, ranking.metric)[:most], 1):
        row = {"rank": str(rank), **figures(outcome, ranking, outcome.name in tested)}
        rows.append({**row, "settings": labels.point(outcome, ranking.condition)})
    return _without_empty_columns(rows)


def has_result_table(ranking: Ranking) -> bool:
    """Returns whether a sweep's winners have more to show than the table of trials does."""
    is_judged = ranking.is_confirmed or ranking.target is not None or ranking.condition
    return bool(ranking.results and (is_judged or not ranking.is_sweep or ranking.entries[1:]))


def result_table(ranking: Ranking) -> list[dict[str, str]]:
    """Returns each candidate's winner, against the leader, its defaults and the target."""
    rows, unlike = [], _unlike(ranking)
    for result in ranking.results:
        row, gap = figures(result, ranking), ranking.gap(result)
        default = ranking.entry(result).default
        row["differs in"] = unlike.get(result.name, "")
        row["gap (95% interval)"] = str(gap or "")
        row["verdict"] = ranking.verdict(result) if len(ranking.results) > 1 else ""
        row["largest doubt"] = gap.doubt if gap and gap.interval and not gap.is_clear else ""
        row["untuned"] = "" if default is None else _mean_or_status(default)
        if ranking.target is not None:
            rounds, sent = ranking.cost_of_target(result)
            row[f"rounds to {ranking.target:g}"] = str(rounds or "never")
            row["bytes by then"] = "" if sent is None else tqdm.format_sizeof(sent, "B")
            for role in ranking.roles_with_swept_rate:
                ends = dict.fromkeys(ranking.good_rates(result, role) or ["none"])
                row[f"good {role} rates"] = " to ".join(map(dimensions.show, ends))
        rows.append({**row, "settings": labels.point(result, ranking.condition)})
    for trial in ranking.without_result:
        cells = {"method": labels.method(trial), ranking.metric.name: trial.status}
        rows.append({**dict.fromkeys(rows[0], ""), **cells})
    return _without_empty_columns(rows)


def result_title(ranking: Ranking) -> str:
    """Says what those figures are."""
    return "Each candidate's best trial" + (", on fresh seeds" if ranking.is_confirmed else "")


def differences(ranking: Ranking) -> str:
    """Says what each result was given, where that is not the same."""
    unlike = _unlike(ranking)
    described = (result for result in ranking.results if result.name in unlike)
    return "; ".join(f"{ranking.label(result)} has {unlike[result.name]}" for result in described)


def _unlike(ranking: Ranking) -> dict[str, str]:
    """Adds to the differences those in effort, which a verdict allows but a reader must know."""
    results = ranking.results
    federated = [result.experiment for result in results if labels.is_federated(result)]
    keys = [key for key in _EFFORT_KEYS if len({tables.get(key) for tables in federated}) > 1]
    parts = {
        r.name: [ranking.differences.get(r.name), *(f"{k} = {r.experiment[k]}" for k in keys)]
        for r in results
    }
    return {name: ", ".join(filter(None, own)) for name, own in parts.items() if any(own)}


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


def _mean_or_status(outcome: Outcome) -> str:
    return outcome.status if outcome.score is None else _mean_and_spread([outcome.score])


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


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Returns the lines of a table for a terminal."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
