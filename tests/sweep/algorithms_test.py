"""Algorithms and aggregators in sweeps and reports."""

import pytest

import federated_opt as fo
from tests.sweep.grids import GRID, sweep


class Damped(fo.Algorithm):
    factor: float = fo.hparam(1.0, search=(0.1, 2.0))

    def pseudo_gradient(self, server, mean):
        return fo.each(lambda d: self.factor * d, mean["update"])


def scores(result):
    return [trial["score"] for trial in result.trials]


@pytest.fixture(scope="module")
def by_server_rate():
    return scores(sweep({"server.learning_rate": [0.5, 1.0]}, {"sweep.metric": "loss"}))


def test_keyword_of_a_given_object_is_swept(by_server_rate):
    result = sweep({"algorithm.factor": [0.5, 1.0]}, {"sweep.metric": "loss"}, algorithm=Damped())
    assert scores(result) == pytest.approx(by_server_rate)


def test_algorithms_are_compared_with_their_own_keywords_and_reported(tmp_path, by_server_rate):
    fo.register(Damped)
    space = {"algorithm.name": ["fedavg", "scaffold", "damped"], "algorithm.factor": [0.5, 1.0]}
    result = sweep(space, {"sweep.metric": "loss"}, out=tmp_path)
    by_name = {}
    for trial in result.trials:
        by_name.setdefault(trial["algorithm.name"], []).append(trial["score"])
    assert by_name["damped"] == pytest.approx(by_server_rate)
    assert by_name["fedavg"] == pytest.approx(by_server_rate[1:])
    assert len(by_name["scaffold"]) == 1 and by_name["scaffold"] != by_name["fedavg"]
    page = fo.sweep.report(tmp_path).read_text()
    assert len(result.winners) == 3 and "SCAFFOLD" in page and "damped" in page


def test_declared_range_of_an_algorithm_is_searched():
    result = fo.sweep.run({**GRID, "sweep": {"trials": 3}}, algorithm=Damped())
    factors = {trial["algorithm.factor"] for trial in result.trials}
    assert len(factors) == 3 and all(0.1 <= factor <= 2 for factor in factors)


def test_runs_that_differ_in_their_algorithm_stand_apart_in_a_report(tmp_path):
    tables = {"rounds": 2, "model": {"name": "linear"}}
    for name, algorithm in (("a", None), ("b", Damped(0.5))):
        fo.simulation.run(tables, algorithm=algorithm, out=tmp_path / name)
    page = fo.sweep.report([tmp_path / "a", tmp_path / "b"]).read_text()
    assert "<h2>FedAvg</h2>" in page and "It leads damped by" in page


def test_namesakes_in_two_files_are_ranked_apart(tmp_path):
    (tmp_path / "copy").mkdir()
    for name in ("old.py", "new.py", "copy/new.py"):
        (tmp_path / name).write_text("import federated_opt as fo\nclass Mine(fo.Algorithm): pass\n")
    result = sweep(
        {
            "algorithm.name": [f"{tmp_path}/old.py:Mine", f"{tmp_path}/new.py:Mine"],
            "client.epochs": [1],
        }
    )
    assert len(result.winners) == 2 and "old:Mine" in result.leaderboard
    with pytest.raises(fo.InputError, match="could not be told apart"):
        sweep({"algorithm.name": [f"{tmp_path}/new.py:Mine", f"{tmp_path}/copy/new.py:Mine"]})


def test_baselines_and_a_fixed_server_step_are_not_searched_over_the_server():
    names = ["fedavg", "feddyn", "alone", "pooled"]
    result = fo.sweep.run({**GRID, "sweep": {"trials": 4, "space": {"algorithm.name": names}}})
    assert [trial["status"] for trial in result.trials] == ["completed"] * 4
    searched = [trial["server.learning_rate"] is not None for trial in result.trials]
    assert searched == [True, False, False, False]


def test_baseline_runs_once_beside_all_aggregators_and_the_snippet_is_a_federated_one(tmp_path):
    space = {"algorithm.name": ["fedavg", "pooled"], "aggregator.name": ["mean", "top_k"]}
    result = sweep({**space, "client.epochs": [1]}, out=tmp_path)
    assert [row["method"] for row in result.winners] == ["Pooled", "FedAvg", "FedAvg (top_k)"]
    assert len(result.trials) == 3
    assert "best that has one: FedAvg." in fo.sweep.report(tmp_path).read_text()


def test_trials_are_scored_after_fine_tuning_and_show_their_epsilon(tmp_path):
    space = {"fine_tune.steps": [0, 30], "aggregator.noise_multiplier": [0.5]}
    result = sweep(
        space, {"aggregator.name": "dp", "sweep.metric": "loss", "sweep.seeds": 1}, out=tmp_path
    )
    winner = fo.simulation.run(result.best)
    assert result.best["fine_tune"] == {"steps": 30}
    assert result.winners[0]["score"] == winner.metrics["fine_tuned_validation_loss"]
    assert result.winners[0]["test_loss"] == winner.metrics["fine_tuned_test_loss"]
    assert result.trials[0]["epsilon"] == winner.privacy["epsilon"]
    assert "are not private" in fo.sweep.report(tmp_path).read_text()


def test_wrappers_are_swept_like_other_keys():
    space = {"client.accumulate.steps": [1, 2], "client.cautious": [False, True]}
    result = sweep(space, {"sweep.metric": "loss", "sweep.confirm_seeds": 1})
    (plain,) = sweep({"client.learning_rate": [0.05]}, {"sweep.metric": "loss"}).trials
    scores = [trial["score"] for trial in result.trials]
    assert scores[0] == pytest.approx(plain["score"]) and len(set(scores)) == 4
    assert min(scores) in scores[:2] and "widen" not in result.leaderboard
