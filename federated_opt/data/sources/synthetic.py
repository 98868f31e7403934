"""The Synthetic data of Li et al., Federated Optimization in Heterogeneous Networks (FedProx)."""

import dataclasses
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError
from federated_opt.data import arrays, limits
from federated_opt.data.examples import Examples
from federated_opt.experiment import settings

_INPUTS, _CLASSES = 60, 10
_TRAINING_SHARE = 0.9


def own_keys(data: settings.Data) -> dict[str, Any]:
    """Returns the keys of the split that decide the draw."""
    keys: dict[str, Any] = {"clients": data.clients or 30, "test_seed": data.test_seed or 0}
    return {**keys, "partition": data.partition} if data.partition else keys


def load(data: settings.Data) -> Examples:
    """Draws clients that each have a linear model and a mean input of their own, unless IID."""
    is_iid, keys = data.partition == "iid", own_keys(data)
    if data.partition and not is_iid:
        raise InputError(
            'The synthetic clients differ already; `data.partition` can only be "iid".'
        )
    if is_iid and data.beta is not None:
        raise InputError(
            '`data.beta` sets how clients differ; remove it, or data.partition = "iid".'
        )
    rng = np.random.default_rng(keys["test_seed"])
    sizes = rng.lognormal(4, 2, keys["clients"]).astype(int) + 50
    limits.check_bytes("The synthetic data", 4 * _INPUTS * int(sizes.sum()))
    spread = np.arange(1, _INPUTS + 1) ** -0.6
    shared = rng.normal(size=(_INPUTS + 1, _CLASSES))
    train, test = {}, {}
    for client, size in enumerate(sizes):
        model, mean = shared, np.zeros(_INPUTS)
        if not is_iid:
            # The paper's alpha would shift every logit alike, so it is left out.
            model = rng.normal(size=shared.shape)
            mean = rng.normal(rng.normal(0, 1 if data.beta is None else data.beta), 1, _INPUTS)
        x = rng.normal(mean, spread, (size, _INPUTS)).astype(np.float32)
        y, cut = np.argmax(x @ model[:-1] + model[-1], axis=1), int(_TRAINING_SHARE * size)
        train[client], test[client] = (x[:cut], y[:cut]), (x[cut:], y[cut:])
    loaded = arrays.from_clients({"train": train, "test": test}, "classification")
    classes = [str(number) for number in range(_CLASSES)]  # A draw may lack the last one.
    return dataclasses.replace(loaded, classes=classes, own_keys=keys)
