"""Describes optimizers for the record, and tells which rounds can share a traced graph."""

import json
from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core import config, curves, declarations
from federated_opt.core.errors import InputError
from federated_opt.core.protocol import Optimizer
from federated_opt.core.round_part import RoundPart
from federated_opt.core.rule import OptimizerPart
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.experiment import names, settings
from federated_opt.rounds.client_optimizer import first_hparams, zeros_of
from federated_opt.rounds.definition import Round, Start
from federated_opt.rounds.graphs import specs_of

# These keys mean something else in the table that records an optimizer.
_NOT_HPARAMS = ("optimizer", *settings.Client.own_keys())


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the config or, for an optimizer that has none, a record that cannot be run."""
    name = type(optimizer).__name__
    if isinstance(optimizer, RuleOptimizer):
        try:
            return optimizer.get_config()
        except InputError:
            name = optimizer.rule.name
    values = {
        f"optimizer_{key}" if key in _NOT_HPARAMS else key: float(str(np.asarray(value)))
        for key, value in first_hparams(optimizer).items()
    }
    return {"optimizer": names.given(name), **values}


def graph_keys(definition: Round, start: Start) -> tuple[Hashable, Hashable]:
    """Returns a key for each side, which is equal for rounds that can share its graph."""
    is_float64 = any(weight.dtype == tf.float64 for weight in start.server.weights)
    work = definition.client
    # A hyperparameter may also decide which weights are private, and the shapes of states.
    layout = repr(
        (work.sharing, work.uploads, specs_of((start.server.shared, start.client.memory)))
    )
    parts = _part_key(work.algorithm), _part_key(work.aggregator), layout
    client = definition.client.optimizer
    client_key = _optimizer_key(client.optimizer, is_float64)
    server_key = _optimizer_key(definition.server.optimizer, is_float64)
    client_side = parts, client_key, client.schedule_by_round, client.keep_state
    return client_side, (client_side if client.is_held_by_server else parts, server_key)


def _optimizer_key(optimizer: Optimizer, is_float64: bool) -> Hashable:
    """Returns a key that is equal for optimizers that differ only in what their state holds."""
    if not isinstance(optimizer, RuleOptimizer) or names.mark_of(describe(optimizer)["optimizer"]):
        return optimizer

    def part_key(part: OptimizerPart) -> Hashable:
        # `parts` has the second optimizer of a partition too.
        table = config.split_fields(part)[0]
        # Float64 maths reads the builder's own digits, which a graph then holds.
        for name in () if is_float64 else table.keys() & part.declarations().keys():
            table[name] = {**table[name], "value": None} if isinstance(table[name], dict) else None
        return type(part), json.dumps(table, sort_keys=True)

    return tuple(map(part_key, optimizer.parts)), zeros_of(optimizer)


def _part_key(part: RoundPart) -> Hashable:
    """The same for an algorithm or aggregator, whose hyperparameters are a graph's inputs."""
    return type(part), repr(declarations.options_only(part)), tuple(curves.curves_of(part))
