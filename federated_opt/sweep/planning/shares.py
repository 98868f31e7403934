"""How a candidate's share of `sweep.budget` is divided. Loads no TensorFlow."""

from typing import NamedTuple

from federated_opt.sweep.planning.dimensions import Sweep

RUN_OFF_TRIALS = 3
# A run-off gets one seed from 12 whole trials on, and another for every 7 more.
_TRIALS_BEFORE_A_RUN_OFF, _TRIALS_FOR_A_SEED, _MOST_SEEDS = 5, 7, 5


class Share(NamedTuple):
    """One candidate's rounds, apart from what it pays for a scout.

    Attributes:
        trial: The rounds of a whole trial, over all its seeds.
        run_off_seeds: The fresh seeds that are set aside for each of its best trials.
    """

    rounds: int
    trial: int
    run_off_seeds: int

    @classmethod
    def of(cls, sweep: Sweep, rivals: int, rounds: int, scout: int, is_endless: bool) -> "Share":
        """Takes the rounds of one run, and whether there is no end to the settings to try."""
        trial = rounds * sweep.seeds
        whole = (sweep.budget or (sweep.trials or 0) * trial) // rivals
        # With more seeds in each trial, or a confirmation, one seed's luck cannot decide anyway.
        rests_on_one_seed = sweep.seeds == 1 and not sweep.confirm_seeds
        seeds = 0
        if sweep.budget and sweep.sampler == "gp" and rests_on_one_seed and is_endless:
            seeds = (whole // trial - _TRIALS_BEFORE_A_RUN_OFF) // _TRIALS_FOR_A_SEED
        return cls(whole - scout, trial, min(max(seeds, 0), _MOST_SEEDS))

    @property
    def for_trials(self) -> int:
        """What the search may spend."""
        return self.rounds - RUN_OFF_TRIALS * self.run_off_seeds * self.trial

    def seeds_left_after(self, spent: int) -> int:
        """Returns the run-off's seeds. A search that began without one may have spent them."""
        return max(
            0, min(self.run_off_seeds, (self.rounds - spent) // (RUN_OFF_TRIALS * self.trial))
        )
