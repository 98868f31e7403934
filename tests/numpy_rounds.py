"""The algorithms in float64 NumPy, on the linear regression of `problems`, in batches of two."""

import numpy as np

from tests.problems import gradient

RATE = 0.05


def batches(client):
    x, y = (np.asarray(part, float) for part in client)
    return [(x[first : first + 2], y[first : first + 2]) for first in range(0, len(y), 2)]


def local_update(weight, client, gradient_of=gradient, momentum=0.0):
    local, buffer = weight, 0
    for batch in batches(client):
        buffer = momentum * buffer + gradient_of(local, *batch)
        local = local - RATE * buffer
    return weight - local


def train(clients, cohorts, pseudo_gradient):
    """Takes a function of the weights, and of the cohort's numbers, data and sizes."""
    weight = np.ones(3)
    for cohort in cohorts:
        own = [clients[i] for i in cohort]
        weight = weight - pseudo_gradient(weight, cohort, own, [len(y) for _, y in own])
    return weight


def fedsam(clients, cohorts, rho):
    def uphill(weight, x, y):
        first = gradient(weight, x, y)
        return gradient(weight + rho * first / np.linalg.norm(first), x, y)

    return train(
        clients,
        cohorts,
        lambda w, _, own, sizes: np.average([local_update(w, c, uphill) for c in own], 0, sizes),
    )


def fednova(clients, cohorts, momentum=0.0, mu=0.0):
    def work(steps):
        """Adds up the factor with which each step's gradient ends in the update."""
        if mu:
            return sum((1 - RATE * mu) ** later for later in range(steps))
        return sum(momentum**age for step in range(steps) for age in range(step + 1))

    def pseudo_gradient(weight, _, own, sizes):
        def pulled(local, x, y):
            return gradient(local, x, y) + mu * (local - weight)

        steps = [len(batches(client)) for client in own]
        scaled = [
            local_update(weight, c, pulled, momentum) / work(k)
            for c, k in zip(own, steps, strict=True)
        ]
        return np.average(steps if mu else list(map(work, steps)), 0, sizes) * np.average(
            scaled, 0, sizes
        )

    return train(clients, cohorts, pseudo_gradient)


def feddyn(clients, cohorts, alpha):
    """As the authors write it: `history` sums the clients' moves, and their mean is scored."""
    sizes = np.array([len(y) for _, y in clients])
    cloud, history = np.ones(3), np.zeros((len(clients), 3))
    for cohort in cohorts:
        trained = []
        for i in cohort:
            local = cloud
            for batch in batches(clients[i]):
                pull = alpha * sizes.mean() / sizes[i] * (local - cloud + history[i])
                local = local - RATE * (gradient(local, *batch) + pull)
            history[i] += local - cloud
            trained.append(local)
        cloud = np.mean(trained, 0) + history.mean(0)
    return np.mean(trained, 0)


def delta_sgd(clients, cohorts, delta, damping):
    def update(weight, client):
        local, previous, rate, theta = weight, weight, RATE, 1.0
        for batch in batches(client):
            now, new = gradient(local, *batch), rate * np.sqrt(1 + delta * theta)
            if change := np.linalg.norm(now - gradient(previous, *batch)):
                new = min(new, np.linalg.norm(local - previous) / (damping * change)) + 1e-8
            theta, rate, previous = new / rate, new, local
            local = local - rate * now
        return weight - local

    return train(
        clients, cohorts, lambda w, _, own, sizes: np.average([update(w, c) for c in own], 0, sizes)
    )


def qfedavg(clients, cohorts, q):
    def pseudo_gradient(weight, _, own, sizes):
        losses = np.array([np.mean((x @ weight - y) ** 2) for x, y in own])
        deltas = np.array([local_update(weight, client) for client in own]) / RATE
        h = q * losses ** (q - 1) * (deltas**2).sum(1) + losses**q / RATE
        return (sizes * losses**q) @ deltas / (sizes @ h)

    return train(clients, cohorts, pseudo_gradient)


def _mime(clients, cohorts, momentum, corrects):
    """Every local step sees the server's buffer, which moves once a round."""
    buffer = np.zeros(3)

    def pseudo_gradient(weight, _, own, sizes):
        nonlocal buffer
        whole = np.average([gradient(weight, *client) for client in own], 0, sizes)

        def direction(local, x, y):
            correction = whole - gradient(weight, x, y) if corrects else 0
            return momentum * buffer + gradient(local, x, y) + correction

        update = np.average([local_update(weight, client, direction) for client in own], 0, sizes)
        buffer = momentum * buffer + whole
        return update

    return train(clients, cohorts, pseudo_gradient)


def mime(clients, cohorts, momentum):
    return _mime(clients, cohorts, momentum, corrects=True)


def mime_lite(clients, cohorts, momentum):
    return _mime(clients, cohorts, momentum, corrects=False)
