"""Times rounds against their arithmetic alone, done at this machine's best rate."""

import math
import sys
import timeit

import contenders
import numpy as np
import rounds

from federated_opt.simulation.experiment import settings
from federated_opt.simulation.tasks import models

MATRIX_SIDE = 4096


def best_operations_a_second() -> float:
    """Returns the rate of one large float32 matrix product, on all cores."""
    matrix = np.random.default_rng(0).random((MATRIX_SIDE, MATRIX_SIDE), np.float32)
    return 2 * MATRIX_SIDE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))


def operations_a_round(name: str) -> int:
    """Counts the multiplications and additions of the dense and convolutional layers."""
    shape = models.ModelShape((28, 28, 1), "float32", num_outputs=10)
    model = models.factory(settings.Model(name=name), shape)()
    forward = [
        2 * math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
        for layer in model.layers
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
        with rounds.Contender(sys.executable, f"--model={name}") as local:
            seconds = rounds.take_turns({"local": local})["local"]
        limit = operations / rate
        print(
            f"| {name} | {operations / 1e9:.2f} | {limit * 1000:.1f} ms | {seconds * 1000:.0f} ms "
            f"| {seconds / limit:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
