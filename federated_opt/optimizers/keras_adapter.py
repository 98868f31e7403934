"""Runs an optimizer of this package inside Keras 2 or Keras 3."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from federated_opt.core import registry
from federated_opt.core.errors import InputError
from federated_opt.core.rule_optimizer import RuleOptimizer

_KERAS_SETTINGS = ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema")


@tf.keras.utils.register_keras_serializable(package="federated_opt")
class KerasOptimizer(tf.keras.optimizers.Optimizer):
    """Holds the state in Keras variables, Keras's own `learning_rate` and `iterations` too."""

    def __init__(self, optimizer: RuleOptimizer, name: str = "federated_opt") -> None:
        hparams = optimizer.get_hparams(optimizer.initialize(()))
        rate_key = next((key for key in ("learning_rate", "scale") if key in hparams), None)
        if rate_key is None:
            raise InputError("Keras needs a `learning_rate`; give this optimizer one as a number.")
        rate = float(hparams.pop(rate_key))
        if hasattr(tf.keras.optimizers.Optimizer, "apply"):  # Keras 3
            super().__init__(learning_rate=rate, name=name)
        else:
            super().__init__(name=name, jit_compile=False)
            self._learning_rate = self._build_learning_rate(rate)
        self._optimizer, self._rate_key = optimizer, rate_key
        self._rule_weights: list[Any] = []
        self._rule_slots: list[Any] = []
        self._fixed_at_build = frozenset([*hparams, *_KERAS_SETTINGS])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_fixed_at_build", ()) and value is not None:
            raise ValueError(
                f"Only `learning_rate` can be set on this optimizer. Give `{name}` to the builder."
            )
        super().__setattr__(name, value)

    def build(self, variables: Sequence[Any]) -> None:
        if getattr(self, "_built", False):
            return
        super().build(variables)
        # Past Keras's attribute tracking, which would count these as the optimizer's own.
        object.__setattr__(self, "_rule_weights", list(variables))
        with tf.init_scope():
            # A checkpoint that was restored earlier fills each variable as it is made, so nothing
            # may be assigned here. A slot that does not start at zero is set by the first step.
            for index, slot in enumerate(tf.nest.flatten(self._split_state()[1])):
                dtype = tf.as_dtype(slot.dtype).name
                variable = self.add_variable(slot.shape, dtype=dtype, name=f"slot_{index}")
                self._rule_slots.append(variable)
        self._built = True  # Keras 2 asks for this before it loads an `.h5` file.

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], **kwargs: Any) -> Any:
        """Takes one step. A built variable that is left out counts as having no gradient."""
        gradients, variables = zip(*grads_and_vars, strict=True)
        self.apply(gradients, variables)
        return self.iterations

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Takes one step, with Keras 3's signature."""
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError("`as_keras` does not sum gradients across replicas; use one device.")
        variables = self._rule_weights if trainable_variables is None else trainable_variables
        with tf.init_scope():
            self.build(variables)
        given = {id(variable): grad for grad, variable in zip(grads, variables, strict=True)}
        gradients = [given.pop(id(variable), None) for variable in self._rule_weights]
        if given:
            raise ValueError(
                "This optimizer was built for other variables; make a new one. If Keras 3 loaded "
                "it from an `.h5` file, which loses its state, save as `.keras`."
            )

        with tf.init_scope():
            state, slots = self._split_state()
        state.update(tf.nest.pack_sequence_as(slots, self._rule_slots))
        state.update(
            {self._rate_key: tf.convert_to_tensor(self.learning_rate)}, step=self.iterations
        )
        state, weights = self._optimizer.next(state, self._rule_weights, gradients)
        new_slots = tf.nest.flatten({name: state[name] for name in slots})
        for variable, value in zip(self._rule_slots, new_slots, strict=True):
            variable.assign(value)
        for variable, value in zip(self._rule_weights, weights, strict=True):
            constraint = getattr(variable, "constraint", None)
            variable.assign(value if constraint is None else constraint(value))
        self._iterations.assign_add(1)

    def evaluation_weights(self) -> list[np.ndarray]:
        """Returns the trainable weights to evaluate: see `RuleOptimizer.evaluation_weights`."""
        state, slots = self._split_state()
        state.update(tf.nest.pack_sequence_as(slots, self._rule_slots), step=self.iterations)
        return [w.numpy() for w in self._optimizer.evaluation_weights(state, self._rule_weights)]

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("Give the builder a `weight_decay_mask` instead.")

    def get_config(self) -> dict[str, Any]:
        rate = float(self.learning_rate.numpy())
        return {"optimizer": self._optimizer.get_config(), "name": self.name, "learning_rate": rate}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "KerasOptimizer":
        optimizer = cls(registry.from_config(config["optimizer"]), config["name"])
        optimizer.learning_rate = config["learning_rate"]
        return optimizer

    def _split_state(self) -> tuple[collections.OrderedDict[str, Any], dict[str, Any]]:
        """Returns an initial state, and its slots alone."""
        specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in self._rule_weights]
        state = self._optimizer.initialize(specs)
        others = "step", *self._optimizer.get_hparams(state)
        return state, {name: value for name, value in state.items() if name not in others}


def as_keras(optimizer: RuleOptimizer) -> KerasOptimizer:
    """Returns a Keras optimizer that takes the same steps, for a centralized baseline.

    It works in `model.fit` and `apply_gradients`, and callbacks can set its `learning_rate`, which
    in a partition is the first optimizer's, and for `auto` its `scale`. It resumes exactly wherever
    Keras's own Adam does. To save a whole model, `get_config` must be able to describe the
    optimizer; import `federated_opt.optimizers` before loading one.

    Example:
        >>> model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
        >>> model.compile(fo.as_keras(fo.build_adamp(1e-3)), loss="mse")
    """
    if not isinstance(optimizer, RuleOptimizer):
        raise TypeError(f"`as_keras` takes an optimizer of federated_opt, not {optimizer!r}.")
    return KerasOptimizer(optimizer)
