"""Runs and sweeps on a real Ray instance, on loopback only."""

import os

import numpy as np
import pytest
import tensorflow as tf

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


def kill_workers(most=None):
    import ray

    actors = ray._private.state.actors().values()
    pids = [actor["Pid"] for actor in actors if actor["State"] == "ALIVE"][:most]
    for pid in pids:
        os.kill(pid, 9)
    return pids


def test_same_table_with_a_killed_worker_and_no_shared_files(address, grid, tmp_path, monkeypatch):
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
            killed.extend(kill_workers())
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


def test_run_equals_local_with_client_state_a_survey_and_a_killed_worker(address, tmp_path):
    class Remembering(fo.algorithms.Mime):
        """A class of the program's own, which no worker could import."""

    overrides = {"rounds": 5, "data.partition": "dirichlet", "data.clients": 12}
    overrides.update({"clients_per_round": 5, "model.name": "linear", "client.momentum": 0.5})
    overrides["aggregator"] = {"name": "top_k", "fraction": 0.9}
    killed = []

    def kill_one(row):
        killed.extend(kill_workers(1) if row["round"] == 2 else [])

    common = {"overrides": overrides, "algorithm": Remembering()}
    spread = fo.simulation.run(**common, ray=address, on_round=kill_one, out=tmp_path)
    here = fo.simulation.run(**common)
    assert killed
    helpers.assert_close(spread.weights, here.weights, 1e-5)
    assert spread.metrics == pytest.approx(here.metrics, 1e-5)


def test_run_command_stacks_updates_and_resumes_without_ray(address, tmp_path):
    overrides = {"aggregator.name": "median", "client.momentum": 0.5, "client.keep_state": "true"}
    options = [f"--set={key}={value}" for key, value in {**overrides, "rounds": 3}.items()]
    assert helpers.fedopt("run", *options, "--ray", address, "--out", tmp_path).returncode == 0
    overrides.update({"client.keep_state": True, "rounds": 4})
    resumed = fo.simulation.run(overrides=overrides, out=tmp_path)
    helpers.assert_close(resumed.weights, fo.simulation.run(overrides=overrides).weights, 1e-5)


def test_workers_get_the_precision_policy_and_no_gpu(address):
    driver = os.getpid()

    def model(input_shape, num_outputs):
        assert tf.keras.mixed_precision.global_policy().name == "float64"
        assert os.getpid() == driver or os.environ["HIP_VISIBLE_DEVICES"] == ""
        layers = [tf.keras.layers.Flatten(), tf.keras.layers.Dense(num_outputs)]
        return tf.keras.Sequential([tf.keras.Input(input_shape), *layers])

    tf.keras.mixed_precision.set_global_policy("float64")
    try:
        result = sweep({"client.learning_rate": [0.1]}, model=model, ray=address)
    finally:
        tf.keras.mixed_precision.set_global_policy("float32")
    assert result.trials[0]["status"] == "completed"


def test_model_that_differs_on_a_worker_is_refused(address):
    def model(input_shape, num_outputs):
        shift = np.random.default_rng(os.getpid()).normal(size=num_outputs) * 5
        layers = [tf.keras.layers.Flatten(), tf.keras.layers.Dense(num_outputs)]
        layers.append(tf.keras.layers.Lambda(lambda logits: logits + shift))
        return tf.keras.Sequential([tf.keras.Input(input_shape), *layers])

    overrides = {"clients_per_round": 1, "model.outputs": "logits"}
    with pytest.raises(fo.InputError, match="on a Ray worker, but"):
        fo.simulation.run(overrides=overrides, model=model, ray=address)


def test_worker_that_fits_on_no_node_is_refused(address):
    with pytest.raises(fo.InputError, match=r"3 cores on one node.* largest has 2"):
        fo.simulation.run(overrides={"threads": 3}, ray=address)
    with pytest.raises(fo.InputError, match="3 cores on one node"):
        sweep(overrides={"threads": 3}, ray=address)
    with pytest.raises(fo.InputError, match="local engine only"):
        fo.simulation.run(engine="tff", ray=address)
