"""Seeds for the noise of rules, algorithms and aggregators, and the search for other noise."""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_SEED_SCOPE = "run_seed"
_RANDOM_OPERATION = re.compile(
    "Random|Rng|TruncatedNormal|Multinomial|StatelessShuffle|^Stateful[SU]"
)


@dataclasses.dataclass
class _Source:
    """What the seeds depend on, and how many have been handed out while tracing."""

    key: tuple[Any, ...]
    seeds_given: int = 0


_SOURCE: contextvars.ContextVar[_Source | None] = contextvars.ContextVar("source", default=None)


def random_seed() -> tf.Tensor:
    """Returns a new seed for `tf.random.stateless_*`, inside a rule, algorithm or aggregator.

    In the simulator it follows from the run's seed, the round, the client and the step, and every
    call gives another. So a run repeats, and a resumed run continues its noise. Elsewhere, as in
    stock TFF, it is drawn from TensorFlow's own generator.

    Example:
        >>> noise = tf.random.stateless_normal([3], fo.random_seed())
    """
    source = _SOURCE.get()
    with tf.name_scope(_SEED_SCOPE):
        if source is None:
            return tf.random.uniform([2], 0, 2**62, tf.int64)
        source.seeds_given += 1
        first, second, *others = [tf.cast(n, tf.int64) for n in (*source.key, source.seeds_given)]
        seed = tf.stack([first, second])
        for number in others:
            seed = tf.random.experimental.stateless_fold_in(seed, number)
        return seed


@contextlib.contextmanager
def seeded(*key: Any) -> Iterator[None]:
    """Makes `random_seed` a function of these integers, of which there are two or more."""
    token = _SOURCE.set(_Source(key))
    try:
        yield
    finally:
        _SOURCE.reset(token)


def draws(graph: tf.Graph) -> bool:
    """Returns whether a graph draws random numbers of any kind."""
    return any(_RANDOM_OPERATION.search(node.op) for node in _nodes(graph))


def unseeded_source(graph: tf.Graph, traced_again: tf.Graph) -> str | None:
    """Names a source of noise other than `random_seed`, given two traces of one function."""
    nodes = _nodes(graph)
    random = [node for node in nodes if _RANDOM_OPERATION.search(node.op)]
    if any(not node.op.startswith("Stateless") for node in random):
        return "`tf.random`, which a resumed run does not continue"
    if random and not any(_SEED_SCOPE in node.name for node in random):
        return "a seed of its own, which ignores the run's"
    if _constants(nodes) != _constants(_nodes(traced_again)):
        return "Python or NumPy, or keeps state in Python, which runs only once, to trace a graph"
    return None


def _nodes(graph: tf.Graph) -> list[Any]:
    definition = graph.as_graph_def()
    in_functions = [node for function in definition.library.function for node in function.node_def]
    return [*definition.node, *in_functions]


def _constants(nodes: list[Any]) -> set[bytes]:
    return {node.attr["value"].SerializeToString() for node in nodes if node.op == "Const"}
