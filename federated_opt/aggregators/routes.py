"""How an aggregator treats the update, and how everything else gets the same protection."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from federated_opt.aggregators.base import Aggregator
from federated_opt.core.errors import InputError
from federated_opt.core.round_part import Weights
from federated_opt.core.rule import overrides_method

FEWEST_FOR_A_MEDIAN = 3


class Route(enum.Enum):
    """How the server combines one item of the clients' uploads."""

    MEAN = "their weighted mean"
    STACK = "all of them, for `Aggregator.decode`"
    MEDIAN = "their median in each coordinate"
    PADDED_MEDIAN = "the same, with zeros for those that are missing to three"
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
        process_for: Returns TFF's process for an item with the given specs.
    """

    update: Route
    others: Route | Refusal
    adds_noise: bool = False
    process_state: tuple[tf.TensorSpec, ...] = ()
    process_for: Callable[[tuple[tf.TensorSpec, ...]], Any] | None = None


def protects(aggregator: Aggregator) -> bool:
    """Returns whether it does more than average, or estimate the average of, what it is sent."""
    return aggregator.is_private or aggregator.stacks or not aggregator.estimates_mean


def only_averages(aggregator: Aggregator) -> bool:
    """Returns whether it overrides nothing that a message passes through."""
    methods = ("encode", "bytes_sent", "decode")
    return not any(overrides_method(aggregator, Aggregator, name) for name in methods)


def check_kept_state(aggregator: Aggregator, keeper: str) -> None:
    """Refuses a state on the clients if it would void the aggregator's epsilon."""
    if aggregator.is_private:
        raise InputError(
            f"The accounting of {aggregator.name} holds for clients that keep nothing between "
            f"rounds, so it cannot go with {keeper}. Do without it, or choose another aggregator."
        )


@functools.singledispatch
def routes_of(aggregator: Aggregator, update: Weights, cohort_size: int | None) -> Routes:
    """Returns the routes for updates like this one, in cohorts of this size if it is known."""
    for_update = Route.STACK if aggregator.stacks else Route.MEAN
    if aggregator.is_private:
        reason = f"{aggregator.name} adds noise to the update only, so its epsilon would not hold"
        return Routes(for_update, Refusal(reason), adds_noise=True)
    if not protects(aggregator):
        return Routes(for_update, Route.MEAN)
    if aggregator.stacks:
        return Routes(for_update, Route.MEDIAN)
    return Routes(for_update, beside_clipping(aggregator, cohort_size))


def beside_clipping(aggregator: Aggregator, cohort_size: int | None) -> Route | Refusal:
    """Returns the route of the other items, if the aggregator bounds each update by itself.

    That bound is made for updates, and would distort an item such as a count of steps. A median
    has no scale. It is padded, so that it also protects a round to which few clients come.
    """
    if cohort_size is None or cohort_size >= FEWEST_FOR_A_MEDIAN:
        return Route.PADDED_MEDIAN
    return Refusal(
        f"{aggregator.name} guards the update only, and the rest goes through a median, for which "
        f"a cohort of {cohort_size} is too small",
        f"raise `clients_per_round` to {FEWEST_FOR_A_MEDIAN}",
    )
