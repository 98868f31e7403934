"""Our optimizer on the server of TFF's own FedAvg."""

import digits
import tensorflow_federated as tff

import federated_opt as fo

process = tff.learning.algorithms.build_weighted_fed_avg(
    digits.model_fn,
    client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.05),
    server_optimizer_fn=fo.build_adabelief(0.05, rectify=False),
)
print(f"accuracy {digits.train(process, process.initialize()):.3f}")
