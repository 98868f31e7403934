"""Which trial is handed over, which candidate is recommended, and what is trained for that."""

import collections
import math

import numpy as np
import pytest
from scipy import stats

import federated_opt as fo
from tests.sweep import pipelines
from tests.sweep.grids import page_of
from tests.sweep.made_up import UNIT, noise, ranking_of, sweep_of, trial

EDGE = stats.norm(0.75, 0.05)


def beside_a_cliff(params, seed):
    is_lost = params["x"] > EDGE.mean() + EDGE.std() * noise(seed)
    return math.nan if is_lost else 1 + (params["x"] - 0.8) ** 2


class Calls(list):
    """A loss that notes its calls. They are no part of the code that a folder records."""

    def of(self, loss):
        def noted(params, seed):
            self.append((*params.values(), seed))
            return loss(params, seed)

        return noted


@pytest.mark.parametrize(
    "table",
    [
        {"trials": 15, "space": {"params.x": UNIT}},
        {"trials": 20, "sampler": "random", "space": {"params.x": UNIT, "params.idle": UNIT}},
        {"space": {"params.x": [0.5, 0.6, 0.7, 0.8, 0.9]}},
    ],
    ids=["tpe", "beside a key without effect", "grid"],
)
def test_winner_keeps_clear_of_a_cliff_and_is_still_good(table):
    results = [
        sweep_of(beside_a_cliff, {**table, "confirm_seeds": 5}, seed=100 * n) for n in range(6)
    ]
    winners = [result.best["params"]["x"] for result in results]
    assert EDGE.cdf(winners).mean() < 0.05 and np.median(winners) > 0.45
    assert any("scored best in the search, but" in result.leaderboard for result in results)


def test_without_fresh_seeds_a_winner_beside_a_cliff_gets_a_warning():
    result = sweep_of(beside_a_cliff, {"space": {"params.x": [0.1, 0.7, 0.8]}})
    assert result.best["params"]["x"] == 0.7
    assert "lies beside settings that diverged" in result.warnings[0]


def test_cliff_in_the_product_of_the_rates_is_not_taken_for_one_in_either_rate():
    def train(trial):
        client, server = pipelines.rates_of(trial)
        yield {"loss": math.nan if client * server > 10 else abs(client * server - 0.04)}

    space = {"client.learning_rate": [0.01, 8.0], "server.learning_rate": [0.1, 4.0]}
    result = pipelines.sweep({"space": space, "confirm_seeds": 1}, train, rounds=1)
    assert result.winners[0]["score"] == 0 and "beside" not in result.leaderboard


def test_many_seeds_clear_a_winner_beside_a_sharp_cliff():
    def sharp(params, seed):
        return math.nan if params["x"] > 0.75 else -params["x"]

    table = {"space": {"params.x": [0.1, 0.7, 0.8]}}
    winners = [sweep_of(sharp, {**table, "confirm_seeds": n}).best["params"]["x"] for n in (5, 59)]
    assert winners == [0.1, 0.7]


def test_nothing_is_handed_over_if_nothing_held(tmp_path):
    calls = Calls()
    loss = calls.of(lambda params, seed: math.nan if seed == 2 else params["x"])
    table = {"space": {"params.x": {**UNIT, "points": 20}}, "confirm_seeds": 1}
    assert sweep_of(loss, table, tmp_path).best and (tmp_path / "best.toml").exists()
    result = sweep_of(loss, {**table, "confirm_seeds": 3}, tmp_path)
    assert result.best is None and not (tmp_path / "best.toml").exists()
    assert [(row["status"], row["verdict"]) for row in result.winners] == [("diverged", "")]
    assert "no finalist held" in result.leaderboard and "lower learning rates" in result.leaderboard
    assert sum(seed == 2 for _, seed in calls) == 7
    assert "Nothing held on fresh seeds" in page_of(tmp_path)
    assert sweep_of(loss, table, tmp_path).best is None  # Fewer seeds do not undo what was seen.


def test_of_finalists_that_score_alike_the_one_in_the_broad_region_wins():
    losses = {0: 9, 1: 0.99, 2: 9, 3: 9, 4: 2, 5: 1.1, 6: 1.0, 7: 1.1, 8: 2}

    def loss(params, seed):
        swing = 0.1 * (-1) ** seed * (seed > 0) * (params["x"] == 1)
        return losses[params["x"]] + swing

    result = sweep_of(loss, {"space": {"params.x": list(losses)}, "confirm_seeds": 4})
    assert result.best["params"]["x"] == 6


def test_changing_the_fresh_seeds_trains_only_new_ones(tmp_path):
    calls = Calls()
    loss = calls.of(lambda params, seed: params["x"] + seed)

    def trained(seeds, **more):
        calls.clear()
        table = {"space": {"params.x": [1, 2]}, "confirm_seeds": seeds, **more}
        winner = sweep_of(loss, table, tmp_path).winners[0]
        assert (winner["score"], winner["rounds"]) == (1 + (seeds + 1) / 2, seeds)
        return sorted(calls)

    assert trained(2, finalists=1) == [(1, 0), (1, 1), (1, 2), (2, 0)]
    assert trained(3, finalists=2) == [(1, 3), (2, 1), (2, 2), (2, 3)]
    assert trained(1) == trained(3) == []


def test_failed_finalist_goes_on_from_the_seed_that_failed(tmp_path):
    calls, mended = Calls(), tmp_path / "mended"
    loss = calls.of(lambda params, seed: 1 / (seed != 2 or mended.exists()))
    table = {"space": {"params.x": [1]}, "confirm_seeds": 3}
    assert "every finalist failed" in sweep_of(loss, table, tmp_path).leaderboard
    calls.clear()
    mended.touch()
    assert sweep_of(loss, table, tmp_path).best and calls == [(1, 2), (1, 3)]


@pytest.mark.parametrize("sampler", ["tpe", "random", "gp"])
def test_no_setting_is_trained_twice_and_a_small_space_ends_sooner(sampler, tmp_path):
    calls = Calls()
    loss = calls.of(lambda params, seed: params["a"] + params["b"])
    space = {"params.a": [1, 2, 3, 4], "params.b": {"low": 1, "high": 3}}
    for trials in (7, 30):
        result = sweep_of(loss, {"sampler": sampler, "trials": trials, "space": space}, tmp_path)
        assert len(result.trials) == min(trials, 12)
    assert set(collections.Counter(calls).values()) == {1}
    assert "unfinished" not in page_of(tmp_path)


@pytest.mark.parametrize("default", [0.25, 0.3], ids=["beside the grid", "in the grid"])
def test_gain_is_over_the_defaults_on_the_same_seeds(default):
    calls = Calls()
    loss = calls.of(lambda params, seed: (params["x"] - 0.5) ** 2 + seed)
    table = {"space": {"params.x": [0.1, 0.3, 0.5, 0.7]}, "confirm_seeds": 3}
    result = sweep_of(loss, table, params={"x": default})
    (winner,), gain = result.winners, (default - 0.5) ** 2
    assert (winner["default_score"], winner["tuning_gain"]) == pytest.approx((2 + gain, gain))
    assert f"tuning gained {gain:.3g}" in result.leaderboard
    assert len(set(calls)) == len(calls)


def test_gain_of_a_key_without_effect_is_rarely_claimed():
    table = {"space": {"params.x": [1, 2, 3, 4]}, "confirm_seeds": 5}
    texts = [
        sweep_of(
            lambda p, seed: noise(seed, p["x"]), table, params={"x": 0}, seed=10 * n
        ).leaderboard
        for n in range(12)
    ]
    assert sum("may be chance" in text or "gained nothing" in text for text in texts) >= 11


def test_defaults_keep_a_list_of_one_value_and_are_named_if_they_are_better():
    def loss(params, seed):
        return params["floor"] + params["x"] + 0.01 * noise(seed, params["x"])

    table = {"space": {"params.x": [1, 2], "params.floor": [5]}, "confirm_seeds": 5}
    result = sweep_of(loss, table, params={"x": 0, "floor": 0})
    assert result.winners[0]["tuning_gain"] == pytest.approx(-1, abs=0.05)
    assert any("default settings beat the winner" in warning for warning in result.warnings)


def test_defaults_win_if_the_search_only_fitted_its_own_seed():
    def loss(params, seed):
        return abs(params["x"] - (1.0 if seed == 0 else 0.0))

    table = {"space": {"params.x": [0.0, 0.7, 0.8, 0.9, 1.0]}, "confirm_seeds": 2}
    result = sweep_of(loss, table, params={"x": 0.0})
    assert result.best["params"]["x"] == 0 and "tuning gained nothing" in result.leaderboard


@pytest.mark.parametrize(("gap", "server"), [(0.001, "sgdm"), (0.5, "adam")])
def test_simplest_of_those_that_score_alike_is_recommended(gap, server, tmp_path):
    def train(trial):
        is_plain = trial.server_optimizer.rule.name == "sgdm"
        swing = (0.01 + gap) * (-1) ** trial.seed * is_plain
        yield {"loss": 1 + gap * is_plain + swing + 0.01 * trial.seed}

    space = {"server.optimizer": ["adam", "sgdm"], "client.learning_rate": [0.1]}
    result = pipelines.sweep({"space": space, "confirm_seeds": 4}, train, rounds=1, out=tmp_path)
    assert [row["verdict"] for row in result.winners] == ["best", "undecided"]
    assert [row["server.optimizer"] for row in result.winners if row["recommended"]] == [server]
    assert result.best["server"]["optimizer"] == server
    assert f'[server]\noptimizer = "{server}"' in (tmp_path / "best.toml").read_text()
    assert ("adds the least to plain FedAvg" in result.leaderboard) == (server == "sgdm")


def test_cheaper_method_is_recommended_but_not_at_the_cost_of_privacy():
    def sending(number, name, scores, sent, **fields):
        made = trial(number, name, scores, **fields)
        made.seeds[:] = [seed._replace(traffic=[sent]) for seed in made.seeds]
        return made

    scores, cheap = [0.8, 0.9, 0.85], sending(1, "Cheap", [0.86, 0.82, 0.85], 10)
    ranking = ranking_of(sending(0, "Dear", scores, 99), cheap)
    assert (ranking.best.name, ranking.reason_for_best) == ("1", "it sends the fewest bytes")
    private = sending(0, "Private", scores, 99, privacy={"epsilon": 1, "delta": 1e-5})
    assert ranking_of(private, cheap).best.name == "0"


def test_finalists_need_fresh_seeds():
    with pytest.raises(fo.InputError, match=r"needs `sweep\.confirm_seeds`"):
        pipelines.sweep({"finalists": 2})
