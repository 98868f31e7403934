"""Where a candidate's search for the two rates starts: at a scout's rates, or at usual ones.

A scout is one run in which both rates are "auto". Candidates that would have the same one share it.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from federated_opt.core.auto_names import AUTO
from federated_opt.experiment import settings
from federated_opt.sweep.planning import dimensions
from federated_opt.sweep.planning.candidates import Candidate
from federated_opt.sweep.planning.dimensions import Point
from federated_opt.sweep.planning.shares import Share
from federated_opt.sweep.results.outcomes import Curve

# These move each weight by about their rate in a step, as "auto" does. In the sweeps of
# docs/choosing.md their best rates on the server lay around this one.
_STEP_BY_THEIR_RATE = (
    *("adam", "adamp", "adamw", "one_cycle_adamw", "rmsprop", "yogi"),
    *("fed_adam", "fed_yogi"),
)
_USUAL_STEP = 0.02
# Clients under "auto" are near the edge of stability, which a fixed rate must keep clear of.
_SHARE_OF_SCOUTS_RATE = 0.5
_TRIALS_AFTER_A_SCOUT = 2


def part_of_a_scout(candidate: Candidate, rivals: Sequence[Candidate], share: Share) -> int:
    """Returns the rounds that a candidate pays for a scout, or 0 if it is better off without."""
    if (scout := scout_of(candidate)) is None:
        return 0
    sharers = sum(scout_of(rival) == scout for rival in rivals)
    part = math.ceil(settings.Experiment.parse(scout).rounds / sharers)
    return part if part + _TRIALS_AFTER_A_SCOUT * share.trial <= share.rounds else 0


def scout_of(candidate: Candidate) -> dict[str, Any] | None:
    """Returns plain FedAvg on a candidate's problem with "auto" rates, if they are of use."""
    varies_the_problem = any(key.startswith(("model.", "data.")) for key in candidate.space)
    if varies_the_problem or not any(_follows_a_scout(candidate, key) for key in _rates(candidate)):
        return None
    left_out = (*settings.NAMING_TABLES, "fine_tune")
    tables = {name: table for name, table in candidate.base.items() if name not in left_out}
    steps = ("batch_size", "epochs", "steps", "shuffle")
    client = {key: value for key, value in candidate.base["client"].items() if key in steps}
    return {**tables, "client": {**client, "learning_rate": AUTO}, "server": {"optimizer": AUTO}}


def typical(rates: Mapping[str, Curve]) -> dict[str, float]:
    """Returns, by role, the constant rate that stands for those which a scout found."""
    client, server = ([rate for _, rate in rates[role]] for role in ("client", "server"))
    return {"client": statistics.median(client), "server": statistics.fmean(server)}


def rates_of(candidate: Candidate) -> Point:
    """Returns the searched rates for which a better start than the default is known."""
    found = {}
    for key in _rates(candidate):
        role = key.partition(".")[0]
        if candidate.scouted and _follows_a_scout(candidate, key):
            share = _SHARE_OF_SCOUTS_RATE if role == "client" else 1
            # A schedule's highest rate is about twice its mean.
            found[key] = candidate.scouted[role] * share * (2 if key.endswith(".value") else 1)
        elif role == "server" and _name(candidate, role) in _STEP_BY_THEIR_RATE:
            found[key] = _USUAL_STEP
    return found


def steps_in_proportion(candidate: Candidate) -> bool:
    """Returns whether the server's step grows with the clients' rate, as in plain FedAvg."""
    return _name(candidate, "server") == "sgdm"


def _rates(candidate: Candidate) -> list[str]:
    ranges = (key for key, values in candidate.space.items() if dimensions.is_free_range(values))
    return list(filter(dimensions.is_a_rate, ranges))


def _follows_a_scout(candidate: Candidate, key: str) -> bool:
    if key.startswith("server."):
        return _name(candidate, "server") in _STEP_BY_THEIR_RATE
    return _name(candidate, "client") == "sgdm" and not candidate.base["client"].get("momentum")


def _name(candidate: Candidate, role: str) -> str:
    return str(candidate.base[role]["optimizer"]).lower().removeprefix("federated_opt:")
