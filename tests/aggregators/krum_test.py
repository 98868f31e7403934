"""Krum against NumPy."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

import federated_opt as fo
from tests import numpy_rounds
from tests.helpers import assert_close
from tests.problems import regression_clients, run, shared_run


def scores(updates, attackers):
    nearest = len(updates) - attackers - 2
    return [
        sum(sorted(np.sum((own - other) ** 2) for other in np.delete(updates, i, 0))[:nearest])
        for i, own in enumerate(updates)
    ]


@hypothesis.given(
    strategies.integers(0, 3),
    strategies.integers(0, 4),
    strategies.sampled_from([1, 1e3, 1e30]),
    strategies.integers(0, 999),
)
def test_takes_the_update_with_the_lowest_score(attackers, extra, strength, seed):
    updates = np.random.default_rng(seed).normal(size=(2 * attackers + 3 + extra, 7))
    updates[:attackers] *= strength
    messages = tf.constant(updates[:, :6].reshape(-1, 2, 3)), tf.constant(updates[:, 6])
    chosen = np.append(*fo.aggregators.Krum(attackers).decode(None, messages))
    expected = scores(updates, attackers)
    [place] = np.flatnonzero((updates == chosen).all(1))
    assert expected[place] == pytest.approx(min(expected))


def test_run_withstands_a_wild_client():
    clients = regression_clients([4, 6, 8, 5, 7, 9])
    clients[2][1][:] = 1e4

    def krum(weight, cohort, own, sizes):
        updates = np.array([numpy_rounds.local_update(weight, client) for client in own])
        return updates[np.argmin(scores(updates, 1))]

    result = shared_run(clients, {"rounds": 3, "aggregator.name": "krum"})
    assert result.status == "completed"
    assert_close(result.weights[0][:, 0], numpy_rounds.train(clients, [range(6)] * 3, krum), 1e-5)


def test_cohort_too_small_for_the_attackers_is_refused():
    with pytest.raises(fo.InputError, match="needs cohorts of 7 clients"):
        run(regression_clients([2] * 6), {"aggregator": {"name": "krum", "attackers": 2}})
