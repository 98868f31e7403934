"""The study's stored learning curves, and the regret that they give. It needs no TensorFlow."""

from pathlib import Path

import pandas as pd

FILE = Path(__file__).with_name("curves.csv")
TRIVIAL = "trivial"
TUNED = ("FedAvg", "FedAdam", "RMSprop")
SEEDS = (0, 1, 2)
# No constant of `auto` was chosen on these tasks.
HELD_BACK = (
    *("Normalized", "Silos", "Convolutions", "Pretrained", "Frozen"),
    *("Tumours", "Counts", "Waves", "Noise", "Pairs"),
)
KEYS = ["task", "method", "client_rate", "server_rate", "seed"]
LOSSES = [f"loss_{fifth}" for fifth in range(1, 6)]  # The test loss after each fifth of a run.
COLUMNS = [*KEYS, *LOSSES, "accuracy", "seconds"]


def read(path: Path = FILE) -> pd.DataFrame:
    """Returns a row for each run. A method whose rates were not tuned has zeros for them."""
    return pd.read_csv(path) if path.exists() else pd.DataFrame(columns=COLUMNS)


def final_losses(runs: pd.DataFrame) -> pd.Series:
    """Returns the mean over the seeds for each task, method and pair of rates that has all seeds.

    A seed that diverged, or that ended behind the trivial predictor, counts as that predictor.
    """
    by_seed = runs[runs.method == TRIVIAL].set_index(["task", "seed"])[LOSSES[-1]]
    trivial = by_seed.loc[list(zip(runs.task, runs.seed, strict=True))].to_numpy()
    final = runs[LOSSES[-1]].where(runs[LOSSES[-1]] < trivial, trivial)
    cells = final.groupby([runs[key] for key in KEYS[:-1]], sort=False)
    return cells.mean()[cells.size() == len(SEEDS)]


def regrets(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns `(loss - best) / (trivial - best)` by task and method, each at its best rates."""
    losses = final_losses(runs).groupby(["task", "method"]).min().unstack()
    best = losses[list(TUNED)].min(axis=1)
    gain = losses.pop(TRIVIAL) - best
    return losses.sub(best, axis=0).div(gain, axis=0)


if __name__ == "__main__":
    print(regrets(read()).round(3).to_string())
