"""Our optimizer on the clients of TFF's own FedAvg, with a rate that falls round by round."""

from collections.abc import Sequence

import digits
import tensorflow_federated as tff
from absl import app, flags

import federated_opt as fo

_ROUNDS = flags.DEFINE_integer("rounds", 10, "Rounds to train for.", lower_bound=1)


def main(argv: Sequence[str]) -> None:
    """Trains, and prints the accuracy."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    fo.simulation.set_closed_tff_context()
    process = tff.learning.algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        digits.model_fn,
        client_learning_rate_fn=fo.schedules.Cosine(0.03, decay_steps=_ROUNDS.value),
        client_optimizer_fn=lambda rate: fo.build_adamp(rate, nesterov=True),
    )
    print(f"accuracy {digits.train(process, process.initialize(), _ROUNDS.value):.3f}")


if __name__ == "__main__":
    app.run(main)
