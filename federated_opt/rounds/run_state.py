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
    """Every client's state, as a flat list of arrays.

    Attributes:
        first: The state of a client that has not trained.
        pack: Makes a `ClientState` of such a list.
        by_client: The states of the clients that have trained.
    """

    first: Sequence[np.ndarray]
    pack: Callable[[Iterable[np.ndarray]], ClientState]
    by_client: Mapping[int, Sequence[np.ndarray]]

    @classmethod
    def starting_with(cls, first: ClientState) -> "ClientStore":
        """Returns the store before any client has trained."""
        return cls(list(map(np.asarray, tf.nest.flatten(first))), packer(first), {})

    def state_of(self, client: int) -> ClientState:
        """Returns one client's state."""
        return self.pack(self.by_client.get(client, self.first))

    def states_of(self, clients: Sequence[int]) -> ClientState:
        """Returns the states of these clients, stacked along a first axis."""
        own = [self.by_client.get(client, self.first) for client in clients]
        return self.pack(
            np.array([arrays[i] for arrays in own], like.dtype).reshape(len(own), *like.shape)
            for i, like in enumerate(self.first)
        )

    def with_states(self, clients: Sequence[int], states: ClientState) -> "ClientStore":
        """Returns a store in which these clients have these stacked states."""
        if not self.first:
            return self
        stacked = list(map(np.asarray, tf.nest.flatten(states)))
        # A view would keep the states of its whole cohort in memory.
        new = {client: [np.array(a[row]) for a in stacked] for row, client in enumerate(clients)}
        return dataclasses.replace(self, by_client={**self.by_client, **new})

    def stacked(self) -> tuple[list[int], ClientState]:
        """Returns the clients that have trained, in order, and their states."""
        clients = sorted(self.by_client)
        return clients, self.states_of(clients)

    def personal(self) -> "ClientStore":
        """Returns a store of nothing but the personal weights."""
        first = ClientState(personal=self.pack(self.first).personal)
        trained = self.by_client if first.personal else ()
        by_client = {client: self.state_of(client).personal for client in trained}
        return dataclasses.replace(ClientStore.starting_with(first), by_client=by_client)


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
