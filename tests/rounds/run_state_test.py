"""The store of the clients' states against a plain dictionary."""

import hypothesis
import numpy as np
import tensorflow as tf
from hypothesis import strategies

from federated_opt.rounds.run_state import ClientStore
from federated_opt.rounds.state import ByPart, ClientState
from tests.helpers import assert_identical


def state_with(number):
    optimizer = {"step": np.int64(number), "slot": np.full((2, 3), number, np.float32)}
    memory = ByPart(np.bool_(number % 2), np.zeros((0, 2), np.float16))
    personal = np.full(3, number, tf.bfloat16.as_numpy_dtype), np.float64(number / 3)
    return ClientState(optimizer, memory, (), personal)


@hypothesis.given(strategies.lists(strategies.sets(strategies.integers(0, 4), min_size=1)))
def test_every_store_keeps_the_states_that_it_was_made_with(cohorts):
    stores = [(ClientStore.starting_with(state_with(0)), dict.fromkeys(range(5), 0))]
    for number, cohort in enumerate(map(sorted, cohorts), 1):
        store, numbers = stores[-1]
        new = {client: 5 * number + client for client in cohort}
        stacked = tf.nest.map_structure(lambda *own: np.stack(own), *map(state_with, new.values()))
        stores.append((store.with_states(cohort, stacked), {**numbers, **new}))
    for store, numbers in stores:
        assert store.states_of([]).optimizer["slot"].shape == (0, 2, 3)
        assert store.states_of([3, 1]).optimizer["step"].tolist() == [numbers[3], numbers[1]]
        for client, number in numbers.items():
            assert_identical(store.state_of(client), state_with(number))
            assert_identical(store.personal().state_of(client), state_with(number).personal)
