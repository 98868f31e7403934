"""The projection of AdamP and SGDP, which stops scale-invariant weights from growing."""

import math
from typing import Protocol

import tensorflow as tf

from federated_opt.core.errors import InputError
from federated_opt.core.hparams import Value
from federated_opt.toolkit.moments import divide

_LARGE = 16384
_FOLDS = 8


class _Settings(Protocol):
    @property
    def epsilon(self) -> Value: ...
    @property
    def delta(self) -> Value: ...
    @property
    def wd_ratio(self) -> Value: ...
    @property
    def channel_axis(self) -> int: ...


def project(
    direction: tf.Tensor, weight: tf.Tensor, gradient: tf.Tensor, rule: _Settings
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the direction without its part along the weight, and a factor for weight decay.

    That is if the gradient is nearly orthogonal to the weight in every channel, or else in the
    whole layer. Otherwise, and for vectors and scalars, it returns `(direction, 1)`. `rule` has
    the attributes `epsilon`, `delta`, `wd_ratio` and `channel_axis`, as in `build_adamp`.
    """
    rank, one = weight.shape.rank, tf.ones((), weight.dtype)
    if rank < 2 or not weight.shape.num_elements():
        return direction, one
    if not -rank <= rule.channel_axis < rank:
        raise InputError(
            f"`channel_axis` must be in [{-rank}, {rank - 1}] for a weight of shape "
            f"{weight.shape}, found {rule.channel_axis}."
        )
    axis = rule.channel_axis % rank
    pairs = (gradient, weight), (gradient, gradient), (weight, weight), (direction, weight)
    channel_dots = [_channel_dot(a, b, axis) for a, b in pairs]
    layer_dots = [tf.reduce_sum(dot) for dot in channel_dots]

    size = weight.shape.num_elements()
    in_channels, channel_part = _view(channel_dots, size // weight.shape[axis], rule)
    in_layer, layer_part = _view(layer_dots, size, rule)
    part = tf.where(in_channels, channel_part, tf.where(in_layer, layer_part, 0 * one))
    return direction - part * weight, tf.where(in_channels | in_layer, rule.wd_ratio, one)


def _channel_dot(a: tf.Tensor, b: tf.Tensor, axis: int) -> tf.Tensor:
    """Returns the dot product within each channel, in a shape that broadcasts against `a`."""
    others = [other for other in range(a.shape.rank) if other != axis]
    longest = max(others, key=lambda other: a.shape[other])
    length = a.shape[longest]
    if a.shape.num_elements() < _LARGE or length < _FOLDS:
        return tf.reduce_sum(a * b, others, keepdims=True)
    # On a CPU, XLA vectorizes a sum of slices but not a reduction, so leave it less to reduce.
    sizes = [length // _FOLDS] * _FOLDS + [length % _FOLDS]
    slices = zip(tf.split(a, sizes, longest), tf.split(b, sizes, longest), strict=True)
    *folds, rest = [x * y for x, y in slices]
    return sum(tf.reduce_sum(part, others, keepdims=True) for part in (tf.add_n(folds), rest))


def _view(dots: list[tf.Tensor], row_length: int, rule: _Settings) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns whether every row is orthogonal enough, and the multiple of each row to remove."""
    gradient_weight, gradient_gradient, weight_weight, direction_weight = dots
    weight_norm = tf.sqrt(weight_weight)
    norms = tf.maximum(tf.sqrt(gradient_gradient), rule.epsilon) * tf.maximum(
        weight_norm, rule.epsilon
    )
    cosine = divide(tf.abs(gradient_weight), norms)
    orthogonal = tf.reduce_max(cosine) < rule.delta / math.sqrt(row_length)
    return orthogonal, divide(direction_weight, tf.square(weight_norm + rule.epsilon))
