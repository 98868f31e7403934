"""Our optimizer on the clients of TFF's own FedAvg, with a rate that falls round by round."""

import digits
import tensorflow_federated as tff

import federated_opt as fo

process = tff.learning.algorithms.build_weighted_fed_avg_with_optimizer_schedule(
    digits.model_fn,
    client_learning_rate_fn=fo.schedules.Cosine(0.03, decay_steps=10),
    client_optimizer_fn=lambda rate: fo.build_adamp(rate, nesterov=True),
)
print(f"accuracy {digits.train(process, process.initialize()):.3f}")
