"""The server's side of a round, for one run or for several in one call."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.rounds.graphs import FlatFunction, packer, stacked_specs_of
from federated_opt.rounds.state import ServerState

# From each run's arguments of `ServerWork.run` to its results.
Servers: TypeAlias = Callable[[Sequence[Nest]], list[tuple[ServerState, tf.Tensor]]]


def one_by_one(step: Callable[..., Nest], *specs: Nest) -> Servers:
    """Makes a call for each run."""
    one = FlatFunction(step, *specs)
    return lambda runs: [one(*arguments) for arguments in runs]


def in_one_loop(step: Callable[..., Nest], *specs: Nest) -> Servers:
    """Loops inside a graph, since a call costs a small model more than its step does."""
    one = FlatFunction(step, *specs)
    pack_state = packer(one.result[0])

    def for_all(stacked: list[tf.Tensor]) -> list[tf.Tensor]:
        results = tf.nest.flatten(one.result)
        return tf.map_fn(
            lambda own: one.traced(*own),
            stacked,
            parallel_iterations=1,
            fn_output_signature=results,
        )

    many = FlatFunction(for_all, tf.nest.flatten(stacked_specs_of(specs)))

    def run(runs: Sequence[Nest]) -> list[tuple[ServerState, tf.Tensor]]:
        by_leaf = zip(*map(tf.nest.flatten, runs), strict=True)
        results = [tensor.numpy() for tensor in many.on_leaves(list(map(np.array, by_leaf)))]
        return [
            (pack_state(map(tf.constant, state)), are_finite)
            for *state, are_finite in zip(*results, strict=True)
        ]

    return run
