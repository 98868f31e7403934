"""The built-in aggregators against NumPy and SciPy."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies
from scipy import stats

import federated_opt as fo
from tests import numpy_rounds
from tests.helpers import assert_close, assert_identical
from tests.problems import both_engines, cohorts_of, regression_clients, run

CLIENTS = regression_clients([3, 6, 9, 14, 4, 5])
ROUNDS = {"rounds": 5, "clients_per_round": 4}


def clip(clip_norm, target_quantile=None):
    def aggregate(updates, cohort, sizes):
        nonlocal clip_norm
        norms = np.linalg.norm(updates, axis=1)
        mean = np.average(updates * np.minimum(1, clip_norm / norms)[:, None], 0, sizes)
        if target_quantile is not None:
            clip_norm *= np.exp(-0.2 * (np.mean(norms <= clip_norm) - target_quantile))
        return mean

    return aggregate


def median():
    return lambda updates, cohort, sizes: np.median(updates, 0)


def trimmed_mean(fraction):
    return lambda updates, cohort, sizes: stats.trim_mean(updates, fraction)


def top_k(fraction):
    rests = np.zeros((len(CLIENTS), 3))

    def aggregate(updates, cohort, sizes):
        owed = updates + rests[cohort]
        ranks = np.argsort(np.argsort(-np.abs(owed)))
        sent = owed * (ranks < np.ceil(3 * fraction))
        rests[cohort] = owed - sent
        return np.average(sent, 0, sizes)

    return aggregate


@both_engines
@pytest.mark.parametrize(
    ("reference", "keywords", "size"),
    [
        (clip, {"clip_norm": 0.3}, 12),
        (clip, {"clip_norm": 0.3, "target_quantile": 0.8}, 13),
        (median, {}, 12),
        (trimmed_mean, {"fraction": 0.2}, 12),
        (top_k, {"fraction": 0.5}, 9),
    ],
)
def test_aggregator_equals_numpy(reference, keywords, size, engine):
    rounds = {**ROUNDS, "clients_per_round": 5 if reference is trimmed_mean else 4}
    table = {"aggregator": {"name": reference.__name__, **keywords}}
    result, aggregate = run(CLIENTS, {**rounds, **table}, engine=engine), reference(**keywords)

    def pseudo_gradient(weight, cohort, own, sizes):
        return aggregate(
            np.array([numpy_rounds.local_update(weight, c) for c in own]), cohort, sizes
        )

    expected = numpy_rounds.train(CLIENTS, cohorts_of(CLIENTS, rounds), pseudo_gradient)
    assert_close(result.weights[0][:, 0], expected, 1e-5)
    assert result.history[0]["bytes_up"] == size * rounds["clients_per_round"]


@hypothesis.given(strategies.integers(1, 4), strategies.integers(0, 99))
def test_quantizing_is_unbiased_and_keeps_the_extremes(bits, seed):
    tf.random.set_seed(seed)
    values = np.random.default_rng(seed).normal(size=6).astype("f")
    update = tf.constant(np.tile(values, (4000, 1))), tf.fill([3], 0.7)
    aggregator = fo.aggregators.Quantize(bits)
    draws, constant = (tensor.numpy() for tensor in aggregator.encode(None, update))
    spacing = np.ptp(values) / (2**bits - 1)
    assert len(np.unique(draws)) <= 2**bits and np.abs(draws - values).max() <= spacing
    assert np.abs(draws.mean(0, float) - values).max() < 5 * spacing / 2 / 4000**0.5
    for extreme in (values.argmin(), values.argmax()):
        assert (draws[:, extreme] == values[extreme]).all()
    assert_identical(constant, update[1])
    assert aggregator.bytes_sent(update) == 3000 * bits + 8 + np.ceil(3 * bits / 8) + 8


@pytest.mark.parametrize(
    "table",
    [{"name": "quantize", "bits": 2}, {"name": "top_k"}, {"name": "clip", "target_quantile": 0.5}],
)
def test_noise_and_state_resume_bit_for_bit(table, tmp_path):
    overrides = {**ROUNDS, "aggregator": table}
    run(CLIENTS, {**overrides, "rounds": 2}, out=tmp_path)
    assert_identical(run(CLIENTS, overrides, out=tmp_path).weights, run(CLIENTS, overrides).weights)


@pytest.mark.tff
def test_engines_draw_the_same_roundings():
    overrides = {**ROUNDS, "aggregator": {"name": "quantize", "bits": 1}}
    local, on_tff = (run(CLIENTS, overrides, engine=engine) for engine in ("local", "tff"))
    assert_close(local.weights, on_tff.weights, 1e-5)


def test_stack_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("federated_opt.data.limits.MAX_BYTES", 10**7)
    with pytest.raises(fo.InputError, match="holds all 100 updates at once"):
        fo.simulation.run(
            {"clients_per_round": 100, "data": {"clients": 100}}, aggregator=fo.aggregators.Median()
        )


def adaptive_clipping(tff, start=0.3):
    norm = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(start, 0.8, learning_rate=0.2)
    return tff.aggregators.clipping_factory(norm, tff.aggregators.MeanFactory())


@pytest.mark.tff
def test_tff_factory_keeps_its_state_through_a_resume_and_is_recognized(tff, tmp_path):
    arguments = {"engine": "tff", "out": tmp_path}
    run(CLIENTS, {**ROUNDS, "rounds": 2}, aggregator=adaptive_clipping(tff), **arguments)
    result, aggregate = (
        run(CLIENTS, ROUNDS, aggregator=adaptive_clipping(tff), **arguments),
        clip(0.3, 0.8),
    )
    expected = numpy_rounds.train(
        CLIENTS,
        cohorts_of(CLIENTS, ROUNDS),
        lambda weight, cohort, own, sizes: aggregate(
            np.array([numpy_rounds.local_update(weight, c) for c in own]), cohort, sizes
        ),
    )
    assert_close(result.weights[0][:, 0], expected, 1e-5)
    assert "bytes_up" not in result.history[0]
    with pytest.raises(fo.InputError, match="fingerprint was"):
        run(CLIENTS, ROUNDS, aggregator=adaptive_clipping(tff, start=0.4), **arguments)
    with pytest.raises(fo.InputError, match='set engine = "tff"'):
        run(CLIENTS, aggregator=adaptive_clipping(tff))


@pytest.mark.tff
def test_unweighted_tff_factory_is_named_in_a_file(tmp_path):
    text = "import tensorflow_federated as tff\n"
    text += "def plain(): return tff.aggregators.UnweightedMeanFactory()"
    (tmp_path / "mine.py").write_text(text)
    named = {**ROUNDS, "aggregator.name": f"{tmp_path}/mine.py:plain"}
    uniform = run(CLIENTS, {**ROUNDS, "aggregator.weighting": "uniform"})
    assert_close(run(CLIENTS, named, engine="tff").weights, uniform.weights, 1e-5)


@pytest.mark.tff
def test_secure_aggregation_gives_the_mean(tff):
    secure = tff.aggregators.MeanFactory(tff.aggregators.SecureSumFactory(100.0))
    assert_close(run(CLIENTS, aggregator=secure, engine="tff").weights, run(CLIENTS).weights, 1e-4)


def test_run_that_trims_nothing_or_hears_from_no_client_says_so(caplog):
    run(CLIENTS, {"aggregator.name": "trimmed_mean", "cohort.drop_rate": 0.9999})
    assert "trims none" in caplog.text and "No client reported" in caplog.text
