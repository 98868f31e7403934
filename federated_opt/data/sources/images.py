"""The built-in image sets, with pixels from 0 to 1."""

import dataclasses
import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.data import arrays, limits
from federated_opt.data.examples import Encoded, Examples
from federated_opt.experiment import settings

_IDX_FILES = {
    "x": "train-images-idx3-ubyte",
    "y": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def load_digits(data: settings.Data) -> Examples:
    """Loads the 1,797 digits of 8 by 8 pixels that scikit-learn bundles."""
    from sklearn import datasets  # Slow to import, and most sources do without it.

    digits = datasets.load_digits()
    train = {"x": digits.images[..., None] / 16, "y": digits.target}
    return arrays.from_sets({"train": train}, "classification")


def load_fashion_mnist(data: settings.Data) -> Examples:
    """Loads the four IDX files in `data.path` or, without a path, has Keras download them."""
    if data.path is not None:
        named = {key: _read_idx(Path(data.path), name) for key, name in _IDX_FILES.items()}
    else:
        try:
            train, test = tf.keras.datasets.fashion_mnist.load_data()
        except Exception as error:  # Keras raises a bare Exception when a download fails.
            raise InputError(
                f"Could not download Fashion-MNIST ({error}). Set `data.path` to a folder that "
                "holds its four IDX files."
            ) from error
        named = dict(zip(_IDX_FILES, (*train, *test), strict=True))
    loaded = arrays.from_sets(arrays.Reader().read_named(named), "classification")
    pixels = loaded.encode(np.arange(0)).x[..., None] / np.float32(255)
    return dataclasses.replace(loaded, encode=Encoded(pixels, loaded.labels))


def _read_idx(folder: Path, name: str) -> np.ndarray:
    path = next((p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if path is None:
        raise InputError(f"There is no {name}.gz in {folder}; check `data.path`.")
    rank = 3 if "images" in name else 1
    damaged = f"{path} is damaged or cut short; download it again."
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * (rank + 1)))
            if magic != 0x800 + rank:
                raise InputError(damaged)
            limits.check_bytes(str(path), 4 * math.prod(shape))
            content = file.read(math.prod(shape) + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise InputError(damaged) from error
    if len(content) != math.prod(shape):
        raise InputError(damaged)
    return np.frombuffer(content, np.uint8).reshape(shape)
