"""A run between two rounds, as a value. Nothing in it ever changes, so it can be shared."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import Weights
from federated_opt.rounds.drops import Drops
from federated_opt.rounds.graphs import packer
from federated_opt.rounds.state import ClientState, Hparams, ServerState

Row: TypeAlias = dict[str, Any]  # A line of metrics.csv.


@dataclasses.dataclass(frozen=True)
class ClientStore:
    """Every client's state. Each is one row of bytes, since an array for each tensor is slow.

    Attributes:
        first: The state of a client that has not trained, as a flat list of arrays.
        pack: Makes a `ClientState` of such a list.
        by_client: The rows of the clients that have trained.
    """

    first: Sequence[np.ndarray]
    pack: Callable[[Iterable[np.ndarray]], ClientState]
    by_client: Mapping[int, np.ndarray]

    @classmethod
    def starting_with(cls, first: ClientState) -> "ClientStore":
        """Returns the store before any client has trained."""
        return cls(list(map(np.asarray, tf.nest.flatten(first))), packer(first), {})

    def state_of(self, client: int) -> ClientState:
        """Returns one client's state."""
        return self.pack(stacked[0] for stacked in self._arrays_of([client]))

    def states_of(self, clients: Sequence[int]) -> ClientState:
        """Returns the states of these clients, stacked along a first axis."""
        return self.pack(self._arrays_of(clients))

    def with_states(self, clients: Sequence[int], states: ClientState) -> "ClientStore":
        """Returns a store in which these clients have these stacked states."""
        if not self.first or not clients:
            return self
        parts = [_as_bytes(stacked, len(clients)) for stacked in tf.nest.flatten(states)]
        # A view would keep the states of its whole cohort in memory.
        new = {client: row.copy() for client, row in zip(clients, np.hstack(parts), strict=True)}
        return dataclasses.replace(self, by_client={**self.by_client, **new})

    def stacked(self) -> tuple[list[int], ClientState]:
        """Returns the clients that have trained, in order, and their states."""
        clients = sorted(self.by_client)
        return clients, self.states_of(clients)

    def personal(self) -> "ClientStore":
        """Returns a store of nothing but the personal weights."""
        first = ClientState(personal=self.pack(self.first).personal)
        size = sum(weight.nbytes for weight in first.personal)  # They come last in a row.
        by_client = {client: row[-size:] for client, row in self.by_client.items()} if size else {}
        return dataclasses.replace(ClientStore.starting_with(first), by_client=by_client)

    def _arrays_of(self, clients: Sequence[int]) -> list[np.ndarray]:
        if not self.first:
            return []
        rows = [self.by_client.get(client) for client in clients]
        if any(row is None for row in rows):
            untrained = np.concatenate([_as_bytes(array, 1)[0] for array in self.first])
            rows = [untrained if row is None else row for row in rows]
        ends = np.cumsum([array.nbytes for array in self.first])
        columns = np.split(np.array(rows, np.uint8).reshape(len(rows), ends[-1]), ends[:-1], 1)
        return [
            column.flatten().view(like.dtype).reshape(len(rows), *like.shape)
            for column, like in zip(columns, self.first, strict=True)
        ]


def _as_bytes(stacked: np.ndarray, rows: int) -> np.ndarray:
    flat = np.ravel(stacked).view(np.uint8)
    return flat.reshape(rows, len(flat) // rows)


class Snapshot(NamedTuple):
    """The weights of one round that are scored and handed back: the shared, and the personal."""

    round: int
    weights: Weights
    clients: ClientStore


class Peak(NamedTuple):
    """The highest training loss of a typical client so far, with its round."""

    loss: float
    round: int


class Change(NamedTuple):
    """A hyperparameter that was set after this many rounds."""

    after_round: int
    table: str
    name: str
    value: float

    def to_dict(self) -> dict[str, Any]:
        """Returns it as a folder and a result show it."""
        key = f"{self.table}.{self.name}"
        return {"after_round": self.after_round, "hparam": key, "value": self.value}


class RunState(NamedTuple):
    """All that the next round depends on, and so all that a checkpoint holds.

    Attributes:
        hparams: Those in force. The server optimizer's are in its own state.
        rows: It begins with a row for each round done. Later states may have added to the list.
        rounds: The number of rounds done.
        changes: Every call of `set_hparams` so far.
        divergence: Why the run counts as diverged, if it does.
        best: Under `keep_weights = "best"`, the best of the rounds that `eval_every` names.
        drops: The record of each client that has been dropped.
    """

    server: ServerState
    clients: ClientStore
    hparams: Hparams
    rows: list[Row]
    rounds: int = 0
    changes: tuple[Change, ...] = ()
    divergence: str | None = None
    best: Snapshot | None = None
    peak: Peak | None = None
    drops: Mapping[int, Drops] = {}

    @property
    def history(self) -> list[Row]:
        """The rows of the rounds done."""
        return self.rows[: self.rounds]

    @property
    def row(self) -> Row:
        """The latest round's row."""
        return self.rows[self.rounds - 1]

    def with_row(self, row: Row) -> "RunState":
        """Counts one more round. The first state to follow this one extends its list."""
        rows = self.rows if len(self.rows) == self.rounds else self.history
        rows.append(row)
        return self._replace(rows=rows, rounds=self.rounds + 1)
