"""`client.id`, `client.log` and `server.log`."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.rounds.logs import Logbook
from tests import numpy_rounds
from tests.helpers import assert_identical, read_csv
from tests.problems import cohorts_of, regression_clients, run, shared_run

CLIENTS = regression_clients([2, 6, 10, 4])
TABLES = {"rounds": 3, "clients_per_round": 3}


class Logging(fo.Algorithm):
    name = "logging"

    def gradient(self, client, step):
        client.log("step_number", step.number)
        return step.gradient

    def upload(self, client, update):
        client.log("who", client.id)
        client.log("drift", tf.norm(update[0]))
        return {"update": update}

    def pseudo_gradient(self, server, mean):
        server.log("twice_the_round", 2 * server.round)
        return mean["update"]


@pytest.mark.parametrize(
    "keys",
    [{"threads": 2}, {"batched": True}, pytest.param({"engine": "tff"}, marks=pytest.mark.tff)],
)
def test_logged_values_are_columns_and_no_traffic(keys, tmp_path):
    history = run(CLIENTS, {**TABLES, **keys}, algorithm=Logging(), out=tmp_path).history
    cohorts = cohorts_of(CLIENTS, TABLES)
    for row, cohort in zip(history, cohorts, strict=True):
        steps = np.array([len(CLIENTS[i][1]) / 2 for i in cohort])
        assert row["who"] == pytest.approx(np.mean(cohort))
        assert row["step_number"] == pytest.approx(np.mean((steps + 1) / 2))
        assert row["twice_the_round"] == 2 * row["round"]
        assert row["bytes_up"] == row["bytes_down"] == 3 * 12
    updates = [numpy_rounds.local_update(np.ones(3), CLIENTS[i]) for i in cohorts[0]]
    assert history[0]["drift"] == pytest.approx(np.linalg.norm(updates, axis=1).mean(), 1e-5)
    written = read_csv(tmp_path / "metrics.csv")
    assert [float(row["drift"]) for row in written] == [row["drift"] for row in history]


def test_logging_under_privacy_changes_neither_weights_nor_epsilon():
    tables = {**TABLES, "rounds": 12, "aggregator": {"name": "dp", "noise_multiplier": 0.1}}
    tables["clients_per_round"] = 1
    logged, plain = shared_run(CLIENTS, tables, algorithm=Logging()), shared_run(CLIENTS, tables)
    assert_identical(logged.weights, plain.weights)
    assert logged.privacy == plain.privacy
    is_empty = [not row["clients"] for row in logged.history]
    assert any(is_empty) and [np.isnan(row["who"]) for row in logged.history] == is_empty


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("test_loss", 1.0, "kept for the run's own"),
        ("round", 1.0, "kept for the run's own"),
        ("=cmd", 1.0, "letters, digits"),
        ("taken", 1.0, "logged twice"),
        ("vector", [1.0, 2.0], "must be one number"),
    ],
)
def test_value_that_cannot_be_a_column_is_refused(name, value, message):
    logbook = Logbook()
    logbook.page("the server")("taken", 1.0)
    with pytest.raises(fo.InputError, match=message):
        logbook.page("the client")(name, tf.constant(value))
