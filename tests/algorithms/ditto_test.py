"""Ditto against NumPy, and against the two methods that it contains."""

import numpy as np
import pytest

import federated_opt as fo
from tests import numpy_rounds, problems
from tests.helpers import assert_close, assert_identical, read_csv
from tests.problems import both_engines, cohorts_of, gradient, regression_clients, shared_run

CLIENTS = regression_clients([3, 6, 9, 14])
TEST = regression_clients([4, 2, 5, 3], seed=1)


def in_numpy(cohorts, mu):
    own = np.ones((len(CLIENTS), 3))

    def pseudo_gradient(weight, cohort, clients, sizes):
        for i in cohort:
            own[i] -= numpy_rounds.local_update(
                own[i], CLIENTS[i], lambda v, x, y: gradient(v, x, y) + mu * (v - weight)
            )
        return np.average([numpy_rounds.local_update(weight, c) for c in clients], 0, sizes)

    return numpy_rounds.train(CLIENTS, cohorts, pseudo_gradient), own


def loss_of(weights):
    pairs = zip(weights, TEST, strict=True)
    return np.mean(np.concatenate([x @ weight - y for weight, (x, y) in pairs]) ** 2)


@both_engines
def test_both_models_and_their_figures_equal_numpy_across_a_resume(engine, tmp_path):
    tables = {"rounds": 5, "clients_per_round": 3, "algorithm": {"name": "ditto", "mu": 0.7}}
    in_order = {"client": {"shuffle": False, "batch_size": 2}}
    arguments = {"data": (CLIENTS, TEST), "model": problems.linear_model, "out": tmp_path}
    for rounds in (2, 5):
        overrides = {**tables, "rounds": rounds, "data.task": "regression"}
        result = fo.simulation.run(in_order, overrides=overrides, engine=engine, **arguments)
    shared, own = in_numpy(cohorts_of(CLIENTS, tables), mu=0.7)
    assert_close(result.weights[0][:, 0], shared, 1e-5)
    assert_close(np.array([result.weights_of(i)[0][:, 0] for i in range(4)]), own, 1e-5)
    assert result.metrics["test_loss"] == pytest.approx(loss_of(own), 1e-5)
    assert result.metrics["global_test_loss"] == pytest.approx(loss_of([shared] * 4), 1e-5)
    last = read_csv(tmp_path / "metrics.csv")[-1]
    assert float(last["global_test_loss"]) == result.metrics["global_test_loss"]
    assert last["bytes_up"] == last["bytes_down"] == "36"
    loaded = fo.simulation.load(tmp_path, model=problems.linear_model, client=2)
    assert_close(loaded.model.get_weights()[0][:, 0], own[2], 1e-5)


def test_shared_model_is_fedavgs_and_without_a_pull_each_client_is_alone():
    tables = {"rounds": 2, "data.test_fraction": 0.3, "client.batch_size": 5}

    def model():
        return problems.noisy_model((3,), 1)

    ditto = shared_run(CLIENTS, {**tables, "algorithm": {"name": "ditto", "mu": 0}}, model, "eager")
    fedavg = shared_run(CLIENTS, tables, model, "eager")
    alone = shared_run(CLIENTS, {**tables, "algorithm.name": "alone"}, model, "eager")
    assert_identical(ditto.weights, fedavg.weights)
    assert ditto.metrics["global_test_loss"] == fedavg.metrics["test_loss"]
    assert_close(ditto.weights_of(3), alone.weights_of(3), 1e-6)
    assert ditto.metrics["test_loss"] == pytest.approx(alone.metrics["test_loss"])


def test_shared_model_that_blows_up_is_no_success():
    tables = {"rounds": 3, "server.learning_rate": 100, "algorithm": {"name": "ditto", "mu": 0}}
    result = shared_run(CLIENTS, tables, engine="eager")
    assert result.status == "diverged" and "for the shared model" in result.reason
