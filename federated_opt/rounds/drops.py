"""Follows the clients whose updates are dropped, so that losing one never passes for success."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from federated_opt.core.errors import listing

_OFTEN = 3  # Rounds. One unlucky batch or cohort is no failure.
_MOST_NAMES = 5

Rows = Sequence[Mapping[str, Any]]


class Drops(NamedTuple):
    """One client's rounds, from the first in which it was dropped.

    Attributes:
        streak: How many of its latest rounds in a row it was dropped in.
    """

    rounds: int = 0
    dropped: int = 0
    streak: int = 0


def after_round(
    drops: Mapping[int, Drops], clients: Sequence[int], reported: Iterable[float]
) -> Mapping[int, Drops]:
    """Returns the drops by client, with those of one more round."""
    changed = {}
    for client, did_report in zip(clients, reported, strict=True):
        if client in drops or not did_report:
            rounds, dropped, streak = drops.get(client, Drops())
            own = (dropped, 0) if did_report else (dropped + 1, streak + 1)
            changed[client] = Drops(rounds + 1, *own)
    return {**drops, **changed} if changed else drops


def lost_clients(drops: Mapping[int, Drops], rows: Rows) -> list[int]:
    """Returns the clients whose data a run has, in the end, failed to learn from."""

    def is_lost(own: Drops) -> bool:
        never_recovered = own.dropped == own.rounds >= min(2, len(rows))
        is_mostly_dropped = own.dropped >= max(_OFTEN, own.rounds / 2)
        return never_recovered or is_mostly_dropped or own.streak >= _OFTEN

    if lost := [client for client, own in drops.items() if is_lost(own)]:
        return sorted(lost)
    # In a large population, few clients are chosen twice.
    if sum(_dropped(row) > 0 for row in rows) >= max(_OFTEN, len(rows) / 2):
        return sorted(client for client, own in drops.items() if own.streak)
    return []


def describe(names: Sequence[str]) -> str | None:
    """Returns the reason for which a run that lost these clients, if any, is no success."""
    if not names:
        return None
    whose = "client" if len(names) == 1 else f"{len(names):,} clients:"
    return (
        f"updates were NaN or infinite in round after round, and were dropped, for {whose} "
        f"{listing(names, _MOST_NAMES)}"
    )


def has_lost_everyone(rows: Rows, cohort_size: int, population: int, rounds: int) -> bool:
    """Returns whether the latest of these rounds show that no client can report any more."""

    def trained(row: Mapping[str, Any]) -> int:
        return row.get("clients", cohort_size) - row.get("absent_clients", 0)

    patience = 1 if trained(rows[-1]) == population else min(_OFTEN, rounds)
    # A round in which no client trained says nothing either way.
    recent = list(itertools.islice(filter(trained, reversed(rows)), patience))
    return len(recent) == patience and all(_dropped(row) == trained(row) for row in recent)


def _dropped(row: Mapping[str, Any]) -> int:
    """Leaves out the clients that `cohort.drop_rate` kept away."""
    return row["dropped_clients"] - row.get("absent_clients", 0)
