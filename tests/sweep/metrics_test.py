"""Ranking by any metric, and the trivial predictor in summaries and reports."""

import numpy as np
import pytest

import federated_opt as fo

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 3))
RARE = X, X[:, 0] + rng.normal(size=len(X)) > 2.6
WEIGHTINGS = {"model.class_weight": [{"1": 1}, "balanced"]}


def misses(y_true, y_pred):
    return np.sum((y_true == 1) & (y_pred[:, 1] < 0.5))


def sweep(space, overrides, **arguments):
    tables = {"rounds": 4, "threads": 1, "model": {"name": "linear"}, "sweep": {"space": space}}
    return fo.sweep.run(tables, overrides=overrides, data=RARE, **arguments)


def test_winner_that_finds_no_positive_is_called_no_better_than_trivial(tmp_path):
    result = sweep({"client.learning_rate": [0.05]}, {}, out=tmp_path)
    clients = fo.simulation.split(result.best, data=RARE).values()
    share = 1 - np.concatenate([client.test[1] for client in clients]).mean()
    assert result.baseline["test_accuracy"] == pytest.approx(share)
    for text in (result.leaderboard, fo.sweep.report(tmp_path).read_text()):
        assert "no better than the trivial predictor" in text and f"{share:.4f}" in text


def test_metric_of_the_sweep_is_computed_and_ranks_it():
    result = sweep(WEIGHTINGS, {"sweep.metric": "Balanced_Accuracy"})
    assert result.metric == "validation_balanced_accuracy"
    assert result.best["model"]["class_weight"] == "balanced"
    assert result.baseline["test_balanced_accuracy"] == 0.5


def test_own_metric_needs_a_direction_which_the_report_keeps(tmp_path):
    own = {"model.metrics": [f"{__name__}:misses", "auc"]}
    with pytest.raises(fo.InputError, match="would seek the worst auc"):
        sweep(WEIGHTINGS, {"sweep.metric": "auc", "sweep.direction": "minimize"})
    with pytest.raises(fo.InputError, match=r"Set sweep\.direction"):
        sweep(WEIGHTINGS, own)
    rates = {"client.learning_rate": [1e-6, 1.0]}
    result = sweep(rates, {**own, "sweep.direction": "maximize"}, out=tmp_path)
    assert (
        result.winners[0]["score"]
        == max(trial["score"] for trial in result.trials)
        > min(trial["score"] for trial in result.trials)
    )
    assert "<p>client.learning_rate = 1</p>" in fo.sweep.report(tmp_path).read_text()


def test_trial_is_scored_on_the_weights_that_it_keeps():
    overrides = {"keep_weights": "best", "eval_every": 1, "sweep.metric": "loss", "rounds": 8}
    result = sweep({"server.learning_rate": [30.0]}, overrides)
    alone = fo.simulation.run(result.best, data=RARE)
    assert alone.weights_round < 8
    assert result.winners[0]["score"] == min(row["validation_loss"] for row in alone.history)
    assert result.winners[0]["test_loss"] == alone.metrics["test_loss"]
