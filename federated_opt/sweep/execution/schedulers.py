"""The two ways to decide whose trial is next, and on which earlier trials it is chosen.

Each is a generator of turns with their points. It takes the point of every trial that the folder
holds, the finished trials as they come in, and a function that chooses a point.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.dimensions import MAX_TRIALS, Point, identity
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results.outcomes import Outcome

# With fewer trials to spend, each has to know the result of the one before.
_TRIALS_FOR_EACH_AT_ONCE = 20
_FAILURES_IN_A_ROW = 3  # Then the fault is hardly in the swept values.


class Turn(NamedTuple):
    """A trial whose point is to be chosen.

    Attributes:
        evidence: The candidate's finished trials that it may learn from.
        tried: The points of all the candidate's earlier trials, where they take turns.
        spent: What the evidence has cost, in whole trials.
    """

    number: int
    candidate: Candidate
    evidence: Sequence[Outcome]
    tried: Sequence[Point] = ()
    spent: float = 0


_Choose = Callable[[Turn], Point | None]
_Upcoming = Iterator[tuple[Turn, Point] | None]


def in_order(
    plan: Plan, stored: Mapping[int, Point], finished: Mapping[int, Outcome], choose: _Choose
) -> _Upcoming:
    """For a fixed number of trials, which never wait: they learn from what has finished."""
    is_grid, earlier = plan.settings.sampler == "grid", dict[int, list[int]]()
    order = _grid(plan, stored) if is_grid else itertools.cycle((c, {}) for c in plan.candidates)
    for number, (candidate, point) in zip(range(plan.size), order, strict=False):
        own = earlier.setdefault(id(candidate), [])
        if number not in finished:
            evidence = [finished[n] for n in own if n in finished] if plan.is_adaptive else []
            turn = Turn(number, candidate, evidence)
            yield turn, point if is_grid else choose(turn) or {}
        own.append(number)


def _grid(plan: Plan, stored: Mapping[int, Point]) -> Iterator[tuple[Candidate, Point]]:
    """Alternates between the candidates. In a grid that has grown, trials keep their numbers."""
    columns = [zip(itertools.repeat(candidate), candidate.grid()) for candidate in plan.candidates]
    cells = filter(None, itertools.chain(*itertools.zip_longest(*columns)))
    new = {identity({**candidate.fixed, **point}): (candidate, point) for candidate, point in cells}
    kept = {number: new.pop(identity(point)) for number, point in stored.items()}
    others = iter(new.values())
    return (kept.get(number) or next(others) for number in range(plan.size))


def in_turns(
    plan: Plan, stored: Mapping[int, Point], finished: Mapping[int, Outcome], choose: _Choose
) -> _Upcoming:
    """For a budget, in an order that no timing can change.

    The candidate with the fewest trials is next. While it waits for its evidence, so do the others,
    and `None` is yielded.
    """
    allowances, number = [Allowance(plan, candidate) for candidate in plan.candidates], 0
    unspent = list(allowances)
    while unspent and number < MAX_TRIALS:
        owners = [a for a in allowances if number in stored and a.candidate.has(stored[number])]
        if owners and number in finished:
            owners[0].points[number] = stored[number]
            number += 1
            continue
        allowance = min([a for a in owners if a in unspent] or unspent, key=lambda a: len(a.points))
        turn = yield from allowance.wait_for_turn(number, finished)
        if turn is None or (point := choose(turn)) is None:
            unspent.remove(allowance)
            continue
        allowance.points[number] = point
        number += 1
        yield turn, point


class Allowance:
    """One candidate's equal part of `sweep.budget`, or else of `sweep.trials`.

    Attributes:
        points: Those of its trials so far, by their numbers.
        at_once: How many of its trials may run side by side.
    """

    def __init__(self, plan: Plan, candidate: Candidate) -> None:
        self._cost, self._budget = plan.cost_of_a_trial(candidate), plan.settings.budget
        self._rounds = (self._budget or plan.size * self._cost) // len(plan.candidates)
        self.candidate, self.points = candidate, dict[int, Point]()
        self.at_once = max(1, self._rounds // self._cost // _TRIALS_FOR_EACH_AT_ONCE)

    def wait_for_turn(
        self, number: int, finished: Mapping[int, Outcome]
    ) -> Generator[None, None, Turn | None]:
        """Yields until the evidence is in. Returns the turn, unless it cannot be paid for."""
        numbers, count = list(self.points), len(self.points)
        for known in (max(0, count - self.at_once + 1), count):
            while not all(earlier in finished for earlier in numbers[:known]):
                yield None
            evidence = [finished[earlier] for earlier in numbers[:known]]
            latest = [outcome.status for outcome in evidence[-_FAILURES_IN_A_ROW:]]
            if latest == ["failed"] * _FAILURES_IN_A_ROW:
                break
            spent = sum(map(self._charge, evidence))
            if spent + (count - known + 1) * self._cost <= self._rounds:
                tried = list(self.points.values())
                return Turn(number, self.candidate, evidence, tried, spent / self._cost)
        return None

    def _charge(self, outcome: Outcome) -> int:
        """Under a budget a trial pays for the rounds that it took, unless it has to run again."""
        return outcome.rounds if self._budget and outcome.status != "failed" else self._cost
