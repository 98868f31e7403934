"""The one `Optimizer` class: it runs any rule, with any wrappers."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core import clipping, config, curves, kernels, masks, structures
from federated_opt.core.batching import Leaf
from federated_opt.core.declarations import bind, mask_fields
from federated_opt.core.errors import InputError, check_names
from federated_opt.core.hparams import store, widen
from federated_opt.core.maths import Maths, Scalars
from federated_opt.core.protocol import Optimizer
from federated_opt.core.rule import RULES, Namespace, OptimizerPart, Rule, Time, Wrapper

State: TypeAlias = collections.OrderedDict[str, Any]
_Slots: TypeAlias = dict[str, list[tf.Tensor]]

# This class builds its own control flow, so AutoGraph would only slow tracing down.
_without_autograph = tf.autograph.experimental.do_not_convert


class RuleOptimizer(Optimizer):
    """What every `build_*` function returns.

    The state is one flat `OrderedDict`: the hyperparameters by name, `step`, and then a tuple per
    slot with a tensor for each weight, in `tf.nest.flatten` order.
    """

    def __init__(self, rule: Rule, wrappers: Sequence[Wrapper] = ()) -> None:
        self._rule = _checked(rule)
        self._wrappers = tuple(_checked(wrapper) for wrapper in wrappers)
        self._parts: tuple[OptimizerPart, ...] = (self._rule, *self._wrappers)
        self._curves = {
            name: curve for part in self._parts for name, curve in curves.curves_of(part).items()
        }
        if isinstance(slots := self._rule.slots(), str) and len(slots) > 1:
            raise InputError(f'In {rule.name}, `slots` must return a tuple: write ("{slots}",).')
        self._slot_owners = {name: part for part in self._parts for name in part.slots()}
        names = [n for part in self._parts for n in (*part.declarations(), *part.slots())]
        if repeated := [
            n for n, count in collections.Counter([*names, "step"]).items() if count > 1
        ]:
            raise InputError(
                f"The state of {rule.name} would hold {repeated[0]!r} twice; rename it."
            )
        if rule.weight_decay_mask is not None and "weight_decay" not in self._curves:
            raise InputError(f"{rule.name} has no weight decay; remove `weight_decay_mask`.")
        self._maths = Maths.of(self._rule, self._wrappers)

    def __repr__(self) -> str:
        return f"RuleOptimizer({', '.join(map(repr, self._parts))})"

    @property
    def rule(self) -> Rule:
        """The rule, with the arguments that the builder was given."""
        return self._rule

    @property
    def wrappers(self) -> tuple[Wrapper, ...]:
        """The wrappers around the rule, in the order in which they apply."""
        return self._wrappers

    @property
    def skipped_at_zero(self) -> list[str]:
        """The hyperparameters whose arithmetic is left out while they are zero."""
        # A schedule that passes through zero follows the full equations.
        return [
            name
            for part in self._parts
            for name, declared in part.declarations().items()
            if declared.skip_at_zero and self._curves[name].factor is None
        ]

    @_without_autograph
    def initialize(self, specs: Any) -> State:
        """Returns the initial state for weights with these shapes and dtypes."""
        state = collections.OrderedDict(
            (name, store(curve.valid, curve.level)) for name, curve in self._curves.items()
        )
        state["step"] = np.int32(0)
        zeros = []
        for label, spec in zip(
            structures.labels("specs", specs), tf.nest.flatten(specs), strict=True
        ):
            if not tf.TensorShape(spec.shape).is_fully_defined():
                raise InputError(f"{label} has shape {spec.shape}; give its full shape.")
            zeros.append(tf.TensorSpec(spec.shape, structures.maths_dtype(spec.dtype)))
        for name in self._slot_owners:
            state[name] = tuple(tf.zeros(s.shape, s.dtype) for s in self._slot_specs(name, zeros))
        if starters := [part for part in self._parts if _defines(part, "start")]:
            state.update(self._start(state, [tf.zeros(s.shape, s.dtype) for s in zeros], starters))
        return state

    @_without_autograph
    def next(
        self, state: State, weights: Any, gradients: Any, *, clock: Any = None
    ) -> tuple[State, Any]:
        """Takes one step, and returns the new state and weights. No argument is changed.

        Args:
            state: The result of `initialize`, `next` or `set_hparams`.
            weights: Tensors or variables in any `tf.nest` structure.
            gradients: The same structure. A `tf.IndexedSlices` is made dense. `None` leaves that
                weight and its slots as they are.
            clock: What schedules follow in place of the steps taken, such as the round.

        Raises:
            InputError: If the weights, the gradients and the state do not match.
        """
        flat = structures.flatten_weights(weights)
        dense = structures.flatten_gradients(gradients, weights, flat)
        slots = self._read_slots(state, weights, flat)
        taken = tf.cast(state["step"], tf.int32)
        time = Time(
            tf.cast(taken + 1, tf.float64), tf.cast(taken if clock is None else clock, tf.float64)
        )
        skips = [wrapper.skips(flat) for wrapper in self._wrappers]
        active = {
            i: _promote(gradient)
            for i, gradient in enumerate(dense)
            if gradient is not None and not any(skip[i] for skip in skips)
        }
        if limits := [name for name in clipping.KEYWORDS if name in self._curves]:
            dtype = tf.float64 if any(w.dtype == tf.float64 for w in flat) else tf.float32
            values = self._values(state, time.clock, dtype)
            active = clipping.clip(active, {name: values[name] for name in limits})

        starters = [part for part in self._parts if _defines(part, "start")]
        if flat and starters:
            # Only now are the weights known, and the values that `set_hparams` may have changed.
            kept = {name: tuple(slots[name]) for part in starters for name in part.slots()}
            chosen = tf.cond(
                tf.equal(taken, 0),
                lambda: {**kept, **self._start(state, flat, starters)},
                lambda: kept,
            )
            slots.update({name: list(slot) for name, slot in chosen.items()})

        decays = [True] * len(flat)
        if self._rule.weight_decay_mask is not None:
            decays = masks.select("weight_decay_mask", self._rule.weight_decay_mask, flat)
        groups: dict[tuple[tf.DType, bool], dict[int, Leaf]] = collections.defaultdict(dict)
        for i, gradient in active.items():
            own = {name: slot[i] for name, slot in slots.items()}
            groups[gradient.dtype, decays[i]][i] = Leaf(_promote(flat[i]), gradient, own)
        for (dtype, decay), leaves in groups.items():
            scalars = self._scalars(state, time, dtype, decay)
            stepped, changed = kernels.update_all(
                self._maths, leaves, scalars, self.skipped_at_zero
            )
            for i, weight in stepped.items():
                flat[i] = tf.cast(weight, flat[i].dtype)
                for name, slot in changed.items():
                    slots[name][i] = slot[i]

        new_state = collections.OrderedDict((name, state[name]) for name in self._curves)
        new_state["step"] = taken + 1
        new_state.update((name, tuple(slot)) for name, slot in slots.items())
        return new_state, tf.nest.pack_sequence_as(weights, flat)

    def get_hparams(self, state: State) -> State:
        """Returns the hyperparameters. For a scheduled one this is the level of its curve."""
        self._check_keys(state)
        return collections.OrderedDict((name, state[name]) for name in self._curves)

    @_without_autograph
    def set_hparams(self, state: State, hparams: Mapping[str, Any]) -> State:
        """Returns a copy of `state` with some hyperparameters replaced.

        Setting a scheduled hyperparameter rescales its whole curve.

        Raises:
            InputError: For an unknown name, or a concrete value that is out of range.
        """
        self._check_keys(state)
        check_names("hyperparameter", hparams, self._curves)
        changed = collections.OrderedDict((key, state[key]) for key in self._keys())
        for name, value in hparams.items():
            if callable(value):
                raise InputError(f"The state holds numbers; give `{name}` its schedule at build.")
            valid = self._curves[name].valid
            changed[name] = store(valid, valid.check(name, value))
        return changed

    @_without_autograph
    def evaluation_weights(self, state: State, weights: Any) -> Any:
        """Returns the weights to evaluate and deploy: for most rules, `weights` themselves."""
        flat = structures.flatten_weights(weights)
        slots = self._read_slots(state, weights, flat)
        for part in self._parts:
            if _defines(part, "evaluation_weight"):
                for i, weight in enumerate(flat):
                    own = Namespace(**{name: slot[i] for name, slot in slots.items()})
                    promoted = _promote(weight)
                    bound = self._bound(part, state, state["step"], promoted.dtype)
                    result = tf.cast(bound.evaluation_weight(promoted, own), weight.dtype)
                    # Slots learn the starting weights only on the first step.
                    flat[i] = tf.where(tf.equal(state["step"], 0), weight, result)
        return tf.nest.pack_sequence_as(weights, flat)

    @_without_autograph
    def begin_round(self, state: State, weights: Any) -> State:
        """Readies a client's state from an earlier round: `proximal` and `lookahead` restart."""
        restarted = [wrapper for wrapper in self._wrappers if wrapper.per_round]
        flat = structures.flatten_weights(weights)
        return collections.OrderedDict(state, **self._start(state, flat, restarted))

    @_without_autograph
    def learning_rate_at(self, state: State, clock: Any) -> tf.Tensor:
        """Returns the float64 learning rate, with its schedule, after `clock` steps."""
        clock = tf.cast(clock, tf.float64)
        return bind(self._rule, self.hparams_at(state, clock)).scheduled_rate(clock)

    def hparams_at(self, state: State, clock: Any) -> dict[str, tf.Tensor]:
        """Returns each hyperparameter in float64, with its schedule, after `clock` steps."""
        return self._values(state, tf.cast(clock, tf.float64), tf.float32)

    def get_config(self) -> dict[str, Any]:
        """Returns the builder's arguments as plain JSON values, for `from_config`.

        Raises:
            InputError: If an argument is a function, a Keras schedule or a symbolic tensor.
        """
        wrappers = {wrapper.name: config.describe(wrapper) for wrapper in self._wrappers}
        name = RULES.name_of(type(self._rule))
        return {"optimizer": name, **config.describe(self._rule), **wrappers}

    def _values(self, state: State, clock: tf.Tensor, dtype: tf.DType) -> dict[str, tf.Tensor]:
        """Returns each hyperparameter's float64 value at `clock`, for maths in `dtype`."""
        values = {}
        for name, curve in self._curves.items():
            stored = tf.convert_to_tensor(state[name])
            if dtype == tf.float64 and stored.dtype == tf.float32:
                value = widen(stored, curve.level)
            else:
                value = tf.cast(stored, tf.float64)
            values[name] = value if curve.factor is None else value * curve.factor(clock)
        return values

    def _bound(
        self, part: OptimizerPart, state: State, clock: Any, dtype: tf.DType
    ) -> OptimizerPart:
        values = self._values(state, tf.cast(clock, tf.float64), dtype)
        return bind(part, {name: tf.cast(value, dtype) for name, value in values.items()})

    def _scalars(self, state: State, time: Time, dtype: tf.DType, decay: bool) -> Scalars:
        values = self._values(state, time.clock, dtype)
        if not decay:
            values["weight_decay"] = tf.zeros((), tf.float64)
        exact = Scalars(
            values, [dict(bind(part, values).coefficients(time)) for part in self._parts]
        )
        return tf.nest.map_structure(lambda value: tf.cast(value, dtype), exact)

    def _start(
        self, state: State, weights: Sequence[tf.Tensor], parts: Sequence[OptimizerPart]
    ) -> dict[str, tuple[tf.Tensor, ...]]:
        """Returns the slots of `parts` that do not start at zero."""
        promoted = [_promote(weight) for weight in weights]
        slots = collections.defaultdict(list)
        for part in parts:
            dtypes = dict.fromkeys(weight.dtype for weight in promoted)
            bound = {dtype: self._bound(part, state, 0, dtype) for dtype in dtypes}
            for weight in promoted:
                for name, slot in bound[weight.dtype].start(weight).items():
                    slots[name].append(slot)
        return {name: tuple(slot) for name, slot in slots.items()}

    def _slot_specs(self, name: str, weights: Sequence[Any]) -> list[tf.TensorSpec]:
        shape_for = self._slot_owners[name].slot_shape
        return [
            tf.TensorSpec(shape_for(name, tuple(w.shape)), structures.maths_dtype(w.dtype))
            for w in weights
        ]

    def _read_slots(self, state: State, weights: Any, flat: Sequence[tf.Tensor]) -> _Slots:
        self._check_keys(state)
        return {
            name: structures.flatten_slot(name, state[name], self._slot_specs(name, flat), weights)
            for name in self._slot_owners
        }

    def _keys(self) -> list[str]:
        return [*self._curves, "step", *self._slot_owners]

    def _check_keys(self, state: State) -> None:
        if isinstance(state, Mapping) and (odd := set(state) ^ set(self._keys())):
            raise InputError(
                f"This state is not from this {self._rule.name} optimizer: they disagree on "
                f"{sorted(odd)}. Build the optimizer with the options that made the state."
            )


def _promote(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, structures.maths_dtype(tensor.dtype))


def _defines(part: OptimizerPart, method: str) -> bool:
    return getattr(type(part), method) is not getattr(OptimizerPart, method)


def _checked(part: Any) -> Any:
    """Checks the options of a rule or wrapper, and returns it with its masks normalized."""
    given = [name for name in mask_fields(part) if getattr(part, name) is not None]
    checked_masks = {name: masks.check(name, getattr(part, name)) for name in given}
    return dataclasses.replace(part, **config.checked_options(part), **checked_masks)
