"""The privacy that Gaussian noise buys over a run's rounds, by dp-accounting."""

import dataclasses
import decimal
import functools
import math
from typing import Any

from federated_opt.core.errors import InputError, check_names

ACCOUNTANT = "rdp"
_NOISE_RANGE = 0.01, 10_000.0
# With a tiny share of the clients, a round's divergence is smaller than the accountant's rounding,
# and may come out as zero or less. Adding this much for each round keeps it an upper bound.
_ROUNDING = 1e-11


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the cohorts of a run are drawn.

    Attributes:
        clients: The number of all clients.
        clients_per_round: The cohort's size or, for Poisson cohorts, its mean.
        rounds: The number of rounds.
        kind: "poisson", where each client takes part by itself; "fixed"; or "other".
    """

    clients: int
    clients_per_round: int
    rounds: int
    kind: str = "poisson"

    def __post_init__(self) -> None:
        check_names("`kind` of sampling", [self.kind], ("poisson", "fixed", "other"))
        if not (1 <= self.clients_per_round <= self.clients and self.rounds >= 1):
            raise InputError(f"{self} needs 1 <= clients_per_round <= clients, and 1 <= rounds.")

    @property
    def is_accounted(self) -> bool:
        """Whether an epsilon can be worked out for such cohorts."""
        return self.kind != "other"


@functools.cache
def epsilon_of_runs(runs: tuple[tuple[float, Sampling], ...], delta: float) -> float:
    """Returns the epsilon of all runs together. Each is a noise multiplier and a sampling.

    The samplings must be of one kind.
    """
    if any(noise == 0 for noise, _ in runs):
        return math.inf
    accountant = _accountant(runs[0][1].kind, sum(sampling.rounds for _, sampling in runs))
    for noise, sampling in runs:
        accountant.compose(_event(sampling, noise))
    return float(accountant.get_epsilon(delta))


@functools.cache
def noise_multiplier_for(epsilon: float, delta: float, sampling: Sampling) -> float:
    """Returns the least noise that stays within epsilon, rounded up to four digits."""
    import dp_accounting  # It is slow to import.

    low, high = _NOISE_RANGE
    most, least = (epsilon_of_runs(((noise, sampling),), delta) for noise in _NOISE_RANGE)
    if not least <= epsilon <= most:
        raise InputError(
            f"No noise multiplier from {low:g} to {high:g} gives an epsilon of {epsilon:g} at a "
            f"delta of {delta:g}. Change `epsilon`, or give `noise_multiplier`."
        )
    exponent = dp_accounting.calibrate_dp_mechanism(
        lambda: _accountant(sampling.kind, sampling.rounds),
        lambda exponent: _event(sampling, 10**exponent),
        epsilon,
        delta,
        dp_accounting.ExplicitBracketInterval(math.log10(low), math.log10(high)),
        tol=1e-5,
    )
    return float(decimal.Context(4, decimal.ROUND_CEILING).create_decimal(10**exponent))


def _accountant(kind: str, rounds: int) -> Any:
    import dp_accounting

    class Accountant(dp_accounting.rdp.RdpAccountant):
        def get_epsilon(self, target_delta: float) -> float:
            divergences = self.rdp.clip(min=0) + _ROUNDING * rounds
            return dp_accounting.rdp.compute_epsilon(self.orders, divergences, target_delta)[0]

    relations = dp_accounting.NeighboringRelation
    relation = relations.ADD_OR_REMOVE_ONE if kind == "poisson" else relations.REPLACE_ONE
    return Accountant(neighboring_relation=relation)


def _event(sampling: Sampling, noise_multiplier: float) -> Any:
    import dp_accounting

    if sampling.kind == "poisson":
        one_round = dp_accounting.PoissonSampledDpEvent(
            sampling.clients_per_round / sampling.clients,
            dp_accounting.GaussianDpEvent(noise_multiplier),
        )
    else:
        # Replacing a client moves the sum by twice the norm, which this accountant leaves to us.
        one_round = dp_accounting.SampledWithoutReplacementDpEvent(
            sampling.clients,
            sampling.clients_per_round,
            dp_accounting.GaussianDpEvent(noise_multiplier / 2),
        )
    return dp_accounting.SelfComposedDpEvent(one_round, sampling.rounds)
