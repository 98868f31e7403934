"""The one `Optimizer` class: it runs any rule, with any wrappers."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from federated_opt.core import config, layers, masks, structures, wrapper_config, zero_weights
from federated_opt.core.declarations import bind, mask_fields
from federated_opt.core.errors import InputError, check_names, log
from federated_opt.core.hparams import as_float64, store
from federated_opt.core.layer import Entries, Work
from federated_opt.core.members import Member, Place
from federated_opt.core.protocol import Optimizer
from federated_opt.core.rule import RULES, Namespace, OptimizerPart, Rule, overrides_method
from federated_opt.core.rule_layer import skipped_at_zero
from federated_opt.core.wrapper import Wrapper

State: TypeAlias = collections.OrderedDict[str, Any]
_Member: TypeAlias = Member[OptimizerPart]

# This class builds its own control flow, so AutoGraph would only slow tracing down.
_without_autograph = tf.autograph.experimental.do_not_convert


class RuleOptimizer(Optimizer):
    """What every `build_*` function returns.

    The state is one flat `OrderedDict`: the hyperparameters by name, `step`, any scalars that are
    kept for the whole model, and then a tuple per slot with a tensor for each weight, in
    `tf.nest.flatten` order.
    """

    def __init__(self, rule: Rule, wrappers: Sequence[Wrapper] = ()) -> None:
        self._rule = _checked(rule)
        self._wrappers = tuple(_checked(wrapper) for wrapper in wrappers)
        self._layer = layers.arrange(self._rule, self._wrappers, Place())
        members = self._members = self._layer.members
        self._curves = {m.key(name): curve for m in members for name, curve in m.curves.items()}
        self._model_slots = [key for m in members for key in m.model_slot_keys.values()]
        self._starters = [m for m in members if overrides_method(m.part, OptimizerPart, "start")]
        self._warnings: set[str] = set()
        keys = [
            m.key(name)
            for m in members
            for name in (*m.part.declarations(), *m.part.model_slots(), *m.part.slots())
        ]
        if repeated := [
            k for k, count in collections.Counter([*keys, "step"]).items() if count > 1
        ]:
            raise InputError(
                f"The state of {rule.name} would hold {repeated[0]!r} twice; rename it."
            )
        if rule.weight_decay_mask is not None and "weight_decay" not in members[0].curves:
            raise InputError(f"{rule.name} has no weight decay; remove `weight_decay_mask`.")

    def __repr__(self) -> str:
        return f"RuleOptimizer({', '.join(map(repr, (self._rule, *self._wrappers)))})"

    def __call__(self, *arguments: Any, **keywords: Any) -> "RuleOptimizer":
        """Refuses to stand in for a function of the learning rate, which some of TFF wants."""
        if not (arguments or keywords):
            return self  # Programs write `optimizer() if callable(optimizer) else optimizer`.
        raise TypeError(
            "This optimizer is built already, but a function of the learning rate is wanted here. "
            f"Pass `lambda rate: fo.build_{self._rule.name}(rate)`."
        )

    @property
    def rule(self) -> Rule:
        """The rule, with the arguments that the builder was given."""
        return self._rule

    @property
    def wrappers(self) -> tuple[Wrapper, ...]:
        """The wrappers around the rule, from the innermost on."""
        return self._wrappers

    @property
    def parts(self) -> list[OptimizerPart]:
        """Every rule and wrapper, on both sides of any partition."""
        return [member.part for member in self._members]

    @property
    def rules(self) -> list[Rule]:
        """`rule`, and those on the other side of any partition."""
        return [part for part in self.parts if isinstance(part, Rule)]

    @property
    def skipped_at_zero(self) -> list[str]:
        """The hyperparameters whose arithmetic is left out while they are zero."""
        return [member.key(name) for member in self._members for name in skipped_at_zero(member)]

    @_without_autograph
    def initialize(self, specs: Any) -> State:
        """Returns the initial state for weights with these shapes and dtypes."""
        flat = []
        for label, spec in zip(
            structures.labels("specs", specs), tf.nest.flatten(specs), strict=True
        ):
            if not tf.TensorShape(spec.shape).is_fully_defined():
                raise InputError(f"{label} has shape {spec.shape}; give its full shape.")
            flat.append(tf.TensorSpec(spec.shape, spec.dtype))

        state = collections.OrderedDict(
            (name, store(curve.valid, curve.level)) for name, curve in self._curves.items()
        )
        state["step"] = np.int32(0)
        state.update(dict.fromkeys(self._model_slots, np.float64(0)))
        for member in self._members:
            own = [flat[i] for i in member.place.initial_positions(flat)]
            if not own and len(flat) > 1 and isinstance(member.part, Rule):
                self._warn_once(f"The partition's `mask` leaves {member.part.name} no tensor.")
            for name, key in member.slot_keys.items():
                state[key] = tuple(map(_zeros, _slot_specs(member, name, own)))
            if member in self._starters:
                state.update(_start(member, state, map(_zeros, own)))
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
            InputError: If the weights, the gradients and the state do not match, or if TFF's
                Mime Lite is being built and would compute the wrong thing with this optimizer.
        """
        if zero_weights.is_tffs_call():
            zero_weights.check(self._members, self.initialize, self._step, weights)
        return self._step(state, weights, gradients, clock)

    def _step(
        self, state: State, weights: Any, gradients: Any, clock: Any = None
    ) -> tuple[State, Any]:
        flat = structures.flatten_weights(weights)
        dense = structures.flatten_gradients(gradients, weights, flat)
        entries = self._entries(state, weights, flat)
        taken = tf.cast(state["step"], tf.int32)
        if flat and self._starters:
            # Only now are the weights known, and the values that `set_hparams` may have changed.
            entries.update(self._started_if(tf.equal(taken, 0), entries, flat))

        skipped = self._skipped(flat)
        active = [
            i for i, gradient in enumerate(dense) if gradient is not None and i not in skipped
        ]
        work = Work(
            specs=[tf.TensorSpec(weight.shape, weight.dtype) for weight in flat],
            structure=weights,
            weights={i: _promote(flat[i]) for i in active},
            gradients={i: _promote(dense[i]) for i in active},
            steps_taken=taken,
            clock=clock,
        )
        changes, stepped = self._layer.step(entries, work)
        for i, weight in stepped.items():
            flat[i] = tf.cast(weight, flat[i].dtype)

        entries.update(changes, step=taken + 1)
        for key in self._slot_keys():
            entries[key] = tuple(slot for _, slot in sorted(entries[key].items()))
        new_state = collections.OrderedDict((key, entries[key]) for key in self._keys())
        return new_state, tf.nest.pack_sequence_as(weights, flat)

    def get_hparams(self, state: State) -> State:
        """Returns the hyperparameters. For a scheduled one this is the scale of its curve."""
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
        entries = self._entries(state, weights, flat)
        for member in self._members:
            if overrides_method(member.part, OptimizerPart, "evaluation_weight"):
                for i in member.place.positions(flat):
                    own = Namespace(**{name: entries[k][i] for name, k in member.slot_keys.items()})
                    promoted = _promote(flat[i])
                    bound = member.bound(state, state["step"], promoted.dtype)
                    result = tf.cast(bound.evaluation_weight(promoted, own), flat[i].dtype)
                    # Slots learn the starting weights only on the first step.
                    flat[i] = tf.where(tf.equal(state["step"], 0), flat[i], result)
        return tf.nest.pack_sequence_as(weights, flat)

    @_without_autograph
    def begin_round(self, state: State, weights: Any) -> State:
        """Readies a client's state from an earlier round: `proximal` and `lookahead` restart."""
        flat, restarted = structures.flatten_weights(weights), collections.OrderedDict(state)
        for member in self._starters:
            if isinstance(member.part, Wrapper) and member.part.per_round:
                own = [flat[i] for i in member.place.positions(flat)]
                restarted.update(_start(member, state, own))
        return restarted

    @_without_autograph
    def learning_rate_at(self, state: State, clock: Any) -> tf.Tensor:
        """Returns the float64 learning rate, with its schedule, after `clock` steps."""
        clock = tf.cast(clock, tf.float64)
        return bind(self._rule, self.hparams_at(state, clock)).scheduled_rate(clock)

    def hparams_at(self, state: State, clock: Any) -> dict[str, tf.Tensor]:
        """Returns each hyperparameter in float64, with its schedule, after `clock` steps."""
        return {
            member.key(name): value
            for member in self._members
            for name, value in member.values(state, clock, tf.float32).items()
        }

    def steps_per_update(self, state: State) -> Any:
        """Returns how many calls of `next` make one step of the rule."""
        bound = [bind(wrapper, self.get_hparams(state)) for wrapper in self._wrappers]
        return math.prod(wrapper.steps_per_update() for wrapper in bound)

    def get_config(self) -> dict[str, Any]:
        """Returns the builder's arguments as plain JSON values, for `from_config`.

        Raises:
            InputError: If an argument is a function, a Keras schedule or a symbolic tensor.
        """
        name = RULES.name_of(type(self._rule))
        wrappers = wrapper_config.describe(self._wrappers)
        return {"optimizer": name, **config.describe(self._rule), **wrappers}

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning(warning)

    def _skipped(self, weights: Sequence[tf.Tensor]) -> set[int]:
        skipped: set[int] = set()
        for member in self._members:
            if isinstance(member.part, Wrapper):
                positions = member.place.positions(weights)
                flags = member.part.skips([weights[i] for i in positions])
                skipped.update(i for i, flag in zip(positions, flags, strict=True) if flag)
        return skipped

    def _started_if(
        self, is_first: tf.Tensor, entries: Entries, weights: Sequence[tf.Tensor]
    ) -> Entries:
        kept = {key: entries[key] for m in self._starters for key in m.slot_keys.values()}

        def started() -> Entries:
            slots = dict(kept)
            for member in self._starters:
                positions = member.place.positions(weights)
                for key, slot in _start(member, entries, [weights[i] for i in positions]).items():
                    slots[key] = dict(zip(positions, slot, strict=True))
            return slots

        return tf.cond(is_first, started, lambda: kept)

    def _entries(self, state: State, weights: Any, flat: Sequence[tf.Tensor]) -> Entries:
        """Returns the state as layers take it, checked against the weights."""
        self._check_keys(state)
        entries = {key: state[key] for key in self._curves}
        entries.update({key: as_float64(state[key]) for key in self._model_slots})
        for member in self._members:
            positions = member.place.positions(flat)
            for name, key in member.slot_keys.items():
                specs = _slot_specs(member, name, [flat[i] for i in positions])
                expected = dict(zip(positions, specs, strict=True))
                entries[key] = structures.read_slot(key, state[key], expected, weights)
        return entries

    def _slot_keys(self) -> list[str]:
        return [key for member in self._members for key in member.slot_keys.values()]

    def _keys(self) -> list[str]:
        return [*self._curves, "step", *self._model_slots, *self._slot_keys()]

    def _check_keys(self, state: State) -> None:
        if isinstance(state, Mapping) and (odd := set(state) ^ set(self._keys())):
            raise InputError(
                f"This state is not from this {self._rule.name} optimizer: they disagree on "
                f"{sorted(odd)}. Build the optimizer with the options that made the state."
            )


def _promote(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, structures.maths_dtype(tensor.dtype))


def _zeros(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros(spec.shape, structures.maths_dtype(spec.dtype))


def _slot_specs(member: _Member, name: str, weights: Sequence[Any]) -> list[tf.TensorSpec]:
    return [
        tf.TensorSpec(member.part.slot_shape(name, tuple(w.shape)), structures.maths_dtype(w.dtype))
        for w in weights
    ]


def _start(
    member: _Member, state: Mapping[str, Any], weights: Iterable[tf.Tensor]
) -> dict[str, tuple[tf.Tensor, ...]]:
    """Returns those of a member's slots that do not start at zero."""
    promoted = [_promote(weight) for weight in weights]
    dtypes = dict.fromkeys(weight.dtype for weight in promoted)
    bound = {dtype: member.bound(state, 0, dtype) for dtype in dtypes}
    slots = collections.defaultdict(list)
    for weight in promoted:
        for name, slot in bound[weight.dtype].start(weight).items():
            slots[member.key(name)].append(slot)
    return {key: tuple(slot) for key, slot in slots.items()}


def _checked(part: Any) -> Any:
    """Checks the options of a rule or wrapper, and returns it with its masks normalized."""
    given = [name for name in mask_fields(part) if getattr(part, name) is not None]
    checked_masks = {name: masks.check(name, getattr(part, name)) for name in given}
    part = dataclasses.replace(part, **config.checked_options(part), **checked_masks)
    for method in ("slots", "model_slots"):
        if isinstance(names := getattr(part, method)(), str) and len(names) > 1:
            raise InputError(f'In {part.name}, `{method}` must return a tuple: write ("{names}",).')
    return part
