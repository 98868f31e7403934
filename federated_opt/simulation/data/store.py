"""Loads each source once, and splits it once for each seed."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from federated_opt.core.cache import Cache
from federated_opt.simulation.data import earlier_run, sources, splitting
from federated_opt.simulation.data.examples import Encoded, Examples, FederatedData
from federated_opt.simulation.data.nests import Nest
from federated_opt.simulation.experiment import settings

_SPLITS_KEPT = 8


class DataStore:
    """The data of one run or sweep.

    Attributes:
        loaded: The examples loaded so far, by the settings that loaded them.
    """

    def __init__(self, given: Any = None, validation: Any = None) -> None:
        """Takes data from Python that stands in for the source that an experiment names."""
        self._given, self._validation = given, validation
        self.loaded: dict[str, Examples] = {}
        self._splits, self._tensors = Cache(_SPLITS_KEPT), Cache(_SPLITS_KEPT)

    def examples(self, data: settings.Data) -> Examples:
        """Loads the source."""
        key = sources.identity(data)
        if key not in self.loaded:
            self.loaded[key] = sources.load(data, self._given, self._validation)
        return self.loaded[key]

    def resolve(self, data: settings.Data) -> settings.Data:
        """Fills in the keys of the split that apply to the source, and clears the others."""
        return splitting.resolve(data, self.examples(data))

    def split(self, data: settings.Data, seed: int, earlier: str | None = None) -> FederatedData:
        """Splits the source for a seed. A table is encoded as in the `earlier` run, if any."""
        source, resolved = self.examples(data), self.resolve(data)

        def make() -> FederatedData:
            fitted = source if earlier is None else earlier_run.encoded_alike(source, Path(earlier))
            return splitting.split(fitted, resolved, seed)

        return self._splits.get((repr(resolved), seed, earlier), make)

    def input_tensors(self, encoded: Encoded) -> Nest:
        """Returns `x` as tensors, which the splits of the same arrays share."""
        # Keeping the arrays beside their tensors stops their id from being reused.
        return self._tensors.get(
            id(encoded), lambda: (encoded, tf.nest.map_structure(tf.constant, encoded.x))
        )[1]
