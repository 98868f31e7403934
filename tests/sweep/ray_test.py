"""Sweeps on a real Ray instance, on loopback only."""

import os

import pytest

import federated_opt as fo
from tests import helpers
from tests.sweep.grids import sweep

pytestmark = pytest.mark.tff  # Ray is installed with the main stack.


@pytest.fixture(scope="module")
def address():
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too, this binds to 127.0.0.1.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    )
    import ray
    import ray._private.node

    # Ray's API server queries cloud metadata addresses even with the dashboard off.
    ray._private.node.Node.start_api_server = lambda self, **_: setattr(self, "_webui_url", "")
    context = ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=100 * 2**20,
    )
    yield context.address_info["gcs_address"]
    ray.shutdown()


def test_same_table_with_a_killed_worker_and_no_shared_files(address, grid, tmp_path, monkeypatch):
    import ray

    from federated_opt.sweep.execution.search import Search

    code = tmp_path / "mine.py"
    code.write_text(
        "import tensorflow as tf\n"
        "def build(input_shape, num_outputs):\n"
        "    layers = [tf.keras.layers.Flatten(), tf.keras.layers.Dense(num_outputs)]\n"
        "    return tf.keras.Sequential([tf.keras.Input(input_shape), *layers])\n"
    )
    should_prune, killed = Search.should_prune, []

    def kill_the_workers_once(search, name, observation):
        if not killed:
            code.unlink()  # From here on, only the copy that the driver sent is left.
            killed.extend(
                a["Pid"] for a in ray._private.state.actors().values() if a["State"] == "ALIVE"
            )
            for pid in killed:
                os.kill(pid, 9)
        return should_prune(search, name, observation)

    monkeypatch.setattr(Search, "should_prune", kill_the_workers_once)
    result = sweep(overrides={"model.name": f"{code}:build"}, ray=address)
    assert killed and result.trials == grid.trials


def test_workers_run_the_drivers_code_and_not_their_own_copy(address, tmp_path):
    (tmp_path / "methods.py").write_text(
        "import federated_opt as fo, knobs\n"
        "class Scaled(fo.Algorithm):\n"
        "    def pseudo_gradient(self, server, mean):\n"
        "        return fo.each(lambda d: knobs.FACTOR * d, mean['update'])\n"
    )
    space, results = {"client.learning_rate": [0.1]}, []
    overrides = {"algorithm.name": f"{tmp_path}/methods.py:Scaled", "sweep.metric": "loss"}
    for factor in (1, 2):
        (tmp_path / "knobs.py").write_text(f"FACTOR = {factor}\n")
        results.append(sweep(space, overrides, ray=address).trials[0]["score"])
    here = sweep({**space, "server.learning_rate": [1, 2]}, {"sweep.metric": "loss"})
    assert results == pytest.approx([trial["score"] for trial in here.trials])


def test_command_connects_by_address(address, grid, tmp_path):
    experiment, confirm = grid.folder / "experiment.toml", "--set=sweep.confirm_seeds=1"
    done = helpers.fedopt("sweep", experiment, confirm, "--ray", address, "--out", tmp_path)
    here = sweep(overrides={"sweep.confirm_seeds": 1})
    assert done.returncode == 0 and here.leaderboard in done.stdout
    assert (tmp_path / "trials.csv").read_text() == (grid.folder / "trials.csv").read_text()


def test_address_that_would_start_a_cluster_is_refused():
    with pytest.raises(fo.InputError, match="not HOST:PORT"):
        sweep(ray="local")


def test_budgeted_pipeline_gives_the_table_of_one_machine(address):
    def train(trial):
        rate = trial.client_optimizer.get_config()["learning_rate"]
        for number in range(1, trial.rounds + 1):
            yield {"loss": rate + (1 + rate) ** -number}

    tables = {"rounds": 6, "sweep": {"budget": 250}}
    assert (
        fo.sweep.run(tables, pipeline=train, ray=address).trials
        == fo.sweep.run(tables, pipeline=train).trials
    )
