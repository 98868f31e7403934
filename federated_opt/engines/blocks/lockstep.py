"""Vectorizes a function that has loops, whose members then take each iteration together.

`tf.vectorized_map` can convert a loop itself, but it traces the body several times, forgets its
shapes, and copies every tensor apart in each iteration. So the loops are built here, and only what
lies between and inside them is mapped. To get at a loop's body, the function is traced from its
start up to that loop. What the body does not need is pruned from the graph.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from federated_opt.core.round_part import Nest
from federated_opt.engines.blocks import pfor_patches

# Takes a condition, a body and their first arguments, as `tf.while_loop` does.
Loop: TypeAlias = Callable[[Callable[..., tf.Tensor], Callable[..., Nest], Nest], Nest]

_TRACING = threading.RLock()  # Parts of `tf.vectorized_map` are replaced meanwhile.


@dataclasses.dataclass
class _LoopReached(BaseException):
    """Ends a trace at a loop. It is no `Exception`, which a user's algorithm might catch."""

    condition: Callable[..., tf.Tensor]
    body: Callable[..., Nest]
    first: Nest


def vectorized(function: Callable[[Nest, Loop], Nest], stacked: Nest) -> Nest:
    """Returns the stacked results of a function, for each row of the tensors in `stacked`.

    The function gets a row, and what it must use in place of `tf.while_loop`.

    Raises:
        ValueError: If an operation inside a loop has no vectorized form.
    """
    with _TRACING, pfor_patches.applied():
        return _Lockstep(function, stacked).run()


class _Lockstep:
    """Builds the function's loops one after another."""

    def __init__(self, function: Callable[[Nest, Loop], Nest], stacked: Nest) -> None:
        self._function, self._stacked = function, stacked
        self._loop_results: list[Nest] = []
        self._has_returned = False

    def run(self) -> Nest:
        while True:
            reached = self._map(lambda loop, _: (loop.condition(*loop.first), loop.first))
            if self._has_returned:
                return reached
            _, last = tf.while_loop(
                lambda goes_on, _: tf.reduce_any(goes_on),
                self._iterate,
                reached,
                parallel_iterations=1,
            )
            self._loop_results.append(last)

    def _iterate(self, goes_on: tf.Tensor, state: Nest) -> Nest:
        def one_iteration(loop: _LoopReached, own: Nest) -> Nest:
            new = loop.body(*own)
            return loop.condition(*new), new

        def unless_ended(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
            new.set_shape(old.shape)
            # This older form chooses whole rows, which is much faster than broadcasting.
            return tf.raw_ops.Select(condition=goes_on, x=new, y=old)

        after = self._map(one_iteration, state)
        return tf.nest.map_structure(unless_ended, after, (goes_on, state))

    def _map(self, at_next_loop: Callable[[_LoopReached, Nest], Nest], state: Nest = ()) -> Nest:
        """Maps the function as far as its next loop or, if it has no more, to its end."""

        @tf.autograph.experimental.do_not_convert
        def for_one(rows: Nest) -> Nest:
            arguments, loop_results, own_state = rows
            remaining = list(loop_results)

            def loop(*parts: Nest) -> Nest:
                if not remaining:
                    raise _LoopReached(*parts)
                return remaining.pop(0)

            try:
                result = self._function(arguments, loop)
            except _LoopReached as reached:
                return at_next_loop(reached, own_state)
            self._has_returned = True
            return result

        rows = self._stacked, tuple(self._loop_results), state
        # An operation without a vectorized form runs member by member: too slow for every step.
        is_inside_a_loop = bool(tf.nest.flatten(state))
        return tf.vectorized_map(for_one, rows, not is_inside_a_loop, warn=False)
