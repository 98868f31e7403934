"""Ranking by any metric, and the trivial predictor in summaries and reports."""

import json

import numpy as np
import pytest

import federated_opt as fo
from tests.helpers import read_csv
from tests.sweep.grids import page_of

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 3))
RARE = X, X[:, 0] + rng.normal(size=len(X)) > 2.6
WEIGHTINGS = {"model.class_weight": [{"1": 1}, "balanced"]}


def misses(y_true, y_pred):
    return np.sum((y_true == 1) & (y_pred[:, 1] < 0.5))


def accuracy(y_true, y_pred):
    return misses(y_true, y_pred)


def neg_error(y_true, y_pred):
    return -misses(y_true, y_pred)


neg_error.higher_is_better = True


def sweep(space, overrides, **arguments):
    tables = {"rounds": 4, "threads": 1, "model": {"name": "linear"}, "sweep": {"space": space}}
    return fo.sweep.run(tables, overrides=overrides, data=RARE, **arguments)


def test_winner_that_finds_no_positive_is_called_no_better_than_trivial(tmp_path):
    result = sweep({"client.learning_rate": [0.05]}, {}, out=tmp_path)
    clients = fo.simulation.split(result.best, data=RARE).values()
    share = 1 - np.concatenate([client.test[1] for client in clients]).mean()
    assert result.baseline["test_accuracy"] == pytest.approx(share)
    for text in (result.leaderboard, page_of(tmp_path)):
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
    assert "<p>client.learning_rate = 1</p>" in page_of(tmp_path)


def test_own_function_has_the_direction_that_it_states_whatever_its_name():
    with pytest.raises(fo.InputError, match=r"Set sweep\.direction"):
        sweep(WEIGHTINGS, {"sweep.metric": f"{__name__}:accuracy"})
    stated = {"sweep.metric": f"{__name__}:neg_error"}
    assert sweep(WEIGHTINGS, stated).best["model"]["class_weight"] == "balanced"
    with pytest.raises(fo.InputError, match="would seek the worst neg_error"):
        sweep(WEIGHTINGS, {**stated, "sweep.direction": "minimize"})


def of_a_pipeline(name, out=None, **keys):
    def train(trial):
        yield {name: trial.params["value"]}

    tables = {"rounds": 1, "sweep": {"space": {"params.value": [1, 2]}, **keys}}
    return fo.sweep.run(tables, pipeline=train, out=out)


def test_pipeline_is_asked_unless_its_figure_has_an_exact_name():
    for name, best in {"val_sparse_categorical_accuracy": 2, "eval_mean_squared_error": 1}.items():
        assert of_a_pipeline(name).winners[0]["score"] == best
    for name in ("neg_mean_squared_error", "val_neg_loss", "one_minus_accuracy"):
        with pytest.raises(fo.InputError, match=r"Set sweep\.direction"):
            of_a_pipeline(name)


@pytest.mark.parametrize("keys", [{}, {"metric": "top_accuracy"}])
def test_folder_goes_on_with_the_direction_that_was_once_guessed(tmp_path, keys):
    of_a_pipeline("top_accuracy", tmp_path, direction="maximize", **keys)
    record = json.loads((tmp_path / "sweep.json").read_text())
    del record["experiment"]["sweep"]["direction"]
    older = {
        k: v for k, v in record.items() if k not in ("higher_is_better", "direction_is_guessed")
    }
    (tmp_path / "sweep.json").write_text(json.dumps(older))
    assert "guessed from the name" in page_of(tmp_path)

    wider = {**keys, "space": {"params.value": [1, 2, 3]}}
    for _ in range(2):
        result = of_a_pipeline("top_accuracy", tmp_path, **wider)
        assert result.winners[0]["score"] == 3 and "guessed from the name" in result.leaderboard
    with pytest.raises(fo.InputError, match="it sought the highest validation_top_accuracy"):
        of_a_pipeline("top_accuracy", tmp_path, direction="minimize", **wider)
    confirmed = of_a_pipeline("top_accuracy", tmp_path, direction="maximize", **wider)
    assert confirmed.trials == result.trials and "guessed" not in confirmed.leaderboard


def test_tables_show_dropped_clients_but_not_absent_ones(tmp_path):
    data = {"wild": (X * [1, 1, 12], X[:, 0]), "tame": (X[:100], X[:100, 0])}
    space = {"client.learning_rate": [1e-4, 0.1]}
    tables = {"rounds": 8, "model": {"name": "linear"}, "cohort": {"drop_rate": 0.2}}
    result = fo.sweep.run({**tables, "sweep": {"space": space}}, data=data, out=tmp_path)
    overrides = {"client.learning_rate": 0.1, "data.validation_fraction": 0.2}
    alone = fo.simulation.run(tables, overrides=overrides, data=data).history_frame()
    lost = (alone.dropped_clients - alone.absent_clients).sum()
    assert lost and alone.absent_clients.any()
    assert [int(row["dropped_clients"]) for row in read_csv(tmp_path / "trials.csv")] == [0, lost]
    assert "dropped" in result.leaderboard and result.trials[1]["reason"] in result.leaderboard
    assert "Dropped clients" in page_of(tmp_path)


@pytest.mark.parametrize("is_a_file", [True, False])
def test_given_validation_rows_rank_the_trials(is_a_file, tmp_path):
    x, y = X[:50], X[:50, 1] > 0
    np.savez(tmp_path / "clean.npz", x=x, y=y)
    keys = {"data.validation_path": tmp_path / "clean.npz"} if is_a_file else {}
    given = {} if is_a_file else {"validation_data": (x, y)}
    result = sweep({"client.learning_rate": [0.05]}, keys, **given)
    kernel, bias = fo.simulation.run(result.best, data=RARE, **given).weights
    assert result.winners[0]["score"] == np.mean((x @ kernel + bias).argmax(1) == y)


def test_trial_is_scored_on_the_weights_that_it_keeps():
    overrides = {"keep_weights": "best", "eval_every": 1, "sweep.metric": "loss", "rounds": 8}
    result = sweep({"server.learning_rate": [30.0]}, overrides)
    alone = fo.simulation.run(result.best, data=RARE)
    assert alone.weights_round < 8
    assert result.winners[0]["score"] == min(row["validation_loss"] for row in alone.history)
    assert result.winners[0]["test_loss"] == alone.metrics["test_loss"]
