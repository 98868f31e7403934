"""Nothing that leaves a client gets past an aggregator that should protect it."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests import problems
from tests.helpers import assert_close, assert_identical
from tests.problems import both_engines, layers, regression_clients, run

HONEST = regression_clients([4] * 9)
WILD = HONEST[0][0] + 1000, HONEST[0][1] * -1e6
ROUND = {"clients_per_round": 10, "client.batch_size": 4, "client.learning_rate": 0.05}
ALGORITHMS = [name for name, a in fo.Algorithm.registry.built_in.items() if a.baseline is None]
KEYWORDS = {"dp": {"noise_multiplier": 0.1}, "fedper": {"tensors": 1}}
PLAIN = {"mean", "quantize", "top_k"}
PROTECTIVE = sorted(fo.Aggregator.registry.built_in.keys() - PLAIN)
# What the manual says of each algorithm.
NEED_THE_MEAN = {"scaffold", "feddyn", "fedexp", "qfedavg"}
SEND_MORE = {"fednova", "mime", "mime_lite"}
KEEP_A_STATE = {"fedper", "fedbn"}


def normalized_model():
    normalization = layers.BatchNormalization(momentum=0.5)
    dense = layers.Dense(1, kernel_initializer="ones")
    return tf.keras.Sequential([tf.keras.Input((3,)), normalization, dense])


def plain_model():
    return tf.keras.Sequential([tf.keras.Input((3,)), layers.Dense(1, kernel_initializer="ones")])


def largest_at_server(folder):
    arrays = np.load(folder / "checkpoint.npz")
    parts = tuple(f"state['{part}']" for part in ("weights", "shared", "client_optimizer"))
    return max(np.abs(array).max() for name, array in arrays.items() if name.startswith(parts))


def run_with_outlier(algorithm, model, **arguments):
    overrides = {**ROUND, "algorithm": {"name": algorithm, **KEYWORDS.get(algorithm, {})}}
    if "mime" in algorithm:
        overrides["client.momentum"] = 0.5
    result = run([*HONEST, WILD], {**overrides, **arguments.pop("keys", {})}, model, **arguments)
    assert result.history[0]["dropped_clients"] == 0


def test_the_outlier_shows_in_a_mean(tmp_path):
    run_with_outlier("fedavg", normalized_model, out=tmp_path)
    assert largest_at_server(tmp_path) > 1000


@pytest.mark.parametrize("model", [plain_model, normalized_model])
@pytest.mark.parametrize("aggregator", PROTECTIVE)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_outlier_is_held_back_or_the_run_is_refused(algorithm, aggregator, model, tmp_path):
    keys = {"aggregator": {"name": aggregator, **KEYWORDS.get(aggregator, {})}}
    culprits = [algorithm] if algorithm in NEED_THE_MEAN else []
    if aggregator == "dp":
        culprits += [algorithm] if algorithm in SEND_MORE | KEEP_A_STATE else []
        culprits += ["BatchNorm"] if model is normalized_model else []
    if algorithm == "fedbn" and model is plain_model:
        culprits += ["BatchNorm"]
    if not culprits:
        run_with_outlier(algorithm, model, keys=keys, out=tmp_path)
        assert largest_at_server(tmp_path) < 10
        return
    with pytest.raises(fo.InputError) as refusal:
        run_with_outlier(algorithm, model, keys=keys, out=tmp_path / "run")
    assert any(name.lower() in str(refusal.value).lower().replace("-", "") for name in culprits)
    assert not (tmp_path / "run").exists()


class Gossip(fo.Algorithm):
    """Keeps on the server what it can learn of the clients' losses."""

    def shared(self, weights):
        return {"surveyed": 0.0, "uploaded": 0.0}

    def survey(self, client):
        return client.loss

    def upload(self, client, update):
        return {"update": update, "loss": client.loss}

    def pseudo_gradient(self, server, mean):
        server.shared = {"surveyed": server.survey, "uploaded": mean["loss"]}
        return mean["update"]


@both_engines
def test_every_item_of_an_own_algorithm_gets_its_median_and_its_bytes(engine, tmp_path):
    clients = [*HONEST, WILD]
    arguments = {"algorithm": Gossip(), "aggregator": fo.aggregators.Median(), "out": tmp_path}
    result = run(clients, ROUND, normalized_model, engine=engine, **arguments)
    stored = np.load(tmp_path / "checkpoint.npz")
    losses = [np.mean((x.sum(1) / np.sqrt(1.001) - y) ** 2) for x, y in clients]
    for name in ("surveyed", "uploaded"):
        assert_close(stored[f"state['shared']['algorithm']['{name}']"], np.median(losses), 1e-5)
    assert_close(result.weights[2], np.median([x.mean(0) / 2 for x, _ in clients], 0), 1e-5)
    # Ten trainable weights, six statistics, an answer and a loss.
    assert result.history[0]["bytes_up"] == 10 * 4 * (10 + 6 + 1 + 1)


def test_median_of_two_is_no_protection():
    with pytest.raises(fo.InputError, match=r"BatchNorm.*raise `clients_per_round` to 3"):
        run(HONEST[:2], {"aggregator.name": "clip"}, normalized_model)


def test_clipping_holds_in_rounds_to_which_few_come(tmp_path):
    keys = {**ROUND, "rounds": 12, "aggregator.name": "clip", "cohort.drop_rate": 0.4}
    result = run([*HONEST[:2], (WILD[0], HONEST[0][1])], keys, normalized_model, out=tmp_path)
    assert {1, 2} <= {3 - row["absent_clients"] for row in result.history}
    assert np.abs(result.weights[2]).max() < 2


@pytest.mark.tff
def test_tff_clipping_holds_back_every_item(tff, tmp_path):
    factory = tff.aggregators.clipping_factory(1.0, tff.aggregators.MeanFactory())
    run_with_outlier("mime", normalized_model, aggregator=factory, engine="tff", out=tmp_path)
    assert largest_at_server(tmp_path) < 10


@pytest.mark.tff
def test_tff_clipping_does_not_shorten_a_count_of_steps(tff):
    keys = {"algorithm.name": "fednova", "client.epochs": 15, "client.learning_rate": 0.01}
    factory = tff.aggregators.clipping_factory(1.0, tff.aggregators.MeanFactory())
    clipped = run(HONEST[:3], keys, aggregator=factory, engine="tff")
    assert_close(clipped.weights, run(HONEST[:3], keys).weights, 1e-5)


@pytest.mark.tff
def test_secure_mean_takes_every_item(tff, tmp_path):
    factory = tff.aggregators.MeanFactory(tff.aggregators.SecureSumFactory(100.0))
    keys = {**ROUND, "rounds": 2, "algorithm.name": "mime", "client.momentum": 0.5}
    secure = run(HONEST[:3], keys, normalized_model, aggregator=factory, engine="tff", out=tmp_path)
    assert_close(secure.weights, run(HONEST[:3], keys, normalized_model).weights, 1e-4)
    stored = np.load(tmp_path / "checkpoint.npz")
    started = [name for name in stored if "has_started" in name and stored[name]]
    assert len(started) == 3  # The update, the statistics, and the survey.


@pytest.mark.tff
@pytest.mark.parametrize("model", [plain_model, normalized_model])
@pytest.mark.parametrize("algorithm", sorted(NEED_THE_MEAN | SEND_MORE | {"fedavg"}))
def test_tff_noise_covers_only_the_update(tff, algorithm, model, tmp_path):
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, 10, 1.0)
    arguments = {"aggregator": factory, "engine": "tff", "out": tmp_path}
    if (algorithm, model) == ("fedavg", plain_model):
        run_with_outlier(algorithm, model, **arguments)
        assert largest_at_server(tmp_path) < 10
    else:
        with pytest.raises(fo.InputError, match=f"(?i){algorithm.replace('q', 'q-')}|BatchNorm"):
            run_with_outlier(algorithm, model, **arguments)


@pytest.mark.tff
def test_only_plain_factories_leave_the_rest_unprotected(tff):
    kinds, keys = tff.aggregators, {**ROUND, "algorithm.name": "scaffold"}
    through_tff = run(HONEST, keys, normalized_model, aggregator=kinds.MeanFactory(), engine="tff")
    assert_close(through_tff.weights, run(HONEST, keys, normalized_model).weights, 1e-5)
    secure = kinds.MeanFactory(kinds.SecureSumFactory(100.0))
    with pytest.raises(fo.InputError, match="control variates"):
        run(HONEST, keys, aggregator=secure, engine="tff")
    with pytest.raises(fo.InputError, match=r"BatchNorm.*clipping=False"):
        run(HONEST, ROUND, normalized_model, aggregator=kinds.SecureSumFactory(9.0), engine="tff")


@pytest.mark.tff
def test_tree_aggregation_resumes_with_its_growing_state(tff, tmp_path):
    def run_for(rounds, out=None, noise=0.5):
        specs = [tf.TensorSpec([3, 1])]
        factories = tff.aggregators.DifferentiallyPrivateFactory
        tree = factories.tree_aggregation(noise, 9, 1.0, specs, noise_seed=1)
        return run(HONEST, {"rounds": rounds}, aggregator=tree, engine="tff", out=out)

    run_for(2, tmp_path)
    assert_identical(run_for(4, tmp_path).weights, run_for(4).weights)
    with pytest.raises(fo.InputError, match="fingerprint was"):
        run_for(4, tmp_path, noise=0.6)


def test_adaptive_clipping_outlasts_updates_of_zero():
    keys = {"rounds": 700, "eval_every": 700, "client.learning_rate": 0}
    result = run(HONEST[:2], {**keys, "aggregator": {"name": "clip", "target_quantile": 0.0}})
    assert result.status == "completed"
    assert not any(row["dropped_clients"] for row in result.history)


@both_engines
def test_kept_state_keeps_what_the_optimizer_changed(engine):
    class Halving(fo.Optimizer):
        def initialize(self, specs):
            return {"learning_rate": tf.constant(0.1)}

        def next(self, state, weights, gradients):
            rate = state["learning_rate"]
            stepped = tf.nest.map_structure(lambda w, g: w - rate * g, weights, gradients)
            return {"learning_rate": rate / 2}, stepped

        def get_hparams(self, state):
            return dict(state)

        def set_hparams(self, state, hparams):
            return {**state, **hparams}

    keys = {"rounds": 3, "client.keep_state": True, "client.batch_size": 4}
    result, weight = run(HONEST[:1], keys, client_optimizer=Halving(), engine=engine), np.ones(3)
    for rate in (0.1, 0.05, 0.025):
        weight = problems.local_sgd(weight, HONEST[0], rate, 4)
    assert_close(result.weights[0][:, 0], weight, 1e-5)


def test_trials_with_other_private_weights_get_their_own_graphs():
    class Personal(fo.Algorithm):
        place: float = fo.hparam(0)

        def private(self, weights):
            return [place == self.place for place in range(len(weights))]

    tables = {"rounds": 2, "data": {"task": "regression", "validation_fraction": 0.25}}
    arguments = {"data": regression_clients([12] * 3), "model": plain_model}
    sweep = {"metric": "loss", "space": {"algorithm.place": [0, 1]}}
    trials = fo.sweep.run({**tables, "sweep": sweep}, algorithm=Personal(), **arguments).trials
    alone = fo.simulation.run(tables, algorithm=Personal(place=1), **arguments)
    assert trials[1]["score"] == pytest.approx(alone.metrics["validation_loss"], rel=1e-6)
