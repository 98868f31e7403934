"""The ranking of a sweep, as the terminal and the report show it."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from federated_opt.sweep import dimensions, outcomes
from federated_opt.sweep.outcomes import Outcome


def rows(
    finished: Sequence[Outcome], metric: str, most: int, all_tests: bool = False
) -> list[dict[str, str]]:
    """Returns the `most` best outcomes, and each optimizer's best with its test figure."""
    winners = {winner.name for winner in outcomes.winners(finished, metric)}
    return [
        {
            "rank": str(rank),
            "name": outcome.name,
            "optimizers": outcome.optimizers,
            "score": outcomes.mean_and_spread(outcome.scores),
            "test": outcomes.mean_and_spread(
                outcome.test_scores(metric) if all_tests or outcome.name in winners else []
            ),
            "settings": outcome.settings_text(),
        }
        for rank, outcome in enumerate(outcomes.ranked(finished, metric), 1)
        if rank <= most or outcome.name in winners
    ]


def tally(finished: Sequence[Outcome]) -> str:
    """Counts the outcomes by status."""
    counts = collections.Counter(outcome.status for outcome in finished)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def edge_warnings(
    finished: Sequence[Outcome], metric: str, spaces: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Returns a sentence for each winning value that is at the end of its range.

    Args:
        finished: The trials.
        metric: What ranks them.
        spaces: For each arm, its optimizer names under "fixed" and its entries under "space".
    """
    sentences = []
    for winner in outcomes.winners(finished, metric):
        arm = next(arm for arm in spaces if arm["fixed"].items() <= winner.point.items())
        for name, entry in arm["space"].items():
            if side := dimensions.parse(name, entry).edge(value := winner.point[name]):
                sentences.append(
                    f"For {winner.optimizers}, the best {name} ({dimensions.show(value)}) is on "
                    "the "
                    f"{side} edge of its range; widen the range."
                )
    return sentences


def text(finished: Sequence[Outcome], metric: str, warnings: Sequence[str]) -> str:
    """Returns the summary with which `fedopt sweep` ends."""
    lines = [f"Trials: {tally(finished)}."]
    for failed in [outcome for outcome in finished if outcome.status == "failed"][:1]:
        lines.append(f"Trial {failed.name} failed: {failed.reason}")
    table = [list(row.values()) for row in rows(finished, metric, most=10)]
    if not table:
        return "\n".join([*lines, "No trial completed; trials.csv gives the reasons."])
    table.insert(0, ["rank", "trial", "optimizers", metric, "test", "settings"])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines.append(f"Best: trial {table[1][1]}. {outcomes.confidence(finished, metric)}")
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])
