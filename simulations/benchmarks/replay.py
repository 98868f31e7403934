"""Runs budgeted sweeps on stored learning curves, and prints the regret of their winners.

For each task and server optimizer, the file has validation losses by client rate, server rate, seed
and tenth of the run. A pipeline plays them back, so a sweep takes under a second.
"""

import argparse
import logging
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import interpolate

import federated_opt as fo

CURVES = Path(__file__).with_suffix(".npz")
_BLOWN_UP = 100  # Times the trivial predictor's loss.


class Grid:
    """The curves of one task and one server optimizer."""

    def __init__(self, file: np.lib.npyio.NpzFile, task: str, server: str) -> None:
        self._server = server.removesuffix("_cosine")  # A sweep is not told of the decay.
        self._rounds, self._trivial = int(file[f"rounds/{task}"]), float(file[f"trivial/{task}"])
        self._axes = [np.log(file[name]) for name in ("client_rates", f"server_rates/{server}")]
        stored = file[f"loss/{task}/{server}"].astype(float)
        losses = np.fmin(stored, 10 * _BLOWN_UP * self._trivial)
        self._log_losses = interpolate.RegularGridInterpolator(self._axes, np.log(losses))
        self._best = np.minimum(losses[..., -1], self._trivial).mean(axis=-1).min()

    def regret_of_a_sweep(self, runs: int, seed: int) -> float:
        """Returns the share of the best cell's gain that the winner misses, over all seeds."""
        sweep = {"budget": runs * self._rounds, "space": {"server.optimizer": [self._server]}}
        experiment = {"seed": seed, "rounds": self._rounds, "sweep": sweep}
        if (best := fo.sweep.run(experiment, pipeline=self._play).best) is None:
            return 1.0
        ends = self._curves(best["client"], best["server"])[:, -1]
        return (np.minimum(ends, self._trivial).mean() - self._best) / (self._trivial - self._best)

    def _play(self, trial: fo.sweep.Trial) -> Iterator[dict[str, float]]:
        by_seed = self._curves(
            trial.client_optimizer.get_config(), trial.server_optimizer.get_config()
        )
        for loss in by_seed[trial.seed % len(by_seed)]:
            yield from [{}] * (trial.rounds // 10 - 1)
            yield {"loss": loss if loss < _BLOWN_UP * self._trivial else np.nan}

    def _curves(self, *optimizers: dict) -> np.ndarray:
        """A rate beyond the grid counts as the one at its edge."""
        pairs = zip(optimizers, self._axes, strict=True)
        place = [np.clip(np.log(own["learning_rate"]), axis[0], axis[-1]) for own, axis in pairs]
        return np.exp(self._log_losses(place)[0])


def main() -> None:
    """Prints a row for each budget."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, default=CURVES)
    parser.add_argument("--runs", type=int, nargs="+", default=[3, 5, 10, 20])
    parser.add_argument("--seeds", type=int, default=8)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    file = np.load(options.curves)
    grids = [Grid(file, *name.split("/")[1:]) for name in file if name.startswith("loss/")]
    for runs in options.runs:
        regrets = [g.regret_of_a_sweep(runs, seed) for g in grids for seed in range(options.seeds)]
        print(f"{runs} runs: mean regret {statistics.fmean(regrets):.3f}", flush=True)


if __name__ == "__main__":
    main()
