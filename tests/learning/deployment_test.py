"""What leaves a device, and what reaches it, in the form that TFF deploys."""

import numpy as np
import pytest
import tensorflow as tf

import federated_opt as fo
from tests.helpers import assert_close
from tests.learning.process_test import SGD, functional_model, kernel, train, variable_model
from tests.rounds.uploads_test import normalized_model

pytestmark = pytest.mark.tff


def form_of(tff, process):
    return tff.backends.mapreduce.get_map_reduce_form_for_computation(process.next)


def sent_in_the_clear(tff, process):
    return tff.structure.flatten(form_of(tff, process).work.type_signature.result[0])


@pytest.mark.parametrize(
    ("algorithm", "aggregator"),
    [
        (fo.algorithms.FedExP(), fo.aggregators.Quantize(4)),
        (fo.algorithms.MimeLite(), fo.aggregators.Clip(target_quantile=0.5)),
    ],
    ids=["fedexp", "mime_lite"],
)
def test_clients_upload_in_the_dtype_of_the_model(tff, algorithm, aggregator):
    process = fo.learning.build_process(
        variable_model(tff, normalized_model), SGD, algorithm=algorithm, model_aggregator=aggregator
    )
    sent = sent_in_the_clear(tff, process)
    assert {np.dtype(tensor.dtype).name for tensor in sent} - {"int32", "int64"} == {"float32"}


def test_nothing_leaves_outside_the_secure_sum(tff):
    process = fo.learning.build_process(
        variable_model(tff, normalized_model),
        fo.build_sgdm(0.05, 0.9),
        algorithm=fo.algorithms.MimeLite(),
        model_aggregator=tff.learning.secure_aggregator(zeroing=False, clipping=False),
        metrics_aggregator=tff.learning.metrics.secure_sum_then_finalize,
    )
    assert sent_in_the_clear(tff, process) == []


def test_clients_do_not_get_the_seed_of_the_noise(tff):
    private = {"model_aggregator": fo.aggregators.DP(1.0, 1.0), "clients_per_round": 2}
    prepare = form_of(tff, fo.learning.build_process(variable_model(tff), SGD, **private)).prepare
    received = tff.structure.flatten(prepare.type_signature.result)
    assert received and "int64" not in {np.dtype(tensor.dtype).name for tensor in received}


def test_tff_noise_is_refused_for_all_but_the_update(tff):
    noise = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(10.0, 1, 0.1)
    with pytest.raises(fo.InputError, match=r"BatchNorm.*GroupNormalization"):
        model = variable_model(tff, normalized_model)
        fo.learning.build_process(model, SGD, model_aggregator=noise)
    with pytest.raises(fo.InputError, match=r"scaffold.*another algorithm"):
        fo.learning.build_stateful_process(
            variable_model(tff), SGD, algorithm=fo.algorithms.Scaffold(), model_aggregator=noise
        )


def test_under_tff_noise_the_server_cannot_count_its_clients(tff):
    class Counting(fo.Algorithm):
        def shared(self, weights):
            return 0.0

        def pseudo_gradient(self, server, mean):
            server.shared = server.clients
            return mean["update"]

    noise = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 7, 0.1)
    arguments = {"algorithm": Counting(), "model_aggregator": noise}
    with pytest.raises(fo.InputError, match="Pass `clients_per_round=`"):
        fo.learning.build_process(variable_model(tff), SGD, **arguments)
    process = fo.learning.build_process(variable_model(tff), SGD, clients_per_round=7, **arguments)
    assert train(process, [[0, 1]])[0].client_work["algorithm"] == (7,)


@pytest.mark.parametrize(
    ("model", "container"), [(variable_model, list), (functional_model, tuple)]
)
def test_tree_aggregation_equals_stock_tff(tff, model, container):
    specs = container([tf.TensorSpec([3, 1])])
    factories = tff.aggregators.DifferentiallyPrivateFactory
    tree = factories.tree_aggregation(0.5, 3, 0.2, specs, noise_seed=1)
    stock = tff.learning.algorithms.build_unweighted_fed_avg(model(tff), SGD, model_aggregator=tree)
    ours = fo.learning.build_process(model(tff), SGD, model_aggregator=tree)
    assert_close(kernel(train(ours)[0]), kernel(train(stock)[0]), 1e-5)
