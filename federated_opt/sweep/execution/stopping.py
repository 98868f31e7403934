"""Stops a trial only once it can no longer win, so that a slow start counts for nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from federated_opt.experiment import experiment_file
from federated_opt.experiment.metric_names import Metric
from federated_opt.sweep.results.outcomes import Outcome

Curve = Sequence[Sequence[float]]  # `[round, metric]` for each evaluation.
_FEWEST_EVALUATIONS = 3


def is_hopeless(
    curve: Curve, experiment: Mapping[str, Any], evidence: Sequence[Outcome], metric: Metric
) -> bool:
    """Returns whether a trial would miss its candidate's best final figure on any fair hope.

    One hope is its own pace. The other is the most that a completed trial gained after this round,
    which allows for whatever such runs owe to their later rounds. Small cohorts make a curve jump,
    so a trial may also gain as much as its own worst setback.
    """
    completed = [_falling(o.curves[0], metric) for o in evidence if o.status == "completed"]
    if len(curve) < _FEWEST_EVALUATIONS or not completed:
        return False
    rounds, values = _falling(curve, metric)
    now, end = rounds[-1], completed[0][0][-1]
    if now < end / 4:
        return False
    keeps_best = experiment.get("keep_weights") == "best"
    target = min(own.min() if keeps_best else own[-1] for _, own in completed)
    reached = values.min() if keeps_best else values[-2:].min()  # One bad evaluation is no proof.
    if _follows_a_schedule(experiment):
        # A warm-up hides a trial's pace, and a rate that has yet to decay hides its level.
        start = max(own[0] for _, own in completed)
        if now < end / 2 or reached < (start + target) / 2:
            return False
    late_gain = max(np.interp(now, *other) - other[1][-1] for other in completed)
    setback = max(np.diff(values).max(), 0)
    return bool(reached - max(_own_gain(rounds, values, end), late_gain, 0) - setback > target)


def likely_end(outcome: Outcome, end: float, metric: Metric) -> float:
    """Guesses what a stopped trial would have come to, as a figure that is better when lower."""
    rounds, values = _falling(outcome.curves[0], metric)
    return values[-2:].mean() - max(_own_gain(rounds, values, end), 0) / 2


def _falling(curve: Curve, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
    rounds, values = np.transpose(curve)
    return rounds, metric.sign * values


def _own_gain(rounds: np.ndarray, values: np.ndarray, end: float) -> float:
    """Extends a curve by what it gained while its rounds last doubled.

    That gain doubles each time for a straight line, and stays for a curve that is flattening.
    """
    now = rounds[-1]
    half = max(now / 2, rounds[0])
    if half == now:
        return 0.0
    gain = np.interp(half, rounds, values) - values[-1]
    growth = 2.0
    if (
        now / 4 >= rounds[0]
        and (before := np.interp(now / 4, rounds, values) - values[-1] - gain) > 0
    ):
        growth = float(np.clip(gain / before, 1.01, 2))
    power = math.log2(growth)
    return gain * (end**power - now**power) / (now**power - half**power)


def _follows_a_schedule(experiment: Mapping[str, Any]) -> bool:
    by_round = experiment.get("client", {}).get("schedule_by") == "round"
    return any(
        (key.endswith(".schedule") or str(value).startswith("one_cycle"))
        and (by_round or not key.startswith("client."))
        for key, value in experiment_file.flatten(experiment)
    )
