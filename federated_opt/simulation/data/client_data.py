"""Examples from a `tff.simulation.datasets.ClientData`, TFF's own data sets included."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core import protocol
from federated_opt.core.errors import InputError, check_names, listing
from federated_opt.simulation.data import arrays, examples, text
from federated_opt.simulation.data.examples import Examples
from federated_opt.simulation.experiment import settings

# Each with its module in `tff.simulation.datasets` and the arguments of `load_data`.
_DATA_SETS: dict[str, tuple[str, dict[str, Any]]] = {
    "emnist": ("emnist", {}),
    "emnist62": ("emnist", {"only_digits": False}),
    "cifar100": ("cifar100", {}),
    "shakespeare": ("shakespeare", {}),
}
_SYNTHETIC = ("emnist.synthetic", "cifar100.synthetic", "shakespeare.synthetic")


def is_client_data(value: Any) -> bool:
    """Returns whether `value` has the interface of `ClientData`."""
    return hasattr(value, "create_tf_dataset_for_client")


def load_tff(data: settings.Data) -> Examples:
    """Loads `tff:NAME`, which TFF downloads into `data.path` or its own cache."""
    name = data.source.removeprefix("tff:")
    check_names("TFF data set", [name], [*_DATA_SETS, *_SYNTHETIC])
    module_name, arguments = _DATA_SETS[name.removesuffix(".synthetic")]
    module = getattr(protocol.require_tff(data.source).simulation.datasets, module_name)
    if name in _SYNTHETIC:
        train, test = module.get_synthetic(), None
    else:
        try:
            train, test = module.load_data(cache_dir=data.path, **arguments)
        except OSError as error:
            raise InputError(f"Could not download {data.source}: {error}") from error
    if module_name == "shakespeare":
        return text.from_texts(_texts(train), _texts(test) if test else {}, data.sequence_length)
    if module_name == "cifar100":
        other_label = "label" if data.label == "coarse_label" else "coarse_label"
        data = dataclasses.replace(data, drop=[other_label])
    return from_client_data(train, test, data)


def from_client_data(train: Any, test: Any, data: settings.Data) -> Examples:
    """Reads every client into memory. The test clients are pooled."""

    def read(client_data: Any) -> dict[str, np.ndarray]:
        pairs = {
            name: _pair(rows, data) if rows else ((), ()) for name, rows in _clients(client_data)
        }
        return arrays.join_clients(pairs)

    named = read(train)
    if test is not None:
        pooled = read(test)
        named.update(x_test=pooled["x"], y_test=pooled["y"])
    return arrays.from_mapping(named, data.task)


def _texts(client_data: Any) -> dict[str, str]:
    return {
        name: b"\n".join(rows["snippets"]).decode() for name, rows in _clients(client_data) if rows
    }


def _clients(client_data: Any) -> Iterator[tuple[str, Any]]:
    """Yields each client's elements stacked into arrays, or `None` for an empty client."""
    size = 0
    for name in client_data.client_ids:
        dataset = client_data.create_tf_dataset_for_client(name)
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError(
                f"Client {name!r} repeats for ever; remove `repeat` and set client.epochs."
            )
        shapes = [spec.shape for spec in tf.nest.flatten(dataset.element_spec)]
        if all(shape.rank and shape[0] is None for shape in shapes):
            dataset = dataset.unbatch()
        batches = []
        for batch in dataset.batch(4096):
            batches.append(tf.nest.map_structure(lambda tensor: tensor.numpy(), batch))
            size += sum(array.nbytes for array in tf.nest.flatten(batches[-1]))
            examples.check_bytes("The client data", size)
        yield (
            name,
            tf.nest.map_structure(lambda *a: np.concatenate(a), *batches) if batches else None,
        )


def _pair(rows: Any, data: settings.Data) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(rows, tuple) and len(rows) == 2 and not isinstance(rows[0], Mapping):
        return rows
    if not isinstance(rows, Mapping):
        raise InputError("The elements of a ClientData must be `(x, y)` pairs or dictionaries.")
    label = data.label or next((name for name in ("y", "label") if name in rows), None)
    if label is None:
        raise InputError(f"Set `data.label` to one of: {listing(rows)}.")
    check_names("feature", [label, *(data.drop or ())], rows)
    features = [value for name, value in rows.items() if name not in (label, *(data.drop or ()))]
    if not features:
        raise InputError("The client data has no feature beside its label.")
    if len(features) == 1:
        return features[0], rows[label]
    return np.concatenate([f.reshape(len(f), -1) for f in features], axis=1), rows[label]
