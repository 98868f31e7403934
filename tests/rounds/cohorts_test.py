"""Local steps, stragglers, clients that drop out, and Poisson cohorts."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import federated_opt as fo
from federated_opt.rounds import cohorts
from tests import numpy_rounds, problems
from tests.helpers import assert_close
from tests.problems import (
    both_engines,
    cohorts_of,
    draws,
    gradient,
    regression_clients,
    run,
    shared_run,
)

CLIENTS = regression_clients([3, 7, 10, 4])
SIX = regression_clients([4] * 6)


@both_engines
def test_steps_run_across_epochs_and_rounds_and_stragglers_stop_early(engine):
    client = {"steps": 3, "batch_size": 2, "shuffle": False}
    tables = {
        "rounds": 8,
        "clients_per_round": 4,
        "cohort": {"straggler_rate": 0.5},
        "client": client,
    }
    weight, counts = np.ones(3), set()
    for index, (jobs, _) in enumerate(draws(CLIENTS, tables)):
        scaled, steps = [], []
        for job, own in zip(jobs, CLIENTS, strict=True):
            batches, local, (_, begin, end) = numpy_rounds.batches(own), weight, job.span
            steps.append(0)
            while begin < end:
                x, y = batches[(3 * index + steps[-1]) % len(batches)]
                local, begin = local - 0.05 * gradient(local, x, y), begin + len(y)
                steps[-1] += 1
            scaled.append((weight - local) / steps[-1])
        sizes = [len(y) for _, y in CLIENTS]
        weight = weight - np.average(steps, 0, sizes) * np.average(scaled, 0, sizes)
        counts.update(steps)
    assert counts == {1, 2, 3}
    # FedNova shows that an algorithm is told the steps that were really taken.
    result = shared_run(CLIENTS, {**tables, "algorithm.name": "fednova"}, engine=engine)
    assert_close(result.weights[0][:, 0], weight, 1e-5)


@both_engines
def test_poisson_cohorts_with_dropouts_and_empty_rounds(engine):
    tables = {
        "rounds": 14,
        "clients_per_round": 2,
        "cohort": {"sampling": "poisson", "drop_rate": 0.4},
    }
    reporting = cohorts_of(CLIENTS, tables)
    assert {0, 1, 2} <= set(map(len, reporting))
    expected = numpy_rounds.feddyn(CLIENTS, [cohort for cohort in reporting if cohort], alpha=0.5)
    method = {"threads": 2, "algorithm": {"name": "feddyn", "alpha": 0.5}}
    result = shared_run(CLIENTS, {**tables, **method}, engine=engine)
    assert result.status == "completed"
    assert_close(result.weights[0][:, 0], expected, 1e-5)
    for row, cohort in zip(result.history, reporting, strict=True):
        assert row["clients"] - row["dropped_clients"] == len(cohort) == row["bytes_up"] / 12
        assert row["bytes_down"] == 12 * row["clients"]


def test_clients_take_part_drop_out_and_straggle_at_their_rates():
    conditions = {"sampling": "poisson", "drop_rate": 0.25, "straggler_rate": 0.4}
    tables = {
        "rounds": 1000,
        "clients_per_round": 8,
        "cohort": conditions,
        "client": {"batch_size": 1},
    }
    found = draws(regression_clients([5] * 40), tables)
    sizes = [len(jobs) + absent for jobs, absent in found]
    assert np.mean(sizes) == pytest.approx(8, abs=0.3)
    assert np.var(sizes) == pytest.approx(40 * 0.2 * 0.8, rel=0.15)
    assert sum(absent for _, absent in found) / sum(sizes) == pytest.approx(0.25, abs=0.02)
    steps = np.array([job.span[2] for jobs, _ in found for job in jobs])
    assert np.bincount(steps) / len(steps) == pytest.approx([0, 0.1, 0.1, 0.1, 0.1, 0.6], abs=0.02)


@hypothesis.given(*[strategies.integers(1, 12)] * 3, strategies.booleans())
def test_steps_of_whole_epochs_are_those_epochs(rows, batch_size, epochs, shuffle):
    def work(**length):
        local = cohorts.LocalSteps(batch_size, shuffle=shuffle, **length)
        order, span = local.plan(np.arange(rows), np.random.default_rng(0), rounds_done=3)
        return order.tolist(), span

    assert work(steps=epochs * -(-rows // batch_size)) == work(epochs=epochs)


def test_steps_beside_epochs_are_refused():
    with pytest.raises(fo.InputError, match="takes the place of"):
        run(CLIENTS, {"client.steps": 3, "client.epochs": 2})


SAMPLER = """
def shifts(round, clients, size, rng):
    return [] if round == 3 else [round % clients, 2 + rng.integers(2)][: 1 + (round % 4 < 2)]
"""


def test_users_function_chooses_the_cohorts_and_gets_no_epsilon(tmp_path):
    (tmp_path / "who.py").write_text(SAMPLER)
    tables = {"rounds": 2, "cohort.sampling": f"{tmp_path}/who.py:shifts"}
    run(CLIENTS, tables, out=tmp_path / "run")
    result = run(CLIENTS, {**tables, "rounds": 4}, out=tmp_path / "run")
    assert [row["clients"] for row in result.history] == [2, 1, 0, 2]
    options = [
        numpy_rounds.fedsam(CLIENTS, [[1, first], [2], [0, second]], rho=0)
        for first in (2, 3)
        for second in (2, 3)
    ]
    assert np.abs(result.weights[0][:, 0] - options).max(1).min() < 1e-5

    private = {**tables, "aggregator.name": "dp"}
    noisy = {**private, "aggregator.noise_multiplier": 0.1}
    spent = shared_run(CLIENTS, noisy, engine="eager").privacy
    assert spent["epsilon"] is None and "your own function" in spent["reason"]
    with pytest.raises(fo.InputError, match="No epsilon holds"):
        run(CLIENTS, {**private, "aggregator.epsilon": 2})
    (tmp_path / "who.py").write_text(SAMPLER.replace("== 3", "== 1"))
    with pytest.raises(fo.InputError, match=r"who\.py has changed"):
        run(CLIENTS, {**tables, "rounds": 5}, out=tmp_path / "run")


@pytest.mark.parametrize("found", [[0, 0], [4], [-1], [0.5], [True, False], 2, None, [[0]], "ab"])
def test_cohort_that_is_no_set_of_clients_is_refused(found):
    plan = cohorts.Cohorts(0, 4, 2, cohorts.LocalSteps(2), lambda *_: found)
    with pytest.raises(fo.InputError, match="different whole numbers from 0 to 3"):
        plan.draw(np.arange, 0)


def pairs(round, clients, size, rng):
    return [0, 1]


def mostly_all(round, clients, size, rng):
    return range(2 if round == 2 else clients)


def test_aggregator_goes_by_the_cohorts_that_a_users_function_gives(caplog):
    def run_with(sampler, **tables):
        sampling = {"rounds": 3, "cohort.sampling": f"{__name__}:{sampler}"}
        return problems.shared_run(SIX, {**sampling, "aggregator.name": "krum", **tables})

    with pytest.raises(fo.InputError, match="these have 2"):
        run_with("pairs")
    with pytest.raises(fo.InputError, match="a cohort of 2 is too small"):
        run_with("pairs", **{"aggregator.name": "clip", "algorithm.name": "mime"})
    assert run_with("mostly_all", clients_per_round=3).status == "completed"
    assert "too few clients to be protected" in caplog.text


def test_fault_in_a_users_function_names_the_key_and_the_round():
    plan = cohorts.Cohorts(0, 4, 2, cohorts.LocalSteps(2), lambda round: [0])
    with pytest.raises(fo.InputError, match=r"`cohort\.sampling` .* in round 1: TypeError"):
        plan.usual_size(rounds=5)
