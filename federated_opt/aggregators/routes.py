"""How an aggregator treats the update, and how everything else gets the same protection."""

import enum
import functools
from typing import NamedTuple

import tensorflow as tf

from federated_opt.aggregators.base import Aggregator
from federated_opt.core.round_part import Weights

_FEWEST_FOR_A_MEDIAN = 3


class Route(enum.Enum):
    """How the server combines one item of the clients' uploads."""

    MEAN = "their weighted mean"
    STACK = "all of them, for `Aggregator.decode`"
    MEDIAN = "their median in each coordinate"
    PROCESS = "an aggregation process of TFF, of which each item has its own"


class Refusal(NamedTuple):
    """Why an aggregator can protect nothing but the update, and what else the user can choose."""

    reason: str
    way_out: str = "choose another aggregator"


class Routes(NamedTuple):
    """What an aggregator does with all that leaves a client.

    Attributes:
        update: The route of the update's message.
        others: The route of every other item.
        adds_noise: Whether noise hides each client. The server's step then may not depend on how
            many clients reported.
        process_state: The specs of the state of one process.
    """

    update: Route
    others: Route | Refusal
    adds_noise: bool = False
    process_state: tuple[tf.TensorSpec, ...] = ()


def protects(aggregator: Aggregator) -> bool:
    """Returns whether it does more than average, or estimate the average of, what it is sent."""
    return aggregator.is_private or aggregator.stacks or not aggregator.estimates_mean


@functools.singledispatch
def routes_of(aggregator: Aggregator, update: Weights, cohort_size: int | None) -> Routes:
    """Returns the routes for updates like this one, in cohorts of this size if it is known."""
    for_update = Route.STACK if aggregator.stacks else Route.MEAN
    if aggregator.is_private:
        reason = f"{aggregator.name} adds noise to the update only, so its epsilon would not hold"
        return Routes(for_update, Refusal(reason), adds_noise=True)
    if not protects(aggregator):
        return Routes(for_update, Route.MEAN)
    if not aggregator.stacks and cohort_size is not None and cohort_size < _FEWEST_FOR_A_MEDIAN:
        reason = (
            f"{aggregator.name} guards the update only. The rest goes through a median, which "
            f"guards nothing among {cohort_size}"
        )
        way_out = f"raise `clients_per_round` to {_FEWEST_FOR_A_MEDIAN}"
        return Routes(for_update, Refusal(reason, way_out))
    return Routes(for_update, Route.MEDIAN)
