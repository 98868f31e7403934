"""Times rounds on a running Ray cluster against rounds on this machine's own threads."""

import sys
from collections.abc import Sequence

import rounds
from absl import app, flags

_ADDRESS = flags.DEFINE_string("ray", None, "The cluster's address.", required=True)


def main(argv: Sequence[str]) -> None:
    """Prints a table. With as many workers as threads, the difference is what Ray costs."""
    if len(argv) > 1:
        raise app.UsageError("Too many command-line arguments.")
    print("| Model | `local` | Ray | Difference |\n|---|---|---|---|")
    for model in ("table", "linear", "mlp", "lenet", "cnn"):
        options = sys.executable, f"--model={model}"
        with (
            rounds.Contender(*options) as local,
            rounds.Contender(*options, f"--ray={_ADDRESS.value}") as ray,
        ):
            here, there = rounds.take_turns({"local": local, "ray": ray}).values()
        cells = [f"{seconds * 1000:,.0f} ms" for seconds in (here, there, there - here)]
        print(f"| {' | '.join([model, *cells])} |", flush=True)


if __name__ == "__main__":
    app.run(main)
