"""Writes the trajectories of Adafactor, Muon and schedule-free AdamW.

Run it where `optax`, `torch` and `schedulefree` are installed. It imports nothing of this project.
"""

import importlib.metadata
import json
from pathlib import Path

import jax
import numpy as np
import optax
import schedulefree
import torch

jax.config.update("jax_enable_x64", True)
RNG = np.random.default_rng(0)
SHAPES = [(), (3,), (3, 4), (5, 2), (2, 2, 2, 3)]
WEIGHTS, *GRADIENTS = [[RNG.integers(-256, 256, s) / 128 for s in SHAPES] for _ in range(9)]


def by_optax(optimizer):
    weights = [jax.numpy.asarray(w) for w in WEIGHTS]
    state = optimizer.init(weights)
    for gradients in GRADIENTS:
        updates, state = optimizer.update([jax.numpy.asarray(g) for g in gradients], state, weights)
        weights = optax.apply_updates(weights, updates)
        yield weights


def by_torch(make, last=lambda optimizers: None):
    weights = [torch.tensor(w) for w in WEIGHTS]
    optimizers = make(weights)
    for gradients in GRADIENTS:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = torch.tensor(gradient)
        for optimizer in optimizers:
            optimizer.step()
        yield [w.numpy().copy() for w in weights]
    if last(optimizers):
        yield [w.numpy().copy() for w in weights]


def schedule_free(weights):
    optimizer = schedulefree.AdamWScheduleFree(
        weights, 0.1, (0.8, 0.95), eps=0.01, weight_decay=0.2, warmup_steps=3
    )
    optimizer.train()
    return [optimizer]


def plain(steps):
    rounded = np.vectorize(lambda value: float(f"{value:.12g}"))
    return [[rounded(np.asarray(leaf)).tolist() for leaf in step] for step in steps]


def case(name, source, kwargs, steps):
    package = source.partition(".")[0]
    expected = plain(steps)
    return {
        "name": name,
        "source": f"{package}=={importlib.metadata.version(package)} {source}",
        "kwargs": kwargs,
        "weights": plain([WEIGHTS])[0],
        "gradients": plain(GRADIENTS),
        "expected": expected[: len(GRADIENTS)],
        "evaluation": expected[-1],
        "rtol": 1e-5,
        "atol": 1e-5,
    }


CASES = {
    "adafactor": [
        case(
            "factored",
            "optax.adafactor",
            {
                "learning_rate": 0.1,
                "epsilon_1": 0.01,
                "clip_threshold": 0.9,
                "relative_step": False,
            },
            by_optax(optax.adafactor(0.1, 1, eps=0.01, clipping_threshold=0.9)),
        ),
        case(
            "relative_step_and_decay",
            "torch.optim.Adafactor",
            {"learning_rate": 0.6, "beta_2_decay": -0.5, "weight_decay": 0.1},
            by_torch(lambda w: [torch.optim.Adafactor(w, 0.6, -0.5, weight_decay=0.1)]),
        ),
    ],
    "muon": [
        case(
            "without_nesterov",
            "optax.contrib.muon",
            {"learning_rate": 0.1, "momentum": 0.8, "nesterov": False, "weight_decay": 0.2},
            by_optax(
                optax.contrib.muon(
                    0.1, beta=0.8, nesterov=False, weight_decay=0.2, adam_weight_decay=0.2
                )
            ),
        )
    ],
    "schedule_free_adamw": [
        case(
            "warmup",
            "schedulefree.AdamWScheduleFree",
            {"learning_rate": 0.1, "beta_1": 0.8, "beta_2": 0.95, "epsilon": 0.01}
            | {"weight_decay": 0.2, "warmup_steps": 3},
            by_torch(schedule_free, last=lambda optimizers: optimizers[0].eval() or True),
        ),
        case(
            "no_warmup",
            "optax.contrib.schedule_free_adamw",
            {"learning_rate": 0.1, "weight_decay": 0.2},
            by_optax(optax.contrib.schedule_free_adamw(0.1, weight_decay=0.2)),
        )
        | {"evaluation": None},
    ],
}
for rule, cases in CASES.items():
    content = json.dumps({"builder": f"build_{rule}", "cases": cases})
    Path(__file__).with_name(f"{rule}.json").write_text(content + "\n")
