"""What the rounds of a run have produced so far."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.rounds.graphs import packer
from federated_opt.rounds.state import ClientState, ServerState
from federated_opt.simulation.judging.drops import Drops

Row: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ClientStore:
    """The states of the clients that have trained, as one array per tensor with a row for each.

    The arrays are shared from round to round. The newest states wait beside them until the store
    is next read, so an interruption at any moment leaves the current store whole.
    """

    _first: ClientState
    _pack: Callable[[list[np.ndarray]], ClientState]
    _arrays: list[np.ndarray]
    _rows: dict[int, int]
    _waiting: tuple[Sequence[int], list[np.ndarray]] = ((), [])

    @classmethod
    def empty(cls, first: ClientState, capacity: int) -> "ClientStore":
        """Returns a store for up to `capacity` clients, which all begin with the state `first`."""
        arrays = []
        for tensor in tf.nest.flatten(first):
            # The system supplies the memory of a row only once it is written.
            arrays.append(np.zeros((capacity + 1, *tensor.shape), tensor.dtype.as_numpy_dtype))
            arrays[-1][0] = tensor.numpy()
        return cls(first, packer(first), arrays, {})

    def clients(self) -> list[int]:
        """Returns the clients that have a state of their own."""
        self._write_waiting()
        return sorted(self._rows)

    def states_of(self, clients: Sequence[int]) -> ClientState:
        """Returns the states of these clients, stacked along a first axis."""
        self._write_waiting()
        rows = [self._rows.get(client, 0) for client in clients]
        return self._pack([array[rows] for array in self._arrays])

    def private_after(self, clients: Sequence[int], states: ClientState) -> "Private":
        """Returns a copy of all private weights, as they are once these states are stored.

        It leaves them unstored, since the round that made them may yet be interrupted.
        """
        if not self._first.private:
            return Private()
        everyone = sorted({*self.clients(), *clients})
        arrays = self.states_of(everyone).private
        for array, new in zip(arrays, states.private, strict=True) if clients else ():
            array[np.searchsorted(everyone, clients)] = new
        return Private(everyone, arrays)

    def with_states(self, clients: Sequence[int], states: ClientState) -> "ClientStore":
        """Returns the store that follows this one, which must not be read after its successor."""
        self._write_waiting()
        arrays = [np.asarray(stacked) for stacked in tf.nest.flatten(states)]
        return dataclasses.replace(self, _waiting=(list(clients) if arrays else (), arrays))

    def _write_waiting(self) -> None:
        clients, states = self._waiting
        if clients:
            rows = [self._rows.setdefault(client, len(self._rows) + 1) for client in clients]
            for array, stacked in zip(self._arrays, states, strict=True):
                array[rows] = stacked
            object.__setattr__(self, "_waiting", ((), []))


class Private(NamedTuple):
    """The private weights of the clients that have trained, in order, with a row for each."""

    clients: Sequence[int] = ()
    arrays: tuple[np.ndarray, ...] = ()


class Best(NamedTuple):
    """The evaluation weights of one round."""

    round: int
    weights: tuple[tf.Tensor, ...]
    private: Private = Private()


class Peak(NamedTuple):
    """The highest training loss of a typical client so far, with its round."""

    loss: float
    round: int


class Progress(NamedTuple):
    """Everything that a checkpoint holds. It is replaced whole after each round.

    Attributes:
        rows: A row of metrics per round. After an interruption it may hold one row too many.
        rounds: The number of rounds done.
        divergence: Why the run counts as diverged, if it does.
        best: Under `keep_weights = "best"`, the best of the rounds that `eval_every` names.
        drops: The record of each client that has been dropped.
    """

    server: ServerState
    clients: ClientStore
    rows: list[Row]
    rounds: int = 0
    divergence: str | None = None
    best: Best | None = None
    peak: Peak | None = None
    drops: Mapping[int, Drops] = {}

    @property
    def history(self) -> list[Row]:
        """The rows of the rounds done."""
        return self.rows[: self.rounds]
