"""Which runs count as diverged."""

import numpy as np
import pandas as pd
import pytest

import federated_opt as fo
from tests.helpers import assert_identical
from tests.simulation.problems import regression_clients, run


def test_one_round_of_only_bad_clients_is_no_divergence():
    clients = regression_clients([4] * 6)
    clients[0][0][0, 0] = np.inf
    result = run(clients, {"rounds": 20, "clients_per_round": 1})
    assert result.status == "completed" and sum(row["dropped_clients"] for row in result.history)


@pytest.mark.parametrize(
    "overrides",
    [
        {"client.learning_rate": 1e30},
        {"client.learning_rate": 30},
        {"server.learning_rate": 1e4},
        {"server.learning_rate": 1e4, "rounds": 1},
    ],
)
def test_blow_up_stops_the_run(overrides):
    result = fo.simulation.run({"clients_per_round": 5}, overrides=overrides)
    assert result.status == "diverged" and result.rounds <= 4 and result.reason


def test_collapse_is_divergence_but_standing_still_is_not():
    def run_at(rate):
        tables = {"rounds": 30, "data": {"clients": 30, "alpha": 0.3}}
        return fo.simulation.run(tables, overrides={"server.learning_rate": rate})

    assert run_at(30).status == "diverged"
    assert run_at(1e-6).status == "completed"


def test_short_run_that_ends_at_chance_has_diverged_but_may_be_continued(tmp_path):
    def run_for(rounds, out=None):
        return fo.simulation.run({"rounds": rounds, "server": {"learning_rate": 30}}, out=out)

    result = run_for(9, tmp_path)
    assert result.status == "diverged" and "no better than the trivial" in result.reason
    assert run_for(9, tmp_path).status == "diverged"
    longer = run_for(10, tmp_path)
    assert longer.rounds == 10
    assert_identical(longer.weights, run_for(10).weights)


def test_run_that_blew_up_stays_where_it_stopped(tmp_path):
    tables = {"server": {"learning_rate": 1e4}}
    first, second = (fo.simulation.run({**tables, "rounds": n}, out=tmp_path) for n in (20, 30))
    assert (second.status, second.rounds, second.reason) == ("diverged", first.rounds, first.reason)


def test_high_loss_is_no_divergence_while_the_model_classifies_well():
    overrides = {"model.name": "linear", "client.learning_rate": 30, "rounds": 5}
    result = fo.simulation.run(overrides=overrides)
    assert max(row["train_loss"] for row in result.history) > 2 * np.log(10)
    assert result.status == "completed" and result.metrics["test_accuracy"] > 0.7


def test_outlier_in_a_cohort_is_no_divergence():
    table = pd.DataFrame({"a": np.arange(2000) % 7, "y": np.where(np.arange(2000) == 7, 1e6, 0.5)})
    overrides = {"data.clients": 200, "data.test_fraction": 0, "model.name": "linear"}
    overrides.update({"client.learning_rate": 0, "clients_per_round": 1, "rounds": 400})
    result = fo.simulation.run(overrides=overrides, data=table)
    assert max(row["train_loss"] for row in result.history) > 150
    assert result.status == "completed"
