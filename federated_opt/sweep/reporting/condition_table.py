"""The table of methods by conditions."""

from collections.abc import Iterator
from typing import NamedTuple

from federated_opt.experiment import names
from federated_opt.sweep.planning.dimensions import CANDIDATE
from federated_opt.sweep.reporting import text_tables
from federated_opt.sweep.results import labels
from federated_opt.sweep.results.outcomes import Outcome
from federated_opt.sweep.results.ranking import Ranking
from federated_opt.sweep.results.standings import Standings


class Cell(NamedTuple):
    """A mean with its deviation, or why there is none."""

    text: str
    verdict: str = ""


class Method(NamedTuple):
    """One candidate, with its result under each condition where it has one."""

    number: int
    label: str
    results: list[Outcome | None]


class Block(NamedTuple):
    """One figure, with a row of cells for each method's label."""

    figure: str
    rows: list[tuple[str, list[Cell]]]


def methods(standings: Standings) -> list[Method]:
    """Returns the candidates in the order in which they were given."""
    by_number = [{entry.number: entry for entry in r.entries} for r in standings.rankings]
    found: list[Method] = []
    for number in sorted(set().union(*by_number)):
        entries = [one.get(number) for one in by_number]
        # A tuned momentum makes FedAvgM of FedAvg, and may do so under some conditions only.
        own = [labels.method(e.result or e.trials[0]) for e in entries if e]
        fixed = next(e.record["fixed"] for e in entries if e)
        results = [entry.result or entry.trials[-1] if entry else None for entry in entries]
        label = " / ".join(sorted(set(own)))
        if CANDIDATE not in fixed and any(label == other.label for other in found):
            label += f" ({', '.join(map(names.with_module, fixed.values()))})"
        found.append(Method(number, label, results))
    return found


def blocks(standings: Standings) -> Iterator[Block]:
    """Yields the validation figures with their verdicts, and then any test figures."""
    metric, listed = standings.metric, methods(standings)
    for figure in (metric.name, metric.on_test):
        rows = []
        for _, label, results in listed:
            pairs = zip(standings.rankings, results, strict=True)
            rows.append((label, [_cell(figure, ranking, result) for ranking, result in pairs]))
        if any(cell.text for _, cells in rows for cell in cells):
            yield Block(figure.replace("_", " "), rows)


def caveats(standings: Standings) -> list[str]:
    """Names what differs between the candidates under any condition."""
    return [
        f"{'No verdict under' if ranking.differences else 'Under'} {ranking.title}: {text}."
        for ranking in standings.rankings
        if (text := text_tables.differences(ranking))
    ]


def _cell(figure: str, ranking: Ranking, result: Outcome | None) -> Cell:
    is_ranked = figure == ranking.metric.name
    if result is None:
        return Cell("not run" * is_ranked)
    verdict = ranking.verdict(result) if is_ranked and len(ranking.results) > 1 else ""
    return Cell(text_tables.figures(result, ranking).get(figure, ""), verdict)
