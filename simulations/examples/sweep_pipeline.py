"""Tunes a loop of stock TFF under `dp_aggregator`, whose noise changes the best settings."""

from collections.abc import Iterator, Sequence

import digits
import tensorflow_federated as tff
from absl import app, flags

import federated_opt as fo

_ROUNDS = flags.DEFINE_integer("rounds", 10, "Rounds in a trial.", lower_bound=1)
_BUDGET = flags.DEFINE_integer("budget", 200, "Rounds for the whole search.", lower_bound=1)
_OUT = flags.DEFINE_string("out", "sweeps/pipeline", "The folder to write or resume.")


def train(trial: fo.sweep.Trial) -> Iterator[dict[str, float]]:
    """Yields the accuracy after each round. TFF draws its noise without a seed."""
    aggregator = tff.learning.dp_aggregator(
        trial.params["noise_multiplier"], clients_per_round=len(digits.CLIENTS), zeroing=False
    )
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        digits.model_fn, trial.client_optimizer, trial.server_optimizer, model_aggregator=aggregator
    )
    state = process.initialize()
    for _ in range(trial.rounds):
        state = process.next(state, digits.CLIENTS).state
        yield {"accuracy": digits.accuracy(process, state)}


def main(argv: Sequence[str]) -> None:
    """Runs the sweep, and prints its ranking."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    fo.simulation.set_closed_tff_context()
    experiment = {
        "rounds": _ROUNDS.value,
        "params": {"noise_multiplier": 0.2},
        "sweep": {"budget": _BUDGET.value, "space": {"server.optimizer": ["sgdm", "fed_adam"]}},
    }
    print(fo.sweep.run(experiment, pipeline=train, out=_OUT.value, progress=True).leaderboard)


if __name__ == "__main__":
    app.run(main)
