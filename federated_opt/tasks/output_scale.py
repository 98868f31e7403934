"""Reads from a model's graph whether an output holds logits or probabilities.

Values cannot show it: on any made-up batch, logits may happen to lie between 0 and 1.
"""

import math

import tensorflow as tf

LOGITS, PROBABILITIES = "logits", "probabilities"

_SQUASHING = {"Sigmoid", "Softmax"}
_RESHAPING = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}
# These pick, repeat or average the values of their first input, and so keep their range.
_PICKING = {
    *("StridedSlice", "Slice", "GatherV2", "Transpose", "Tile", "Unpack", "Split", "SplitV"),
    *("Mean", "Max", "Min", "AvgPool", "MaxPool", "ResizeBilinear", "ResizeNearestNeighbor"),
    *("BatchToSpaceND", "DepthToSpace"),
}
_JOINING = {"ConcatV2", "Pack"}
_ADDING = {"Add", "AddV2", "AddN"}
# With a weight as an operand, these can give any number.
_AFFINE = {
    *("BiasAdd", "MatMul", "BatchMatMulV2", "Einsum", "Sub", "FusedBatchNormV3", *_ADDING),
    *("Conv2D", "Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative", "GatherV2"),
}
_UNBOUNDED_ACTIVATIONS = {"Relu", "LeakyRelu", "Elu", "Selu", "Softplus", "Neg", "Sum"}
_LOGARITHMS = {"LogSoftmax", "Log"}
_DEPTH = 40  # Of operations that are followed back from the output.


def of(output: tf.Tensor) -> str | None:
    """Returns `LOGITS`, `PROBABILITIES`, or `None` if the graph does not show which."""
    if math.isclose(_probability_share(output, _DEPTH), 1, rel_tol=1e-3):
        return PROBABILITIES
    last = _before_reshaping(output)
    return LOGITS if last.op.type == "Tanh" or _is_unbounded(last, _DEPTH) else None


def logits_behind(output: tf.Tensor) -> tf.Tensor | None:
    """Returns what went into a final sigmoid or softmax, which cannot saturate as they do."""
    last = _before_reshaping(output)
    is_whole = last.op.type == "Sigmoid" or last.shape[-1:] == output.shape[-1:]
    if last.op.type not in _SQUASHING or not is_whole:
        return None
    logits = last.op.inputs[0]
    return logits if last is output else tf.reshape(logits, tf.shape(output))


def is_never_negative(output: tf.Tensor) -> bool:
    """Returns whether the last operation rules out negative values."""
    return _before_reshaping(output).op.type in {*_SQUASHING, "Relu", "Softplus", "Exp", "Abs"}


def _before_reshaping(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _RESHAPING:
        tensor = tensor.op.inputs[0]
    return tensor


def _operands(operation: tf.Operation) -> list[tf.Tensor]:
    """Returns the inputs that hold values, rather than axes or shapes."""
    return [tensor for tensor in operation.inputs if tensor.dtype.is_floating]


def _scalar(tensor: tf.Tensor) -> float:
    value = tf.get_static_value(tensor)
    return float(value) if value is not None and tensor.shape.rank == 0 else math.nan


def _probability_share(tensor: tf.Tensor, depth: int) -> float:
    """For a sum of probabilities with constant factors, returns the factors' sum; else NaN."""
    operation = _before_reshaping(tensor).op
    if operation.type in _SQUASHING:
        return 1.0
    if not depth or operation.type not in {*_PICKING, *_JOINING, *_ADDING, "Mul", "RealDiv"}:
        return math.nan
    operands = _operands(operation)
    if operation.type in ("Mul", "RealDiv"):
        if operation.type == "Mul" and math.isnan(_scalar(operands[1])):
            operands.reverse()
        factor = _scalar(operands[1]) or math.nan
        factor = factor if operation.type == "Mul" else 1 / factor
        return factor if math.isnan(factor) else factor * _probability_share(operands[0], depth - 1)
    shares = []
    for operand in operands:
        shares.append(_probability_share(operand, depth - 1))
        if math.isnan(shares[-1]):
            return math.nan
    if operation.type in _ADDING:
        return sum(shares)
    return shares[0] if len(set(shares)) == 1 else math.nan


def _is_unbounded(tensor: tf.Tensor, depth: int) -> bool:
    operation = _before_reshaping(tensor).op
    kind, operands = operation.type, _operands(operation)
    if kind in _LOGARITHMS or kind == "ResourceGather":
        return True
    if kind in _AFFINE and any(map(_is_a_weight, operands)):
        return True
    if kind in ("Mul", "RealDiv"):
        # Scaling keeps a value unbounded, but dividing it by its own sum would not.
        fixed = [_is_a_weight(t) or tf.get_static_value(t) is not None for t in operands]
        operands = [operands[0]] if fixed[1] else [operands[1]] if fixed[0] else []
    elif kind not in {*_PICKING, *_JOINING, *_AFFINE, *_UNBOUNDED_ACTIVATIONS}:
        return False
    return depth > 0 and any(_is_unbounded(operand, depth - 1) for operand in operands)


def _is_a_weight(tensor: tf.Tensor) -> bool:
    operation = _before_reshaping(tensor).op
    if operation.type in ("Transpose", "Sub"):  # Batch normalization adds `beta - ...`.
        return _is_a_weight(operation.inputs[0])
    return operation.type == "ReadVariableOp"
