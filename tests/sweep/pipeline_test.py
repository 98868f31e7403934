"""Sweeps of the user's own loop."""

import pytest

import federated_opt as fo
from tests.sweep.grids import page_of
from tests.sweep.pipelines import bowl, sweep

CODE = """
def train(trial):
    for number in range(1, trial.rounds + 1):
        score = trial.params["width"] * trial.params["scale"] + trial.seed
        yield {"reward": score, "test_reward": -score} if number % 2 == 0 else {}
"""
EXPERIMENT = """
rounds = 4
seed = 10
params.scale = 2
[sweep]
pipeline = "mine:train"
direction = "maximize"
trials = 6
seeds = 2
confirm_seeds = 2
space."params.width" = { low = 1, high = 50 }
"""


def test_named_pipeline_gets_params_and_seeds_and_is_reported(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "sweep.toml").write_text(EXPERIMENT)
    seen = []
    result = fo.sweep.run(tmp_path / "sweep.toml", out=tmp_path / "out", on_trial=seen.append)
    assert seen == result.trials and result.metric == "validation_reward"
    assert all(
        row["score"] == 2 * row["params.width"] + 10.5 and row["rounds"] == 8 for row in seen
    )
    width = max(row["params.width"] for row in seen)
    assert type(width) is int and result.best["params"] == {"scale": 2, "width": width}
    assert result.winners[0]["test_reward"] == -(2 * width + 12.5)
    page = page_of(result.folder)
    assert "your pipeline mine:train" in page and "fo.build_sgdm(" in page
    assert fo.sweep.run(result.folder / "experiment.toml", out=result.folder).trials == seen

    with pytest.raises(fo.InputError, match="the simulator cannot run"):
        fo.simulation.run(result.folder / "best.toml")
    (tmp_path / "mine.py").write_text(CODE.replace("+ trial", "- trial"))
    with pytest.raises(fo.InputError, match=r"mine\.py"):
        fo.sweep.run(tmp_path / "sweep.toml", out=result.folder)


def test_stopped_trial_cleans_up_and_nan_is_divergence():
    open_trials = set()

    def tidy(trial):
        open_trials.add(id(trial))
        try:
            is_wild = trial.client_optimizer.get_config()["learning_rate"] > 1
            yield from [{"loss": float("nan")}] if is_wild else bowl(trial)
        finally:
            open_trials.remove(id(trial))

    rates = [0.002, 0.003, 0.004, 1e-6, 5.0]
    trials = sweep({"prune": True, "space": {"client.learning_rate": rates}}, tidy).trials
    assert [row["status"] for row in trials[2:]] == ["completed", "pruned", "diverged"]
    assert not open_trials


def test_sweep_that_never_got_going_takes_other_settings(tmp_path):
    def two_figures(trial):
        yield from [{"f1": 0.5, "auc": 0.7}] * trial.rounds

    with pytest.raises(fo.InputError, match=r"Set `sweep\.metric` to one of: f1, auc"):
        sweep({"trials": 1}, two_figures, out=tmp_path)
    assert (
        sweep({"trials": 1, "metric": "auc"}, two_figures, out=tmp_path).trials[0]["score"] == 0.7
    )


@pytest.mark.parametrize(
    ("pipeline", "overrides", "message"),
    [
        (lambda trial: {"loss": 1}, {}, "The pipeline returned"),
        (lambda trial: iter([0.5]), {}, "yielded 0.5"),
        (lambda trial: iter([{"loss": 1}] * 2), {}, "ended after 2 of 10"),
        (lambda trial: iter([{"loss": 1}] * 11), {}, "went on after its last round"),
        (lambda trial: iter([{"loss": 1}] + [{}] * 9), {}, "no final score"),
        (lambda trial: iter([{"reward": 1}] * 10), {}, "Set sweep.direction"),
        (lambda trial: iter([{"client_work": {"loss": 1}}] * 10), {}, "flat dictionary"),
        (bowl, {"sweep.metric": "accuracy"}, "no accuracy.*It yielded: loss"),
        (bowl, {"sweep.metric": "test_loss"}, "never rank"),
        (bowl, {"client.batch_size": 8}, "call it `params.batch_size`"),
        (bowl, {"sweep.space.clients_per_round": [2]}, "would have no effect"),
        (bowl, {"sweep.space.params.dropout": {"low": 0, "high": 1}}, "a fraction"),
        (bowl, {"server.optimizer": "fedexp"}, "more than an optimizer"),
        (None, {"params.width": 3}, "Only a pipeline reads"),
    ],
)
def test_mistakes_end_the_sweep_with_their_cause(pipeline, overrides, message):
    with pytest.raises(fo.InputError, match=message):
        sweep({"trials": 2}, pipeline, overrides=overrides)
