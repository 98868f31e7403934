"""`on_round` and TensorBoard, for trials."""

import pytest
import tensorflow as tf

import federated_opt as fo
from tests.sweep import pipelines
from tests.sweep.grids import GRID


def events_in(folder, tag):
    (path,) = folder.iterdir()
    events = tf.compat.v1.train.summary_iterator(str(path))
    return {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == tag}


@pytest.mark.parametrize("count", [2, 16], ids=["side by side", "as one batch"])
def test_every_round_is_shown_once(count, tmp_path):
    space = {"client.learning_rate": {"low": 0.1, "high": 0.3, "points": count}}
    sweep, rows = {"space": space, "confirm_seeds": 1, "finalists": 2}, []
    tables = {**GRID, "tensorboard": True, "sweep": sweep}
    result = fo.sweep.run(tables, out=tmp_path, on_round=rows.append)
    assert len(rows) == len({(r["trial"], r["seed"], r["round"]) for r in rows}) == 4 * (count + 3)
    for trial in result.trials:
        own = [row for row in rows if (row["trial"], row["seed"]) == (trial["trial"], 0)]
        assert own[-1]["validation_accuracy"] == trial["score"]
        assert own[0]["client.learning_rate"] == trial["client.learning_rate"]
        logged = events_in(tmp_path / f"tensorboard/trial-{trial['trial']}/seed-0", "train_loss")
        assert logged == pytest.approx({row["round"]: row["train_loss"] for row in own})
    assert {row["client.learning_rate"] for row in rows if row["trial"] is None} == {0.05}


def test_error_in_the_callback_stops_the_sweep_and_fails_no_trial(tmp_path):
    def run(on_round):
        arguments = {"overrides": {"tensorboard": True}, "out": tmp_path, "on_round": on_round}
        return pipelines.sweep({"trials": 2}, **arguments)

    with pytest.raises(ZeroDivisionError):
        run(lambda row: 1 / ((row["trial"], row["round"]) != (1, 5)))
    rows = []
    assert [trial["status"] for trial in run(rows.append).trials] == ["completed"] * 2
    logged = events_in(tmp_path / "tensorboard/trial-1/seed-0", "loss")
    assert logged == pytest.approx({row["round"]: row["loss"] for row in rows}) and len(rows) == 10
