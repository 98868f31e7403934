"""The built-in algorithms against NumPy, on both engines."""

import numpy as np
import pytest

import federated_opt as fo
from federated_opt.simulation.experiment import settings
from federated_opt.simulation.given import Given
from federated_opt.simulation.resources import Resources
from federated_opt.simulation.trainer import Trainer
from tests.helpers import assert_close, assert_identical
from tests.simulation import problems
from tests.simulation.problems import both_engines, cohorts_of, regression_clients, run

SIZES = np.array([3, 6, 9])
SCAFFOLD = {"algorithm.name": "scaffold"}


def scaffold_in_numpy(clients, cohorts, rate_at, momentum=0.0, uniform=False):
    sizes = np.array([1 if uniform else len(y) for _, y in clients])
    weight, c, c_i = np.ones(3), np.zeros(3), np.zeros((len(clients), 3))
    for cohort in cohorts:
        updates, changes = [], []
        for i in cohort:
            (x, y), local, buffer, distance = clients[i], weight, 0, 0
            for step, first in enumerate(range(0, len(y), 2)):
                gradient = problems.gradient(local, x[first : first + 2], y[first : first + 2])
                buffer = momentum * buffer + gradient
                local = local - rate_at(step) * (buffer + c - c_i[i])
                distance += rate_at(step)
            updates.append(weight - local)
            changes.append(updates[-1] / distance - c)
        c_i[cohort] += changes
        c = c + sizes[cohort] @ np.array(changes) / sizes.sum()
        weight = weight - np.average(updates, 0, sizes[cohort])
    return weight


@both_engines
def test_scaffold_with_momentum_a_schedule_and_partial_cohorts(engine):
    clients = regression_clients(SIZES)
    decay = {"schedule": "exponential", "value": 0.05, "decay_rate": 0.8}
    overrides = {"rounds": 6, "clients_per_round": 2, "threads": 2, "client.momentum": 0.5}
    result = run(clients, {**SCAFFOLD, **overrides, "client.learning_rate": decay}, engine=engine)
    cohorts = cohorts_of(clients, overrides)
    expected = scaffold_in_numpy(clients, cohorts, lambda step: 0.05 * 0.8**step, momentum=0.5)
    assert_close(result.weights[0][:, 0], expected, 1e-5)


def test_scaffold_with_uniform_weights():
    clients, overrides = regression_clients(SIZES), {"rounds": 5, "clients_per_round": 2}
    result = run(clients, {**SCAFFOLD, **overrides, "aggregator.weighting": "uniform"})
    cohorts = cohorts_of(clients, overrides)
    expected = scaffold_in_numpy(clients, cohorts, lambda _: 0.05, uniform=True)
    assert_close(result.weights[0][:, 0], expected, 1e-5)


def test_scaffolds_first_round_is_fedavg():
    clients = regression_clients(SIZES)
    assert_identical(run(clients, SCAFFOLD).weights, run(clients).weights)


def test_scaffold_reaches_the_optimum_that_fedavg_drifts_from():
    clients = regression_clients([8, 8, 8])
    x, y = map(np.concatenate, zip(*clients, strict=True))
    optimum = np.linalg.lstsq(x, y, rcond=None)[0]
    overrides = {"rounds": 60, "client.batch_size": 8, "client.epochs": 10}
    assert_close(run(clients, {**overrides, **SCAFFOLD}).weights[0][:, 0], optimum, 1e-4)
    assert np.abs(run(clients, overrides).weights[0][:, 0] - optimum).max() > 0.01


def test_scaffolds_variates_are_gradients_and_a_dropped_client_changes_none():
    clients = regression_clients(SIZES)
    clients[0][0][0, 0] = np.nan
    tables = {"data": {"test_fraction": 0}, "client": {"batch_size": 9}}
    experiment = settings.Experiment.parse({**tables, "algorithm": {"name": "scaffold"}})
    trainer = Trainer(experiment, Resources(Given(clients, problems.linear_model)))
    for _ in range(3):
        weight = trainer.weights()[0][:, 0]
        trainer.step()
        c_i = trainer.progress.clients.states_of([0, 1, 2]).memory.algorithm[0][..., 0]
        gradients = [problems.gradient(weight, *client) for client in clients[1:]]
        assert_close(c_i, np.array([np.zeros(3), *gradients]), 1e-5)
        assert_close(trainer.progress.server.shared.algorithm[0][:, 0], SIZES @ c_i / 18, 1e-5)


@both_engines
def test_fedexp(engine):
    x, start = np.eye(3, dtype="f"), np.ones(3)
    clients = [(x, np.array([9, 1, 1], "f")), (x, np.array([-6, 2, 1], "f"))]
    updates = np.array([start - problems.local_sgd(start, c, 0.05, 2) for c in clients])
    mean = updates.mean(0)
    rate = (updates**2).sum(1).mean() / (2 * (mean @ mean + 0.002))
    assert rate > 2
    for overrides in (
        {"server.optimizer": "fedexp", "server.epsilon": 0.002},
        {"algorithm.name": "FedExP", "algorithm.epsilon": 0.002},
    ):
        assert_close(run(clients, overrides, engine=engine).weights[0][:, 0], start - rate * mean)
    alone = run(clients[:1], algorithm=fo.algorithms.FedExP())
    assert_close(alone.weights[0][:, 0], start - updates[0])


@pytest.mark.parametrize("name", sorted(fo.Algorithm.registry.built_in.keys() - {"fedavg"}))
def test_built_in_algorithm_meets_the_contract(name):
    fo.testing.check_algorithm(fo.Algorithm.registry.find(name)())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.name": "scafold"}, "Did you mean 'scaffold'"),
        ({"algorithm.epsilon": 0.1}, "epsilon"),
        ({"algorithm.name": "fedexp", "algorithm.epsilon": -1}, r"In \[algorithm\]: `epsilon`"),
        ({"aggregator.weighting": "unifrom"}, "Did you mean 'uniform'"),
        ({**SCAFFOLD, "server.optimizer": "fedexp"}, "cannot be combined with scaffold"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(fo.InputError, match=message):
        run(regression_clients([2]), overrides)
