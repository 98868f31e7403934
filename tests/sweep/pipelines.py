"""Pipelines with made-up figures, whose optimum is known and which train in no time."""

import math

import federated_opt as fo

RATES = {"low": 1e-4, "high": 1.0, "log": True}
BOTH_RATES = {"client.learning_rate": RATES, "server.learning_rate": RATES}


def rates_of(trial):
    optimizers = trial.client_optimizer, trial.server_optimizer
    return [optimizer.get_config()["learning_rate"] for optimizer in optimizers]


def distance(rates, best=(3e-3, 0.02)):
    """In decades."""
    return math.hypot(*(math.log10(rate / aim) for rate, aim in zip(rates, best, strict=True)))


def bowl(trial):
    """Each server optimizer has the same optimum, on a floor of its own."""
    floor = {"adamw": 0.1, "fed_yogi": 0.2}.get(trial.server_optimizer.rule.name, 0)
    level = floor + 0.1 * distance(rates_of(trial)) ** 2
    for number in range(1, trial.rounds + 1):
        yield {"loss": level + 0.01 / number}


def sweep(table, pipeline=bowl, rounds=10, **arguments):
    return fo.sweep.run({"rounds": rounds, "sweep": table}, pipeline=pipeline, **arguments)
