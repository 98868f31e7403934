"""Shares a budget among the candidates, in an order that no timing can change."""

import dataclasses
from collections.abc import Mapping

from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.plan import Plan
from federated_opt.sweep.results.outcomes import Outcome

# With fewer trials to spend, each has to know the result of the one before.
_TRIALS_FOR_EACH_AT_ONCE = 20
_FAILURES_IN_A_ROW = 3  # Then the fault is hardly in the swept values.


@dataclasses.dataclass
class Share:
    """One candidate's equal part of the rounds.

    Attributes:
        cost: The rounds of a whole trial.
        refunds: Whether a trial that ends early leaves its rounds to others.
        numbers: Its trials so far.
        is_spent: Whether it will have no more.
    """

    candidate: Candidate
    rounds: int
    cost: int
    refunds: bool
    numbers: list[int] = dataclasses.field(default_factory=list)
    is_spent: bool = False

    @classmethod
    def of(cls, plan: Plan, candidate: Candidate) -> "Share":
        """Returns a candidate's share of `sweep.budget`, or else of `sweep.trials`."""
        cost, budget = plan.cost_of_a_trial(candidate), plan.settings.budget
        whole = budget or (plan.settings.trials or 0) * cost
        return cls(candidate, whole // len(plan.candidates), cost, refunds=budget is not None)

    @property
    def at_once(self) -> int:
        """How many of its trials may run side by side."""
        return max(1, self.rounds // self.cost // _TRIALS_FOR_EACH_AT_ONCE)

    def charge(self, outcome: Outcome) -> int:
        """Returns what a trial took. A failed one keeps its rounds, since it will run again."""
        return outcome.rounds_trained if self.refunds and outcome.status != "failed" else self.cost

    def evidence(self, finished: Mapping[int, Outcome]) -> list[Outcome] | None:
        """Returns what the next trial is chosen on, or `None` if it must wait or cannot be paid."""
        count = len(self.numbers)
        for known in (max(0, count - self.at_once + 1), count):
            if not all(number in finished for number in self.numbers[:known]):
                return None
            earlier = [finished[number] for number in self.numbers[:known]]
            latest = [outcome.status for outcome in earlier[-_FAILURES_IN_A_ROW:]]
            if latest == ["failed"] * _FAILURES_IN_A_ROW:
                break
            if sum(map(self.charge, earlier)) + (count - known + 1) * self.cost <= self.rounds:
                return earlier
        self.is_spent = True
        return None
