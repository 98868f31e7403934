"""Reads from the graph of a user's rule or wrapper whether tensors may be joined and compiled.

Joining is only right for maths that treats each element alike, and that draws no random numbers.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from federated_opt.core import randomness
from federated_opt.core.batching import Leaf
from federated_opt.core.errors import log
from federated_opt.core.maths import Maths, Scalars

# Joined tensors have other shapes than the model's, so the maths must be the same for these too.
_JOINED_SHAPES = ((), (3,), (4, 3), (4, 3, 2), (4, 3, 2, 2), (1000, 1000))
_ELEMENTWISE_OPERATIONS = frozenset(
    """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh Cast Ceil ClipByValue Cos Cosh
    DivNoNan Elu Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity
    IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mul MulNoNan Neg NotEqual Pow RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt Select
    SelectV2 Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub
    Tan Tanh Xdivy Xlog1py Xlogy""".split()  # noqa: SIM905
)

Shape = tuple[int, ...]


class _ScalarNames(NamedTuple):
    """The structure of `Scalars`, in a form that can be hashed."""

    hparams: tuple[str, ...]
    coefficients: tuple[tuple[tuple[str, tf.TensorSpec], ...], ...]


class _Trace(NamedTuple):
    """What the maths does to a tensor of one shape.

    Attributes:
        draws: Whether it draws random numbers.
        formula: Equal for shapes whose elements are treated alike.
        objection: Why the elements are not independent, if they are not.
    """

    draws: bool
    formula: Hashable = None
    objection: str | None = None


class _NotElementwiseError(Exception):
    """Its text says why."""


def verified(
    maths: Maths, leaves: Iterable[Leaf], scalars: Scalars, skippable: Sequence[str]
) -> Maths:
    """Returns `maths` without the shortcuts that would change its result on these leaves."""
    leaves = list(leaves)
    coefficients = tuple(
        tuple((name, tf.TensorSpec.from_tensor(value)) for name, value in by_name.items())
        for by_name in scalars.coefficients
    )
    return _verified(
        maths,
        tuple(dict.fromkeys(tuple(leaf.weight.shape) for leaf in leaves)),
        leaves[0].weight.dtype,
        _ScalarNames(tuple(scalars.hparams), coefficients),
        tuple(skippable),
    )


@functools.lru_cache(maxsize=256)
def _verified(
    maths: Maths,
    shapes: tuple[Shape, ...],
    dtype: tf.DType,
    names: _ScalarNames,
    skippable: tuple[str, ...],
) -> Maths:
    shapes += _JOINED_SHAPES if maths.elementwise else ()
    objections = []
    for count in range(len(skippable) + 1):
        for hidden in itertools.combinations(skippable, count):
            visible = names._replace(hparams=tuple(n for n in names.hparams if n not in hidden))
            traces = [_trace(maths, shape, dtype, visible) for shape in shapes]
            if any(trace.draws for trace in traces):
                # Each tensor then asks for a seed of its own, outside any cached function.
                return dataclasses.replace(maths, joinable=False, compilable=False)
            objections += [trace.objection for trace in traces if trace.objection]
            if len({trace.formula for trace in traces}) > 1:
                objections.append("depends on the tensor's shape")
    if maths.elementwise and objections:
        _warn_once(maths, objections[0])
        return dataclasses.replace(maths, elementwise=False, objection=objections[0])
    return maths


@functools.lru_cache(maxsize=256)
def _warn_once(maths: Maths, objection: str) -> None:
    log.warning(
        "%s declares `elementwise = True`, but its update %s. Each tensor is updated on "
        "its own; remove the declaration.",
        maths.author,
        objection,
    )


def _trace(maths: Maths, shape: Shape, dtype: tf.DType, names: _ScalarNames) -> _Trace:
    spec = tf.TensorSpec(shape, dtype)
    scalars = Scalars(
        dict.fromkeys(names.hparams, tf.TensorSpec((), dtype)),
        [dict(by_name) for by_name in names.coefficients],
    )

    def update(leaf: Leaf, scalars: Scalars) -> Any:
        with randomness.seeded(0, 0):
            return maths.on_one(leaf, scalars)

    try:
        slots = {
            name: tf.TensorSpec(part.slot_shape(name, shape), dtype)
            for part in (maths.rule, *maths.wrappers)
            for name in part.slots()
        }
        function = tf.function(update, autograph=False)
        graph = function.get_concrete_function(Leaf(spec, spec, slots), scalars).graph
    except Exception:
        # The rule may need eager tensors, or another shape. The step itself reports a real fault.
        return _Trace(False, objection=f"cannot be traced for a tensor of shape {shape}")
    if randomness.draws(graph):
        return _Trace(True)
    if any(slot != spec for slot in slots.values()):
        return _Trace(False, objection="has a slot that is not shaped like its weight")
    try:
        known: dict[str, int] = {}
        return _Trace(False, tuple(_formula(output, known) for output in graph.outputs))
    except _NotElementwiseError as error:
        return _Trace(False, objection=str(error))


def _formula(tensor: tf.Tensor, known: dict[str, int]) -> int:
    """Returns a hash of how each element of `tensor` is computed, whatever the shape."""
    if tensor.name not in known:
        operation = tensor.op
        constant = tf.get_static_value(tensor)
        is_scalar_maths = all(t.shape.rank == 0 for t in (*operation.inputs, tensor))
        if operation.type == "Placeholder":
            known[tensor.name] = hash(operation.name)
        elif constant is not None:
            known[tensor.name] = hash(repr(np.unique(constant).tolist()))
        elif operation.type == "Fill":
            known[tensor.name] = _formula(operation.inputs[1], known)
        elif operation.type in _ELEMENTWISE_OPERATIONS or is_scalar_maths:
            inputs = [_formula(operand, known) for operand in operation.inputs]
            known[tensor.name] = hash((operation.type, *inputs))
        else:
            for operand in operation.inputs:
                _formula(operand, known)  # The earliest such operation says the most.
            raise _NotElementwiseError(f"uses {operation.type}, which can mix a tensor's elements")
    return known[tensor.name]
