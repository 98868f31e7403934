"""Times one optimizer step inside a graph loop, against TFF's own optimizers."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from absl import app, flags

import federated_opt as fo

Shapes = list[tuple[int, ...]]


def dense(*widths: int) -> Shapes:
    """Returns the shapes of a stack of dense layers."""
    return [s for a, b in itertools.pairwise(widths) for s in ((a, b), (b,))]


# Each with the number of steps that one timing takes.
MODELS: dict[str, tuple[Shapes, int]] = {
    "1.2 M": ([(3, 3, 1, 32), (32,), (3, 3, 32, 64), (64,), *dense(9216, 128, 10)], 60),
    "12 M": (dense(1024, 2048, 2048, 2048, 768), 6),
    "200 small": (dense(*[32] * 101), 60),
    "200 small, all shapes differ": (dense(*range(10, 111)), 40),
}
OPTIMIZERS = {
    "TFF rmsprop": tff.learning.optimizers.build_rmsprop,
    "rmsprop": fo.build_rmsprop,
    "TFF adam": tff.learning.optimizers.build_adam,
    "adam": fo.build_adam,
    "TFF adamw": tff.learning.optimizers.build_adamw,
    "adamw": fo.build_adamw,
    "adamp": fo.build_adamp,
    "adabelief": fo.build_adabelief,
}

_TURNS = flags.DEFINE_integer("turns", 7, "Timings of each optimizer.", lower_bound=1)


def make_loop(optimizer: fo.Optimizer, shapes: Shapes, steps: int) -> Callable[[], object]:
    """Returns a function that takes `steps` steps in one graph."""
    rng = np.random.default_rng(0)
    weights = tuple(tf.constant(rng.standard_normal(shape, np.float32)) for shape in shapes)
    gradients = tuple(tf.constant(rng.standard_normal(shape, np.float32)) for shape in shapes)
    state = optimizer.initialize(tuple(tf.TensorSpec(shape) for shape in shapes))
    state = tf.nest.map_structure(tf.convert_to_tensor, state)

    @tf.function
    def loop(state: object, weights: object, gradients: object, steps: tf.Tensor) -> object:
        for _ in tf.range(steps):
            state, weights = optimizer.next(state, weights, gradients)
        return state, weights

    return lambda count=steps: loop(state, weights, gradients, tf.constant(count))


def seconds(function: Callable[..., object], *arguments: object) -> float:
    """Times one call."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main(argv: Sequence[str]) -> None:
    """Prints a table of ratios."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    for build in OPTIMIZERS.values():  # One-off costs belong to no contender.
        make_loop(build(1e-3), [(333, 77)], 1)()
    print(
        "| Model | RMSprop | Adam | AdamW | AdamW, ms | AdamP cost | AdaBelief cost | First call |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for model, (shapes, steps) in MODELS.items():
        loops = {name: make_loop(build(1e-3), shapes, steps) for name, build in OPTIMIZERS.items()}
        first = {name: seconds(loop, 1) for name, loop in loops.items()}
        # Contenders take turns, so that a slow spell of the machine hits them all.
        turns = [{name: seconds(loop) for name, loop in loops.items()} for _ in range(_TURNS.value)]
        cost = {name: statistics.median(turn[name] for turn in turns) / steps for name in loops}
        cells = [
            f"{cost['TFF ' + name] / cost[name]:.1f}x" for name in ("rmsprop", "adam", "adamw")
        ]
        cells.append(f"{cost['adamw'] * 1e3:.2f}")
        cells += [f"{cost[name] / cost['adamw']:.2f}x" for name in ("adamp", "adabelief")]
        cells.append(f"{first['adamw']:.1f} s (TFF {first['TFF adamw']:.1f} s)")
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
