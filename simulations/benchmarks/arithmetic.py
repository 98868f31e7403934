"""Times rounds against their arithmetic alone, done at this machine's best rate."""

import math
import sys
import tempfile
import timeit
from typing import Any

import contenders
import numpy as np
import rounds

import federated_opt as fo

MATRIX_SIDE = 4096


def best_operations_a_second() -> float:
    """Returns the rate of one large float32 matrix product, on all cores."""
    matrix = np.random.default_rng(0).random((MATRIX_SIDE, MATRIX_SIDE), np.float32)
    return 2 * MATRIX_SIDE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))


def built_in_layers(name: str) -> list[Any]:
    """Returns the layers of a workload's model, as a run hands it back."""
    with tempfile.TemporaryDirectory() as out:
        experiment = {"rounds": 1, "model": {"name": name}}
        # The layers depend only on the images' shape, and `cnn` has few examples to train on.
        fo.simulation.run(experiment, data=contenders.make_clients("cnn"), out=out)
        return fo.simulation.load(out).model.layers


def operations_a_round(name: str) -> int:
    """Counts the multiplications and additions of the dense and convolutional layers."""
    forward = [
        2 * math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
        for layer in built_in_layers(name)
        if hasattr(layer, "kernel")
    ]
    # A layer's two gradients each cost a forward pass, and the first needs none for its input.
    return (3 * sum(forward) - forward[0]) * math.prod(contenders.WORKLOADS[name])


def main() -> None:
    """Prints a table."""
    rate = best_operations_a_second()
    print(f"{rate / 1e9:.0f} GFLOP/s\n")
    print("| Model | GFLOP | Arithmetic alone | `local` | Ratio |\n|---|---|---|---|---|")
    for name in ("linear", "mlp", "lenet", "cnn"):
        operations = operations_a_round(name)
        seconds = rounds.measure({"local": sys.executable}, f"--model={name}")["local"]
        limit = operations / rate
        print(
            f"| {name} | {operations / 1e9:.2f} | {limit * 1000:.1f} ms | {seconds * 1000:.0f} ms "
            f"| {seconds / limit:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
