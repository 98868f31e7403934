"""Splits examples into a test set, clients and a validation set, in that order."""

import dataclasses
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError
from federated_opt.simulation.data import examples, partitions
from federated_opt.simulation.data.examples import Examples, FederatedData
from federated_opt.simulation.experiment import seeds, settings

_PARTITION_DEFAULTS: dict[str, dict[str, Any]] = {
    "iid": {},
    "dirichlet": {"alpha": 0.5, "capped": None},
    "shards": {"shards_per_client": 2},
    "quantity": {"alpha": 0.5},
}
KEYS = (
    "partition",
    "clients",
    "alpha",
    "capped",
    "shards_per_client",
    "test_fraction",
    "test_seed",
    "validation_fraction",
    "holdout",
)


def resolve(data: settings.Data, source: Examples) -> settings.Data:
    """Fills in the keys of the split that apply to this source, and clears the others."""
    defaults: dict[str, Any] = {"validation_fraction": 0.0, "holdout": "rows"}
    if source.clients is None:
        is_dirichlet = data.alpha or data.capped
        implied = "dirichlet" if is_dirichlet else "shards" if data.shards_per_client else "iid"
        partition = data.partition or implied
        defaults.update(partition=partition, clients=10, **_PARTITION_DEFAULTS[partition])
        if data.holdout == "clients":
            raise InputError(
                'data.holdout = "clients" needs data with its own clients; set `data.client`.'
            )
    if data.validation_fraction and "validation" in source.held_out:
        raise InputError(
            "`data.validation_fraction` would draw validation rows, and they are given already, "
            "by `data.validation_path` or `validation_data=`. Remove one of the two."
        )
    if "test" not in source.held_out:
        defaults.update(test_fraction=0.2, test_seed=0)
    defaults.update(source.own_keys)
    given = {key: getattr(data, key) for key in KEYS if getattr(data, key) is not None}
    return dataclasses.replace(
        data, **{key: given.get(key, defaults[key]) if key in defaults else None for key in KEYS}
    )


def unused_keys(given: settings.Data, resolved: settings.Data) -> list[str]:
    """Returns a sentence for each key that the user set and the split does not use."""
    reasons = dict.fromkeys(("test_fraction", "test_seed"), "the data has its own test set")
    other = (
        f"the partition is {resolved.partition}"
        if resolved.partition
        else "the data has its own clients"
    )
    if given.holdout == "clients" and not (resolved.test_fraction or resolved.validation_fraction):
        reasons["holdout"] = "neither `test_fraction` nor `validation_fraction` holds anything out"
        resolved = dataclasses.replace(resolved, holdout=None)
    if given.source == "synthetic":
        reasons["alpha"] = "in this generator it shifts all classes alike, and changes no label"
    return [
        f"`data.{key}` is not used: {reasons.get(key, other)}."
        for key in KEYS
        if getattr(given, key) is not None and getattr(resolved, key) is None
    ]


def split(source: Examples, data: settings.Data, seed: int) -> FederatedData:
    """Splits for one seed, by resolved settings. The test set follows `data.test_seed` alone."""
    if len(source.client_names) > settings.MAX_CLIENTS:
        raise InputError(
            f"The data has {len(source.client_names):,} clients, and the limit is "
            f"{settings.MAX_CLIENTS:,}."
        )
    ends = np.cumsum([source.train_size, *map(len, source.held_out.values())])
    rows, *own_sets = np.split(np.arange(len(source.labels)), ends[:-1])
    owners = np.zeros(len(rows), np.int64) if source.clients is None else source.clients
    held_out = {
        name: (part, its_owners)
        for part, (name, its_owners) in zip(own_sets, source.held_out.items(), strict=True)
    }
    if data.test_fraction:
        rng = seeds.generator(data.test_seed or 0, seeds.Stream.TEST)
        held = _hold_out(owners, data.test_fraction, data.holdout, rng)
        held_out["test"], rows, owners = (rows[held], owners[held]), rows[~held], owners[~held]
    if source.clients is None:
        owners = _partition(source, rows, data, seeds.generator(seed, seeds.Stream.PARTITION))
        for name, (part, _) in held_out.items():
            rng = seeds.generator(seed, seeds.Stream.HELD_OUT_OWNERS)
            held_out[name] = part, _owners_alike(source, part, rows, owners, rng)
    if data.validation_fraction:
        rng = seeds.generator(seed, seeds.Stream.VALIDATION)
        held = _hold_out(owners, data.validation_fraction, data.holdout, rng)
        held_out = {"validation": (rows[held], owners[held]), **held_out}
        rows, owners = rows[~held], owners[~held]

    names = source.client_names or [str(number) for number in range(data.clients or 0)]
    trainers, sizes = np.unique(owners, return_counts=True)
    order = np.concatenate([trainers, np.setdiff1d(np.arange(len(names)), trainers)])
    new_number = np.append(np.argsort(order), examples.NO_OWNER)  # NO_OWNER reads the last entry.
    return FederatedData(
        source.encode(rows),
        source.classes,
        client_rows=rows[np.argsort(owners, kind="stable")].astype(np.int32),
        offsets=np.concatenate([[0], np.cumsum(sizes)]),
        client_names=[names[client] for client in order],
        held_out={name: part.astype(np.int32) for name, (part, _) in held_out.items()},
        owners={name: new_number[its_owners] for name, (_, its_owners) in held_out.items()},
        train_size=source.train_size,
    )


def _hold_out(
    owners: np.ndarray, fraction: float, unit: str | None, rng: np.random.Generator
) -> np.ndarray:
    """Returns which rows to hold out. Some client, and by rows every client, keeps an example."""
    if unit == "clients":
        clients = np.unique(owners)
        held = np.isin(
            owners, rng.permutation(clients)[1:][: max(1, round(fraction * len(clients)))]
        )
    else:
        held = np.zeros(len(owners), bool)
        held[partitions.spare_rows(owners, rng)[: max(1, round(fraction * len(owners)))]] = True
    if not held.any():
        raise InputError(
            f"There are too few {unit} to hold any out. Add data, use fewer clients or change "
            "`data.holdout`."
        )
    return held


def _partition(
    source: Examples, rows: np.ndarray, data: Any, rng: np.random.Generator
) -> np.ndarray:
    if data.clients > len(rows):
        raise InputError(
            f"`data.clients` is {data.clients:,}, but there are only {len(rows):,} training "
            "examples; lower it."
        )
    if data.partition == "iid":
        return partitions.iid(len(rows), data.clients, rng)
    if data.partition == "quantity":  # With one class for all, only the sizes differ.
        return partitions.dirichlet(np.zeros(len(rows)), data.clients, data.alpha, rng)
    labels = _strata(source, rows)
    if data.partition == "dirichlet":
        return partitions.dirichlet(labels, data.clients, data.alpha, rng, bool(data.capped))
    return partitions.shards(labels, data.clients, data.shards_per_client, rng)


def _owners_alike(
    source: Examples,
    held: np.ndarray,
    rows: np.ndarray,
    owners: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Deals held-out rows to the simulated clients that own the training `rows`."""
    both, strata = np.union1d(rows, held), np.zeros(len(source.labels), np.int64)
    strata[both] = _strata(source, both)
    return partitions.alike(strata[held], strata[rows], owners, rng)


def _strata(source: Examples, rows: np.ndarray) -> np.ndarray:
    """Returns each row's first class or, for regression, the decile of its first target."""
    labels = source.labels.reshape(len(source.labels), -1)[rows]
    return examples.quantile_bins(labels, 10) if source.classes is None else labels[:, 0]
