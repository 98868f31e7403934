"""User-level differential privacy."""

import dataclasses
from typing import Any

import tensorflow as tf

from federated_opt.aggregators import accounting
from federated_opt.aggregators.accounting import Sampling
from federated_opt.aggregators.base import Aggregator
from federated_opt.aggregators.clip import clipped
from federated_opt.core.errors import InputError
from federated_opt.core.hparams import POSITIVE, Value, hparam
from federated_opt.core.randomness import random_seed
from federated_opt.core.registry import register
from federated_opt.core.round_part import Client, Nest, Server, Weights, each
from federated_opt.core.validation import Range


@register
class DP(Aggregator):
    """DP-FedAvg: clips each update, and adds Gaussian noise to their sum.

        D = (sum(d_i * min(1, C / |d_i|)) + normal(0, noise_multiplier * C)) / m

    `C` is `clip_norm`, and `m` is `clients_per_round`, however many report. Give either
    `noise_multiplier`, or the `epsilon` to spend over all rounds. See [Privacy](privacy.md).
    """

    name = "dp"
    source = "`tff.aggregators.DifferentiallyPrivateFactory`"
    estimates_mean = False
    is_private = True
    fixed_hparams = ("noise_multiplier", "epsilon", "delta")

    clip_norm: Value = hparam(1.0, POSITIVE, search=(0.01, 10.0))
    noise_multiplier: Value = hparam(None)
    epsilon: Value = hparam(None, POSITIVE)
    delta: Value = hparam(1e-5, Range(0, 1, include_low=False))
    _: dataclasses.KW_ONLY
    weighting: str = "uniform"

    def check(self) -> None:
        super().check()
        if self.noise_multiplier is not None and self.epsilon is not None:
            raise InputError("`epsilon` decides the `noise_multiplier`; remove one of them.")
        for name in self.fixed_hparams:
            if callable(value := getattr(self, name)) or isinstance(value, tf.Variable):
                raise InputError(f"The accounting needs one `{name}` for the run; give a number.")

    def calibrated(self, sampling: Sampling) -> "DP":
        """Returns a copy in which a noise multiplier takes the place of a target `epsilon`."""
        if self.noise_multiplier is not None:
            return self
        if self.epsilon is None:
            raise InputError("dp needs a `noise_multiplier`, or the `epsilon` to spend.")
        if not sampling.is_accounted:
            raise InputError(
                "No epsilon holds for cohorts that your own function draws. Give "
                '`noise_multiplier` in place of `epsilon`, or set cohort.sampling = "poisson".'
            )
        noise = accounting.noise_multiplier_for(float(self.epsilon), float(self.delta), sampling)
        return dataclasses.replace(self, noise_multiplier=noise, epsilon=None)

    def privacy(self, sampling: Sampling) -> dict[str, Any]:
        """Returns `epsilon`, `delta`, `sampling`, `accountant` and `noise_multiplier` for a run."""
        noise, delta = float(self.calibrated(sampling).noise_multiplier), float(self.delta)
        spent: dict[str, Any] = {"epsilon": None, "reason": "your own function draws its cohorts"}
        if sampling.is_accounted:
            spent = {"epsilon": accounting.epsilon_of_runs(((noise, sampling),), delta)}
        return {
            **spent,
            "delta": delta,
            "sampling": sampling.kind,
            "accountant": accounting.ACCOUNTANT,
            "noise_multiplier": noise,
        }

    def encode(self, client: Client, update: Weights) -> Nest:
        return clipped(update, self.clip_norm)[0]

    def decode(self, server: Server, messages: Nest) -> Weights:
        if self.noise_multiplier is None:
            raise InputError(
                "Give DP a `noise_multiplier`. To find it from an `epsilon`, call its method "
                "`calibrated` with your `fo.aggregators.Sampling`."
            )
        deviation = self.noise_multiplier * self.clip_norm / server.clients

        def noisy(mean: tf.Tensor) -> tf.Tensor:
            draw = tf.random.stateless_normal(mean.shape, random_seed(), dtype=mean.dtype)
            return mean + deviation * draw

        return each(noisy, messages)
