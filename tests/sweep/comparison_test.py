"""Named candidates, fresh seeds for the winners, and what is measured against a target."""

import shutil

import numpy as np
import pytest

import federated_opt as fo
from federated_opt.experiment import experiment_file
from federated_opt.sweep.execution import trials
from federated_opt.sweep.planning import plan
from federated_opt.sweep.reporting import notes
from federated_opt.sweep.results.entries import Entry
from federated_opt.sweep.results.outcomes import Metric, Outcome, SeedResult
from federated_opt.sweep.results.ranking import Ranking
from tests.helpers import read_csv
from tests.sweep import pipelines
from tests.sweep.grids import GRID, page_of
from tests.sweep.made_up import ranking_of, trial

MOMENTUM = "=<i>FedAvgM"
COMPARISON = {
    **GRID,
    "sweep": {
        "metric": "loss",
        "confirm_seeds": 2,
        "finalists": 2,
        "space": {"client.learning_rate": [0.03, 0.3]},
        "candidates": {
            "FedAvg": {"server.learning_rate": [0.3, 1.0]},
            MOMENTUM: {"server": {"optimizer": "SGDM", "momentum": 0.9, "learning_rate": [0.1, 1]}},
        },
    },
}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    return fo.sweep.run(COMPARISON, out=tmp_path_factory.mktemp("comparison"))


def test_candidates_have_their_own_values_and_share_the_space(compared):
    keys = "candidate", "server.momentum", "server.learning_rate", "client.learning_rate"
    assert {tuple(row[key] for key in keys) for row in compared.trials} == {
        (name, momentum, server_rate, client_rate)
        for name, momentum, rates in (("FedAvg", None, (0.3, 1)), (MOMENTUM, 0.9, (0.1, 1)))
        for server_rate in rates
        for client_rate in (0.03, 0.3)
    }
    assert compared.winners[0]["server.momentum"] == 0.9


def test_candidate_without_ranges_searches_the_declared_ones_and_keeps_its_values():
    candidates = {"Plain": {"server.learning_rate": 1.0, "server.momentum": 0.0}, "Tuned": {}}
    plain, tuned = plan.make({"sweep": {"candidates": candidates}}).candidates
    assert list(plain.space) == ["client.learning_rate"]
    assert list(tuned.space) == ["client.learning_rate", "server.learning_rate", "server.momentum"]


def test_candidates_take_overrides_and_paths_relative_to_their_file(tmp_path):
    path = tmp_path / "sweep.toml"
    path.write_text('[sweep.candidates.A]\ndata.path = "a.csv"\nserver.momentum = 0.5\n')
    tables = experiment_file.load(path, {"sweep.candidates.A.server.momentum": 0.9})
    (arm,) = plan.make(tables).candidates
    assert arm.base["data"]["path"] == str(tmp_path / "a.csv")
    assert arm.base["server"]["momentum"] == 0.9


def test_winners_are_measured_on_seeds_that_the_search_did_not_use(compared):
    first, *fresh = (
        fo.simulation.run(compared.folder / "best.toml", overrides=seed).metrics
        for seed in ({}, {"seed": 1}, {"seed": 2})
    )
    (best,) = (row for row in compared.winners if row["recommended"])
    assert best["search_score"] == first["validation_loss"]
    assert best["score"] == np.mean([metrics["validation_loss"] for metrics in fresh])
    assert best["test_accuracy"] == np.mean([metrics["test_accuracy"] for metrics in fresh])


def test_target_is_added_without_training_and_names_stay_text(compared, tmp_path, monkeypatch):
    folder = shutil.copytree(compared.folder, tmp_path / "sweep")
    monkeypatch.delattr(trials.TrialRunner, "start")
    result = fo.sweep.run(folder / "experiment.toml", overrides={"sweep.target": 9}, out=folder)
    assert result.trials == compared.trials
    best = read_csv(folder / "leaderboard.csv")[0]
    assert (best["candidate"], best["rounds_to_target"]) == (f"'{MOMENTUM}", "2")
    # In each of two rounds, four clients get and return 650 weights of four bytes.
    assert int(best["bytes_to_target"]) == 2 * 4 * 2 * 650 * 4
    page = page_of(folder)
    assert "41.6kB" in page
    assert "on fresh seeds" in page and "Rounds to 9" in page and "<i>" not in page


def test_score_window_averages_the_last_evaluations():
    def train(trial):
        yield from ({"loss": loss, "test_loss": -loss} for loss in (8, 1, 2, 6))

    (winner,) = pipelines.sweep({"score_window": 3, "trials": 1}, train, rounds=4).winners
    assert (winner["score"], winner["test_loss"]) == (3, -6)


def test_lost_repeats_are_run_again_and_damaged_ones_are_named(tmp_path):
    def run():
        return pipelines.sweep({"trials": 2, "confirm_seeds": 2}, out=tmp_path).winners

    winners = run()
    (tmp_path / "confirmation.json").write_text('{"seeds": 2}')
    with pytest.raises(fo.InputError, match=r"confirmation\.json is damaged"):
        run()
    (tmp_path / "confirmation.json").unlink()
    assert "lack some fresh seeds" in page_of(tmp_path)
    assert run() == winners and "unfinished" not in page_of(tmp_path)


@pytest.mark.parametrize(("metric", "sign"), [("validation_accuracy", 1), ("validation_loss", -1)])
def test_rounds_to_the_target_and_good_rates(metric, sign):
    by_seed = [(0.8, 0.1, 0.9), (0.1, 0.7), (0.1, 0.1, 0.6)]
    curves = [[[10 * n, sign * value] for n, value in enumerate(seed, 1)] for seed in by_seed]
    finals = {0.01: 0.6, 0.1: 0.7, 1.0: 0.9, 3.0: 0.8, 10.0: 0.2}
    tried = [trial(0, "A", [sign * v], rate) for rate, v in finals.items()]
    unmetered, metered = (
        Outcome({}, [SeedResult(0, *seed, score=0.5) for seed in zip(curves, sent, strict=True)])
        for sent in ([[], [], []], [[5, 10, 15], [4, 7], [1, 2, 3]])
    )
    metric = Metric.named(metric)
    entries = [Entry(tried, metric), Entry([trial(1, "B", [sign * 1.0], 100.0)], metric)]
    ranking = Ranking(entries, metric, sign * 0.7)
    assert ranking.cost_of_target(unmetered) == (20, None)
    assert ranking.cost_of_target(metered) == (20, 7)
    assert ranking.good_rates(tried[0], "server") == (0.1, 3.0)
    assert ranking.roles_with_swept_rate == ["server"]
    out_of_reach = Ranking(entries[:1], metric, sign * 0.95)
    assert out_of_reach.cost_of_target(metered) == (None, None)
    assert out_of_reach.good_rates(tried[0], "server") is None


@pytest.mark.parametrize("worst", [0.13, 0.16 + 1e-8], ids=["below", "equal but for rounding"])
def test_a_seed_that_learns_nothing_is_not_hidden_in_the_mean(worst):
    trivial = {"validation_accuracy": 0.16}
    steady = trial(0, "A", [0.46, 0.47, 0.47], trivial=trivial)
    unsteady = trial(1, "B", [worst, 0.46, 0.44], trivial=trivial)
    ranking = ranking_of(steady, unsteady)
    assert ranking.verdict(unsteady) == "undecided"
    assert notes.of_any(ranking) == [
        ("For B, 1 of 3 seeds did not beat the trivial predictor.", False, True)
    ]


@pytest.mark.parametrize(
    "epsilons, starts",
    [
        ((1, 1), ["Privacy: epsilon 1 "]),
        (
            (1, 8),
            [
                "No verdict, since the problems differ: A has epsilon 1 ",
                "For A, privacy: epsilon 1 ",
                "For B, privacy: epsilon 8 ",
            ],
        ),
        (
            (None, 8),
            [
                "No verdict, since the problems differ: A has no privacy; B has epsilon 8 ",
                "For B, privacy: epsilon 8 ",
            ],
        ),
    ],
)
def test_privacy_that_all_winners_share_is_stated_once(epsilons, starts):
    rest = {"delta": 1e-4, "sampling": "poisson", "noise_multiplier": 2}
    trials = [
        trial(number, name, [0.5], privacy=epsilon and {"epsilon": epsilon, **rest})
        for number, (name, epsilon) in enumerate(zip("AB", epsilons, strict=True))
    ]
    found = notes.of_any(ranking_of(*trials))
    assert [note.text.partition("at delta")[0] for note in found] == starts
