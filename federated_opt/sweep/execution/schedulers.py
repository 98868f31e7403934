"""The two ways to decide whose trial is next, and on which earlier trials it is chosen.

Each is a generator of turns with their points. It takes the point of every trial that the folder
holds, the finished trials as they come in, and a function that chooses a point.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.dimensions import MAX_TRIALS, Point, has_given_up, identity
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results.outcomes import Outcome

# With fewer trials to spend, each has to know the result of the one before.
_TRIALS_FOR_EACH_AT_ONCE = 20


class Turn(NamedTuple):
    """A trial whose point is to be chosen.

    Attributes:
        evidence: The candidate's finished trials that it may learn from.
        tried: The points of all the candidate's earlier trials.
        spent: What the evidence has cost, in whole trials.
        seen: The identities of the candidate's other trials, none of which it may repeat.
        draw: What seeds a random choice. No other condition changes it.
    """

    number: int
    candidate: Candidate
    evidence: Sequence[Outcome]
    tried: Sequence[Point] = ()
    spent: float = 0
    seen: Set[frozenset] = frozenset()
    draw: int = 0


_Choose = Callable[[Turn], Point | None]
_Upcoming = Iterator[tuple[Turn, Point] | None]


def in_grid(
    plan: Plan, stored: Mapping[int, Point], finished: Mapping[int, Outcome], choose: _Choose
) -> _Upcoming:
    """For a grid, whose points are known and whose trials never wait."""
    earlier = dict[int, list[int]]()
    for number, (candidate, point) in enumerate(_grid(plan, stored)):
        own = earlier.setdefault(id(candidate), [])
        if number not in finished:
            evidence = [finished[n] for n in own if n in finished] if plan.is_adaptive else []
            yield Turn(number, candidate, evidence), point
        own.append(number)


def _grid(plan: Plan, stored: Mapping[int, Point]) -> Iterator[tuple[Candidate, Point]]:
    """Alternates between the candidates. In a grid that has grown, trials keep their numbers."""
    columns = [zip(itertools.repeat(candidate), candidate.grid()) for candidate in plan.candidates]
    cells = filter(None, itertools.chain(*itertools.zip_longest(*columns)))
    new = {identity({**c.constants, **point}): (c, point) for c, point in cells}
    kept = {number: new.pop(identity(point)) for number, point in stored.items()}
    others = iter(new.values())
    return (kept.get(number) or next(others) for number in range(plan.size))


def in_shares(
    plan: Plan, stored: Mapping[int, Point], finished: Mapping[int, Outcome], choose: _Choose
) -> _Upcoming:
    """For a search, in which the candidate with the fewest trials is next.

    Where trials take turns, no timing can change the order: while a candidate waits for its
    evidence, so do the others, and `None` is yielded.
    """
    allowances, number = [Allowance(plan, c, finished) for c in plan.candidates], 0
    unspent = list(allowances)
    while unspent and number < MAX_TRIALS:
        owners = [a for a in allowances if number in stored and a.candidate.has(stored[number])]
        if owners and number in finished:
            owners[0].add(number, stored[number])
            number += 1
            continue
        allowance = min([a for a in owners if a in unspent] or unspent, key=lambda a: len(a.points))
        turn = yield from allowance.wait_for_turn(number, finished)
        if turn is None or (point := choose(turn)) is None:
            unspent.remove(allowance)
            continue
        allowance.add(number, point)
        number += 1
        yield turn, point


class Allowance:
    """What one candidate's search may spend.

    Attributes:
        points: Those of its trials so far.
        at_once: How many of its trials may run side by side, where they take turns.
    """

    def __init__(self, plan: Plan, candidate: Candidate, kept: Mapping[int, Outcome]) -> None:
        """Takes the trials that the folder holds."""
        self._plan, self._rivals, share = plan, plan.rivals(candidate), plan.share(candidate)
        self._rounds, self._cost, self._budget = share.for_trials, share.trial, plan.settings.budget
        self.candidate, self.points, self._numbers = candidate, list[Point](), list[int]()
        self.at_once = max(1, self._rounds // self._cost // _TRIALS_FOR_EACH_AT_ONCE)
        self._kept = {number for number, trial in kept.items() if candidate.has(trial.point)}
        self._seen = {self._identity(kept[number].point) for number in self._kept}

    def add(self, number: int, point: Point) -> None:
        """Notes a trial that has begun, or that the folder holds."""
        self._numbers.append(number)
        self.points.append(point)
        self._seen.add(self._identity(point))
        self._kept.discard(number)

    def wait_for_turn(
        self, number: int, finished: Mapping[int, Outcome]
    ) -> Generator[None, None, Turn | None]:
        """Yields until the evidence is in. Returns the turn, unless it cannot be paid for."""
        numbers, count = self._numbers, len(self._numbers)
        if not self._plan.settings.takes_turns:  # It learns from what has finished.
            if (count + len(self._kept) + 1) * self._cost > self._rounds:
                return None
            known = numbers if self._plan.is_adaptive else []
            return self._turn(number, [finished[n] for n in known if n in finished], spent=0)
        for awaited in (max(0, count - self.at_once + 1), count):
            while not all(earlier in finished for earlier in numbers[:awaited]):
                yield None
            evidence = [finished[earlier] for earlier in numbers[:awaited]]
            if has_given_up([outcome.status for outcome in evidence]):
                break
            spent = sum(map(self._charge, evidence))
            if spent + (count - awaited + 1) * self._cost <= self._rounds:
                return self._turn(number, evidence, spent / self._cost)
        return None

    def _turn(self, number: int, evidence: Sequence[Outcome], spent: float) -> Turn:
        place = next(n for n, rival in enumerate(self._rivals) if rival is self.candidate)
        draw = len(self.points) * len(self._rivals) + place
        return Turn(number, self.candidate, evidence, self.points[:], spent, self._seen, draw)

    def _identity(self, point: Point) -> frozenset:
        return identity({key: point[key] for key in self.candidate.space})

    def _charge(self, outcome: Outcome) -> int:
        """Under a budget a trial pays for the rounds that it took, unless it has to run again."""
        return outcome.rounds if self._budget and outcome.status != "failed" else self._cost
