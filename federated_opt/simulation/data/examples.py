"""The two forms of a data set, before and after splitting, and their size limits."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from federated_opt.core.errors import InputError

MAX_CLASSES = 10_000
MAX_BYTES = 8 * 2**30  # Of examples in memory.
_CLIENTS_IN_SUMMARY = 100


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Model inputs and targets, with a record of how they came from the user's values."""

    x: np.ndarray
    y: np.ndarray
    preprocessing: dict[str, Any] = dataclasses.field(default_factory=dict)
    target_scale: float = 1.0

    def __call__(self, train_rows: np.ndarray) -> "Encoded":
        """Serves as `Examples.encode` for data that needs no fitting."""
        return self


@dataclasses.dataclass(frozen=True)
class Examples:
    """What a source loads. Nothing here depends on a seed.

    Attributes:
        labels: Class indices, a row of them per sequence with -1 for padding, or rows of targets.
        classes: The name of each class. `None` means regression.
        encode: Returns every row as numbers, fitting only on the training rows it is given.
        clients: The index in `client_names` of each row's client, if the data has its own clients.
        test_size: The number of rows at the end that are the source's own test set.
    """

    labels: np.ndarray
    classes: list[str] | None
    encode: Callable[[np.ndarray], Encoded]
    clients: np.ndarray | None = None
    client_names: list[str] = dataclasses.field(default_factory=list)
    test_size: int = 0


@dataclasses.dataclass(frozen=True)
class FederatedData:
    """Examples split for one seed. Every set is an array of row numbers into `encoded`.

    Client `i` holds `client_rows[offsets[i]:offsets[i + 1]]`.
    """

    encoded: Encoded
    classes: list[str] | None
    client_rows: np.ndarray
    offsets: np.ndarray
    client_names: list[str]
    held_out: dict[str, np.ndarray]

    @property
    def num_clients(self) -> int:
        return len(self.offsets) - 1

    def rows_of(self, client: int) -> np.ndarray:
        """Returns the row numbers of one client's training examples."""
        return self.client_rows[self.offsets[client] : self.offsets[client + 1]]

    def description(self) -> str:
        """Returns one line about clients, examples and classes."""
        sizes = np.diff(self.offsets)
        parts = [
            f"{self.num_clients:,} clients with {sizes.min():,} to {sizes.max():,} examples each "
            f"(median {np.median(sizes):,.0f}, {sizes.sum():,} in all)",
            *(f"{len(rows):,} {name} examples" for name, rows in self.held_out.items()),
            f"{len(self.classes):,} classes" if self.classes else "regression",
            f"inputs of shape {self.encoded.x.shape[1:]}",
        ]
        return "; ".join(parts)

    def summary(self) -> dict[str, Any]:
        """Returns, as JSON values, what a report and a user of the weights need to know."""
        labels, names = self.encoded.y, self.classes
        if names is None:
            labels, names = quantile_bins(labels, 5), [f"quintile {n}" for n in range(1, 6)]
        shown = np.unique(np.linspace(0, self.num_clients - 1, _CLIENTS_IN_SUMMARY).astype(int))
        per_client = [labels[self.rows_of(client)] for client in shown]
        return {
            "description": self.description(),
            "classes": self.classes,
            "preprocessing": self.encoded.preprocessing,
            "label_distribution": {
                "labels": names,
                "clients": [self.client_names[client] for client in shown],
                "counts": [
                    np.bincount(y[y >= 0], minlength=len(names)).tolist() for y in per_client
                ],
            },
        }

    def fingerprint(self) -> str:
        """Returns a hash of everything that training and evaluation read."""
        arrays = [self.encoded.x, self.encoded.y, self.client_rows, self.offsets]
        return digest(
            [*arrays, *self.held_out.values()], (self.classes, self.encoded.preprocessing)
        )


def digest(arrays: list[np.ndarray], details: object) -> str:
    """Hashes arrays together with the `repr` of plain values."""
    result = hashlib.sha256(repr((details, [array.shape for array in arrays])).encode())
    for array in arrays:
        result.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return result.hexdigest()


def quantile_bins(targets: np.ndarray, bins: int) -> np.ndarray:
    """Stands in for classes in regression: equally filled bins of the first target."""
    return np.argsort(np.argsort(targets[:, 0], kind="stable")) * bins // len(targets)


def check_bytes(what: str, size: int) -> None:
    """Refuses data that would exhaust memory."""
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB of memory, and the limit is "
            f"{MAX_BYTES / 2**30:g} GiB. Use fewer rows or features."
        )


def check_classes(what: str, count: int) -> None:
    """Refuses a label with one class, or with too many."""
    if count < 2:
        raise InputError(f"{what} has only one class, so there is nothing to learn.")
    if count > MAX_CLASSES:
        raise InputError(
            f"{what} has {count:,} classes, and the limit is {MAX_CLASSES:,}. If it is a "
            'quantity, set data.task = "regression".'
        )


def existing_file(path: str | None, source: str, max_bytes: int) -> Path:
    """Returns `data.path`, checked to be a file that is neither empty nor too large."""
    if path is None:
        raise InputError(f"The {source} source needs `data.path`.")
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}; check `data.path`.")
    size = Path(path).stat().st_size
    if size == 0:
        raise InputError(f"{path} is empty.")
    if size > max_bytes:
        raise InputError(
            f"{path} is over the limit of {max_bytes / 2**20:,.0f} MiB for {source} files."
        )
    return Path(path)


def read_text(path: Path, encoding: str | None) -> str:
    """Returns a text file's content, with any line ending turned into a newline."""
    try:
        return path.read_text(encoding=encoding or "utf-8-sig")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set data.encoding, "
            'for example to "cp1252" or "utf-16".'
        ) from error
