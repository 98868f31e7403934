"""A small sweep through `set_hparams`. The process is built once."""

import itertools
from collections.abc import Sequence

import digits
import tensorflow_federated as tff
from absl import app, flags

import federated_opt as fo

_ROUNDS = flags.DEFINE_integer("rounds", 5, "Rounds to train for.", lower_bound=1)


def main(argv: Sequence[str]) -> None:
    """Trains, and prints the accuracy."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    fo.simulation.set_closed_tff_context()
    process = tff.learning.algorithms.build_weighted_fed_avg(
        digits.model_fn,
        client_optimizer_fn=fo.build_adamw(),
        server_optimizer_fn=fo.build_rmsprop(0.01),
    )
    initial = process.initialize()
    for client_rate, server_rate in itertools.product((0.001, 0.01), (0.01, 0.05)):
        # Inside a process these values are symbolic, so nothing checks their range.
        hparams = process.get_hparams(initial)
        hparams["client_work"]["learning_rate"] = client_rate
        hparams["finalizer"]["learning_rate"] = server_rate
        accuracy = digits.train(process, process.set_hparams(initial, hparams), _ROUNDS.value)
        print(f"client {client_rate}, server {server_rate}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    app.run(main)
