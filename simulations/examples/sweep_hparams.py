"""A small sweep through `set_hparams`. The process is built once."""

import itertools

import digits
import tensorflow_federated as tff

import federated_opt as fo

process = tff.learning.algorithms.build_weighted_fed_avg(
    digits.model_fn,
    client_optimizer_fn=fo.build_adamw(),
    server_optimizer_fn=fo.build_rmsprop(0.01),
)
initial = process.initialize()
for client_rate, server_rate in itertools.product((0.001, 0.01), (0.01, 0.05)):
    # Inside a process these values are symbolic, so nothing checks their range.
    hparams = process.get_hparams(initial)
    hparams["client_work"]["learning_rate"] = client_rate
    hparams["finalizer"]["learning_rate"] = server_rate
    accuracy = digits.train(process, process.set_hparams(initial, hparams), rounds=5)
    print(f"client {client_rate}, server {server_rate}: accuracy {accuracy:.3f}")
