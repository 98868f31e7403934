"""The layer of a wrapper that cannot run in the rule's own pass over each tensor."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from federated_opt.core import structures
from federated_opt.core.declarations import bind
from federated_opt.core.errors import InputError, listing
from federated_opt.core.layer import (
    Entries,
    Layer,
    Tensors,
    Work,
    assigned,
    read_model_slots,
    written_model_slots,
)
from federated_opt.core.members import Member, Place
from federated_opt.core.rule import Namespace, Rule
from federated_opt.core.wrapper import WrappedStep, Wrapper


class WrapperLayer(Layer):
    """Calls the wrapper's `before` for each tensor, then `around`, then `after` for each."""

    def __init__(self, wrapper: Wrapper, place: Place, inner: Layer) -> None:
        self._wrapper, self._inner = Member(wrapper, place), inner
        self.members = [*inner.members, self._wrapper]

    def _step(self, state: Entries, work: Work) -> tuple[Entries, Tensors]:
        member, time = self._wrapper, work.time()
        dtypes = dict.fromkeys([work.widest_dtype, *(w.dtype for w in work.weights.values())])
        bound = {dtype: member.bound(state, time.clock, dtype) for dtype in dtypes}
        exact = bind(member.part, member.values(state, time.clock, work.widest_dtype))
        coefficients = exact.coefficients(time)
        c = {d: Namespace(**{n: tf.cast(v, d) for n, v in coefficients.items()}) for d in dtypes}
        slots = {
            i: Namespace(**{name: state[key][i] for name, key in member.slot_keys.items()})
            for i in work.weights
        }

        inner = _InnerStep(member.part, self._inner, state, work)
        positions = member.place.positions(work.specs)
        names = structures.names(work.structure)
        step = WrappedStep(
            weights=list(work.weights.values()),
            gradients=[
                bound[w.dtype].before(w, work.gradients[i], slots[i], c[w.dtype])
                for i, w in work.weights.items()
            ],
            slots=list(slots.values()),
            model_slots=read_model_slots(member, state),
            time=time,
            specs=[work.specs[i] for i in positions],
            names=[names[i] for i in positions],
            positions=[positions.index(i) for i in work.weights],
            inner_hparams=inner.hparams,
            inner=inner,
        )
        stepped = inner.by_position("weights", bound[work.widest_dtype].around(step))
        weights = {
            i: bound[w.dtype].after(w, stepped[i], slots[i], c[w.dtype])
            for i, w in work.weights.items()
        }

        changes = {key: dict(state[key]) for key in member.slot_keys.values()}
        for i, own in slots.items():
            for key, slot in assigned(member.part, own, member.slot_keys).items():
                changes[key][i] = slot
        changes.update(written_model_slots(member, step.model_slots))
        return {**inner.changes, **changes}, weights


class _InnerStep:
    """What `WrappedStep.inner` is.

    Attributes:
        hparams: The names of the hyperparameters of the rules inside.
        changes: The entries of the state that the calls so far have changed.
    """

    def __init__(self, wrapper: Wrapper, layer: Layer, state: Entries, work: Work) -> None:
        self._name, self._layer, self._state, self._work = wrapper.name, layer, state, work
        rules = [member for member in layer.members if isinstance(member.part, Rule)]
        self.hparams = list(dict.fromkeys(name for rule in rules for name in rule.curves))
        self.changes: Entries = {}

    def __call__(
        self,
        gradients: Sequence[tf.Tensor],
        *,
        factors: Mapping[str, Sequence[Any]] | None = None,
        only_if: tf.Tensor | None = None,
        steps_taken: tf.Tensor | None = None,
        keep_state: bool = True,
    ) -> list[tf.Tensor]:
        work = dataclasses.replace(self._work, gradients=self.by_position("gradients", gradients))
        if steps_taken is not None:
            work = dataclasses.replace(work, steps_taken=tf.cast(steps_taken, tf.int32))
        for name, values in (factors or {}).items():
            if name not in self.hparams:
                raise InputError(
                    f"{self._name} scales `{name}`, but the rule has only {listing(self.hparams)}."
                )
            work = work.with_factor(name, self.by_position("factors", values))

        state = {**self._state, **self.changes}
        kept = {
            key: state[key]
            for member in self._layer.members
            for key in (*member.slot_keys.values(), *member.model_slot_keys.values())
        }

        def take_step() -> tuple[Entries, Tensors]:
            changes, weights = self._layer.step(state, work)
            return {**kept, **changes}, weights

        if only_if is None:
            changes, weights = take_step()
        else:
            changes, weights = tf.cond(only_if, take_step, lambda: (kept, work.weights))
        if keep_state:
            self.changes = changes
        return [weights[i] for i in work.weights]

    def by_position(self, what: str, values: Sequence[Any]) -> dict[int, Any]:
        """Returns a list that the wrapper made, by the positions of the weights."""
        if not isinstance(values, list | tuple) or len(values) != len(self._work.weights):
            raise InputError(
                f"In {self._name}, `around` must give its {what} as a list with one entry for "
                "each of `step.weights`."
            )
        return dict(zip(self._work.weights, values, strict=True))
