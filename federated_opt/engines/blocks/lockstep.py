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

    def checked(self, state: Nest) -> Nest:
        """Returns whether the loop goes on from a state, and that state."""
        return self.condition(*state), state


def vectorized(function: Callable[[Nest, Loop], Nest], stacked: Nest) -> Nest:
    """Returns the stacked results of a function, for each row of the tensors in `stacked`.

    The function gets a row, and what it must use in place of `tf.while_loop`.

    Raises:
        ValueError: If an operation inside a loop has no vectorized form.
    """
    loop_results: list[Nest] = []
    has_returned = False

    def mapped(at_next_loop: Callable[[_LoopReached, Nest], Nest], state: Nest = ()) -> Nest:
        """Maps the function as far as its next loop or, if it has no more, to its end."""

        @tf.autograph.experimental.do_not_convert
        def for_one(rows: Nest) -> Nest:
            nonlocal has_returned
            arguments, earlier, own_state = rows
            remaining = list(earlier)

            def loop(*parts: Nest) -> Nest:
                if not remaining:
                    raise _LoopReached(*parts)
                return remaining.pop(0)

            try:
                result = function(arguments, loop)
            except _LoopReached as reached:
                return at_next_loop(reached, own_state)
            has_returned = True
            return result

        # An operation without a vectorized form runs member by member: too slow for every step.
        is_inside_a_loop = bool(tf.nest.flatten(state))
        rows = stacked, tuple(loop_results), state
        return tf.vectorized_map(for_one, rows, not is_inside_a_loop, warn=False)

    def iterate(goes_on: tf.Tensor, state: Nest) -> Nest:
        def unless_ended(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
            new.set_shape(old.shape)
            # This older form chooses whole rows, which is much faster than broadcasting.
            return tf.raw_ops.Select(condition=goes_on, x=new, y=old)

        after = mapped(lambda loop, own: loop.checked(loop.body(*own)), state)
        return tf.nest.map_structure(unless_ended, after, (goes_on, state))

    with _TRACING, pfor_patches.applied():
        while True:
            first = mapped(lambda loop, _: loop.checked(loop.first))
            if has_returned:
                return first
            _, last = tf.while_loop(
                lambda goes_on, _: tf.reduce_any(goes_on), iterate, first, parallel_iterations=1
            )
            loop_results.append(last)
