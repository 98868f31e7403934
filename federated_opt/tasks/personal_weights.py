"""The weights that clients have kept to themselves, as a finished run hands them over."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from federated_opt.core.errors import InputError, listing

IN_RUN_FOLDER = "private_weights.npz"


class PersonalWeights(NamedTuple):
    """Each client's own weights. A run with one model for all has none.

    Attributes:
        clients: The names of the clients that have trained.
        by_place: For each personal weight's place in the model's order, a row for each client.
    """

    clients: Sequence[str]
    by_place: Mapping[int, np.ndarray]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "PersonalWeights":
        """Reads what `to_arrays` returned."""
        weights = {name: rows for name, rows in arrays.items() if name != "clients"}
        by_place = {int(name.removeprefix("weight_")): rows for name, rows in weights.items()}
        return cls(arrays["clients"].tolist(), by_place)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the content of the file."""
        weights = {f"weight_{place:03}": rows for place, rows in self.by_place.items()}
        return {"clients": np.array(self.clients, str), **weights}

    def of(self, client: object, common: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns all of one client's weights."""
        if not self.by_place:
            raise InputError("This run has one model for all clients, so do not name a client.")
        if str(client) not in self.clients:
            raise InputError(
                f"No client called {str(client)!r} has trained. Choose from: "
                f"{listing(self.clients)}."
            )
        row = self.clients.index(str(client))
        own = {place: rows[row] for place, rows in self.by_place.items()}
        return [own.get(place, weight) for place, weight in enumerate(common)]
