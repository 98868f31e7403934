"""Decides whether the `local` engine trains a run's clients in blocks, and in which."""

import math
import typing
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core.round_part import count_bytes
from federated_opt.data import limits
from federated_opt.rounds.definition import Round, Start
from federated_opt.tasks.keras_task import KerasTask

# With a larger step, the threads spend their time on arithmetic, which batching does not save.
_LARGEST_STEP = 250_000  # Weights times rows.
# A block lasts as long as its longest client, and one of its steps costs as much as several on a
# thread. So blocks pay only if a call holds this many times the examples of its largest client.
_FEWEST_CLIENTS = 12
# These are multiples of the widest vector register, so that no client of a shared block lands in a
# loop's scalar remainder, where functions such as `exp` round differently.
_BLOCK_SIZES = (32, 16)
_BLOCK_BYTES = 2**20  # Of weights and examples. A block that stays in the cache is fastest.
_COPIES = 16  # A block needs this many times those bytes, for gradients, slots and sums.


class Blocks(NamedTuple):
    """The shape of the computation: clients side by side, and the rows of each in a step."""

    clients: int
    rows: int


def pays(definition: Round, start: Start, cohorts: float) -> bool:
    """Returns whether steps are small, and a call with so many cohorts keeps its blocks busy."""
    weights = sum(weight.shape.num_elements() for weight in start.server.weights)
    sizes, cohort_size = _sizes(definition), definition.federation.usual_cohort or 1
    typical_largest = np.quantile(sizes, 1 - 1 / (cohort_size + 1))
    is_busy = cohorts * cohort_size * sizes.mean() >= _FEWEST_CLIENTS * typical_largest
    return bool(is_busy) and weights * _rows(definition) <= _LARGEST_STEP


def blocks_for(definition: Round, start: Start, task: KerasTask, cohorts: float) -> Blocks:
    """Returns the largest blocks that stay small, or else the smallest.

    A run that has its blocks to itself gets an even number of them, cut to fit its cohort.
    """
    rows = _rows(definition)
    one_row = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in tf.nest.flatten(task.specs)]
    size = count_bytes(start.server.weights) + rows * count_bytes(one_row)
    clients = next((n for n in _BLOCK_SIZES if n * size <= _BLOCK_BYTES), _BLOCK_SIZES[-1])
    if cohorts <= 1:
        in_all = cohorts * (definition.federation.usual_cohort or 1)
        clients = math.ceil(in_all / (2 * math.ceil(in_all / clients / 2)))
    limits.check_bytes("A block of clients under `batched`", _COPIES * clients * size)
    return Blocks(clients, rows)


def _rows(definition: Round) -> int:
    return min(definition.federation.batch_size, int(_sizes(definition).max()))


def _sizes(definition: Round) -> np.ndarray:
    return typing.cast(np.ndarray, definition.federation.client_sizes)  # The simulator knows them.
