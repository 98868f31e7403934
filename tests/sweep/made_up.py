"""Outcomes with given scores, and sweeps of a loss that is a formula."""

import numpy as np

import federated_opt as fo
from federated_opt.sweep.results.outcomes import Metric, Outcome, SeedResult
from federated_opt.sweep.results.ranking import Ranking

ACCURACY = Metric.named("validation_accuracy")
UNIT = {"low": 0.0, "high": 1.0}


def trial(number, candidate, scores, rate=1.0, trivial=None, **fields):
    """As from a pipeline, whose rows are not known."""
    seeds = [
        SeedResult(seed, score=score, test={"test_accuracy": score}, trivial=trivial or {})
        for seed, score in enumerate(scores)
    ]
    experiment = {"server": {"learning_rate": rate}, "sweep": {}}
    return Outcome(experiment, seeds, str(number), {"candidate": candidate}, **fields)


def ranking_of(*trials):
    return Ranking.of_settings(trials, ACCURACY, is_sweep=True)


def noise(*parts):
    """A standard normal number that only these parts decide."""
    return np.random.default_rng([round(part * 1e9) % 2**63 for part in parts]).normal()


def sweep_of(loss, table, out=None, **keys):
    """Sweeps one round of `loss(params, seed)`."""

    def train(trial):
        yield {"loss": loss(trial.params, trial.seed)}

    return fo.sweep.run({"rounds": 1, "sweep": table, **keys}, pipeline=train, out=out)


def verdicts(result):
    return {row["method"]: row["verdict"] for row in result.winners}
