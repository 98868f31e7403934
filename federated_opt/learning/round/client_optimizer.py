"""The client optimizer as the loop of local steps uses it.

For a small model, a step's cost is largely the number of operations in it. Each tensor that a
loop carries adds four, so the loop is given only the parts of the state that change.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.core.protocol import Optimizer
from federated_opt.core.round_part import Nest, Weights
from federated_opt.core.rule_optimizer import RuleOptimizer
from federated_opt.learning.round.graphs import specs_of
from federated_opt.learning.round.state import Broadcast


@dataclasses.dataclass(frozen=True)
class Descent:
    """An optimizer of any kind, from the state in which one client begins one round."""

    optimizer: Optimizer
    first_state: Nest

    def first_carried(self) -> Nest:
        """Returns what the loop carries of the first state."""
        return self.first_state

    def whole_state(self, carried: Nest) -> Nest:
        """Returns the state of which the loop carries this part."""
        return carried

    def step(
        self, carried: Nest, weights: Weights, gradient: Sequence[tf.Tensor | None]
    ) -> tuple[Nest, Weights]:
        """Takes one step."""
        return self.optimizer.next(carried, weights, gradient)

    def rate(self, steps_taken: tf.Tensor) -> tf.Tensor:
        """Returns the float64 learning rate after this many of the round's steps."""
        hparams = self.optimizer.get_hparams(self.first_state)
        _require_rate(hparams)
        return tf.cast(hparams["learning_rate"], tf.float64)

    def first_hparams(self) -> Mapping[str, tf.Tensor]:
        """Returns the hyperparameters of the round's first step."""
        return self.optimizer.get_hparams(self.first_state)


@dataclasses.dataclass(frozen=True)
class _RuleDescent(Descent):
    """The same for an optimizer of this package, whose declarations say what changes.

    Attributes:
        clock: What schedules follow, or `None` for the optimizer's own steps.
        zeros: Hyperparameters that are known to be zero.
    """

    optimizer: RuleOptimizer
    clock: tf.Tensor | None
    zeros: Sequence[str] = ()

    def first_carried(self) -> Nest:
        return self._changing_part(self.first_state)

    def whole_state(self, carried: Nest) -> Nest:
        return collections.OrderedDict(self.first_state, **carried)

    def step(
        self, carried: Nest, weights: Weights, gradient: Sequence[tf.Tensor | None]
    ) -> tuple[Nest, Weights]:
        state = self.optimizer.set_hparams(self.whole_state(carried), dict.fromkeys(self.zeros, 0))
        clock = {} if self.clock is None else {"clock": self.clock}
        state, weights = self.optimizer.next(state, weights, gradient, **clock)
        return self._changing_part(state), weights

    def rate(self, steps_taken: tf.Tensor) -> tf.Tensor:
        _require_rate(self.first_state)
        clock = self.first_state["step"] + steps_taken if self.clock is None else self.clock
        return self.optimizer.learning_rate_at(self.first_state, clock)

    def first_hparams(self) -> Mapping[str, tf.Tensor]:
        clock = self.first_state["step"] if self.clock is None else self.clock
        return self.optimizer.hparams_at(self.first_state, clock)

    def _changing_part(self, state: Nest) -> Nest:
        if type(self.optimizer) is not RuleOptimizer:
            return dict(state)  # A subclass may change any of it.
        constant = set(self.optimizer.get_hparams(state))
        # A subclass of the rule may use a slot that its parent leaves idle.
        idle_slots = vars(type(self.optimizer.rule)).get("_idle_slot_at_zero", {})
        constant.update(idle_slots[name] for name in self.zeros if name in idle_slots)
        return {name: value for name, value in state.items() if name not in constant}


@dataclasses.dataclass(frozen=True)
class ClientOptimizer:
    """The client optimizer, with the settings that say how rounds affect it.

    Attributes:
        schedule_by_round: Whether its schedules count rounds instead of local steps.
        keep_state: Whether each client keeps its state between its rounds.
        zeros: Hyperparameters that are zero throughout, whose maths is then not traced.
    """

    optimizer: Optimizer
    schedule_by_round: bool = False
    keep_state: bool = False
    zeros: tuple[str, ...] = ()

    def new_state(self, weights: Weights, hparams: Nest) -> Nest:
        """Returns the state of a client that has not trained."""
        state = self.optimizer.set_hparams(self.optimizer.initialize(specs_of(weights)), hparams)
        return tf.nest.map_structure(tf.convert_to_tensor, state)

    def begin(self, broadcast: Broadcast, weights: Weights, kept_state: Nest) -> Descent:
        """Starts a client's round from these trainable weights."""
        if self.keep_state:
            state = kept_state
        else:
            state = self.new_state(weights, broadcast.client_settings.optimizer_hparams)
        if not isinstance(self.optimizer, RuleOptimizer):
            return Descent(self.optimizer, state)
        if self.keep_state:
            state = self.optimizer.begin_round(state, weights)
        clock = broadcast.settings.rounds_done if self.schedule_by_round else None
        return _RuleDescent(self.optimizer, state, clock, self.zeros)


def first_hparams(optimizer: Optimizer) -> Nest:
    """Returns the hyperparameters that an optimizer starts with."""
    return optimizer.get_hparams(optimizer.initialize(()))


def zeros_of(optimizer: Optimizer, state: Nest = None) -> tuple[str, ...]:
    """Returns which of momentum and the like are off, in a new state or in this one."""
    if type(optimizer) is not RuleOptimizer:  # A subclass may turn them on as it goes.
        return ()
    values = first_hparams(optimizer) if state is None else state
    return tuple(name for name in optimizer.skipped_at_zero if values[name] == 0)


def _require_rate(hparams: Mapping[str, Nest]) -> None:
    if "learning_rate" not in hparams:
        raise InputError(
            "The algorithm reads the client's rate, but the client optimizer shows no "
            "`learning_rate` among its hyperparameters. Use one that does, such as sgdm."
        )
