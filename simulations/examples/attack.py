"""Chosen clients attack a run. The mean, the median and Krum are judged on rows of the server's."""

import numpy as np
import sklearn.datasets
import tensorflow as tf

import federated_opt as fo

CLIENTS, ATTACKERS = 12, [2, 5, 11]
EXPERIMENT = {
    "rounds": 30,
    "clients_per_round": CLIENTS,
    "data": {"test_fraction": 0},
    "model": {"name": "linear"},
    "client": {"learning_rate": 0.3},
}


class SignFlip(fo.Algorithm):
    """FedAvg, in which the attackers send their update reversed and scaled."""

    name = "sign_flip"

    strength: float = fo.hparam(5.0)

    def upload(self, client: fo.algorithms.Client, update: tuple) -> dict[str, tuple]:
        is_attacker = tf.reduce_any(tf.equal(client.id, ATTACKERS))
        sent = fo.each(lambda d: tf.where(is_attacker, -self.strength * d, d), update)
        client.log("sent_norm", tf.sqrt(fo.squared_norm(sent)))
        return {"update": sent}


def main() -> None:
    """Prints a line for each aggregator."""
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    clean, *parts = np.array_split(np.random.default_rng(0).permutation(len(y)), 1 + CLIENTS)
    clients = [(x[rows] / 16, y[rows]) for rows in parts]
    for aggregator in (
        fo.aggregators.Mean(),
        fo.aggregators.Median(),
        fo.aggregators.Krum(attackers=len(ATTACKERS)),
    ):
        result = fo.simulation.run(
            EXPERIMENT,
            data=clients,
            validation_data=(x[clean] / 16, y[clean]),
            algorithm=SignFlip(),
            aggregator=aggregator,
        )
        accuracy, norm = result.metrics["validation_accuracy"], result.history[-1]["sent_norm"]
        print(f"{aggregator.name}: {result.status}, accuracy {accuracy:.3f}, mean norm {norm:.3g}")


if __name__ == "__main__":
    main()
