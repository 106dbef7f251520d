"""Normalisations. The statistics of 16-bit inputs are float32, as in Paddle."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from optest.core.dtypes import FLOATS, Array
from optest.core.op import define_op
from optest.ops._arguments import Ints, Shape, channel_axis, ints, require, scalar
from optest.ops._math import average, count, kept, scalar_grad, total, unbroadcast
from optest.ops._precision import double, widened_grad, widened_with_statistics


@define_op("layer_norm", ["X", "Scale?", "Bias?"], ["Y", "Mean", "Variance"], dtypes=FLOATS)
@widened_with_statistics
def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Any:
    """Standardise over the axes from `begin_norm_axis` on. `Scale` and `Bias` are flat."""
    axes = _trailing_axes(x, begin_norm_axis)
    centred, mean, variance = _moments(x, axes)
    y = _affine(centred / np.sqrt(variance + epsilon), scale, bias, x.shape[begin_norm_axis:])
    return y, mean.squeeze(axes), variance.squeeze(axes)


@layer_norm.backward
@widened_grad
def layer_norm_grad(
    dout: tuple[Array, ...],
    out: Any,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Any:
    (dy, dmean, dvariance), axes = dout, _trailing_axes(x, begin_norm_axis)
    centred, _, variance = _moments(x, axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    dz, dscale, dbias = _affine_grad(dy, centred * inverse, scale, bias, x.shape[begin_norm_axis:])
    return _standardise_grad(dz, dmean, dvariance, centred, inverse, axes), dscale, dbias


def _trailing_axes(x: Array, first: int) -> Shape:
    require(-x.ndim <= first < x.ndim, f"begin_norm_axis {first} is out of range for X {x.shape}")
    return tuple(range(x.ndim)[first:])


@define_op("group_norm", ["X", "Scale?", "Bias?"], ["Y", "Mean", "Variance"], dtypes=FLOATS)
@widened_with_statistics
def group_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    groups: int = -1,
    data_layout: str = "NCHW",
) -> Any:
    """Standardise each of `groups` sets of channels in each sample. The statistics are [N, groups]."""
    grouped, axes = _grouped(x, groups, data_layout)
    centred, mean, variance = _moments(grouped, axes)
    z = (centred / np.sqrt(variance + epsilon)).reshape(x.shape)
    return _affine(z, scale, bias, _per_channel(x, data_layout)), mean.squeeze(axes), variance.squeeze(axes)


@group_norm.backward
@widened_grad
def group_norm_grad(
    dout: tuple[Array, ...],
    out: Any,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    epsilon: float,
    groups: int,
    data_layout: str,
) -> Any:
    (dy, dmean, dvariance), (grouped, axes) = dout, _grouped(x, groups, data_layout)
    centred, _, variance = _moments(grouped, axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    z = (centred * inverse).reshape(x.shape)
    dz, dscale, dbias = _affine_grad(dy, z, scale, bias, _per_channel(x, data_layout))
    dx = _standardise_grad(dz.reshape(grouped.shape), dmean, dvariance, centred, inverse, axes)
    return dx.reshape(x.shape), dscale, dbias


def _grouped(x: Array, groups: int, layout: str) -> tuple[Array, Shape]:
    """``x`` with its channel axis split in two, and the axes within a group."""
    channels, axis = _per_channel(x, layout)[0], channel_axis(layout, x.ndim)
    require(groups > 0 and channels % groups == 0, f"groups is {groups}, but must divide {channels} channels")
    grouped = x.reshape(*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :])
    return grouped, tuple(i for i in range(1, grouped.ndim) if i != axis)


@define_op(
    "batch_norm",
    ["X", "Scale?", "Bias?", "Mean", "Variance", "MomentumTensor?"],
    ["Y", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance", "ReserveSpace?"],
    dtypes=FLOATS,
    exact=["MomentumTensor"],
)
@widened_with_statistics
def batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_variance: Array,
    momentum_tensor: Array | None = None,
    *,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Any:
    """Standardise each channel by the batch's statistics or the given ones. `SavedVariance` is 1 / std."""
    shape, axes = _per_channel(x, data_layout), _batch_axes(x, data_layout)
    old_mean, old_variance = (
        _spread(running_mean, shape, "Mean"),
        _spread(running_variance, shape, "Variance"),
    )
    if use_global_stats or (is_test and not trainable_statistics):
        centred, mean, variance, keep = x - old_mean, old_mean, old_variance, 1.0
    else:
        (centred, mean, variance), keep = (
            _moments(x, axes),
            scalar("MomentumTensor", momentum_tensor, momentum),
        )
    inverse = 1 / np.sqrt(variance + epsilon)
    new_mean, new_variance = keep * old_mean + (1 - keep) * mean, keep * old_variance + (1 - keep) * variance
    statistics = (s.ravel() for s in (new_mean, new_variance, mean, inverse))
    return _affine(centred * inverse, scale, bias, shape), *statistics, None


@batch_norm.backward
@widened_grad
def batch_norm_grad(
    dout: tuple[Array, ...],
    out: Any,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_variance: Array,
    momentum_tensor: Array | None,
    *,
    is_test: bool,
    momentum: float,
    epsilon: float,
    data_layout: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Any:
    shape, axes = _per_channel(x, data_layout), _batch_axes(x, data_layout)
    old_mean, old_variance = (
        _spread(running_mean, shape, "Mean"),
        _spread(running_variance, shape, "Variance"),
    )
    dnew_mean, dnew_variance, dmean, dinverse = (double(d).reshape(shape) for d in dout[1:5])
    frozen = use_global_stats or (is_test and not trainable_statistics)
    centred, mean, variance = (x - old_mean, old_mean, old_variance) if frozen else _moments(x, axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    dz, dscale, dbias = _affine_grad(dout[0], centred * inverse, scale, bias, shape)
    dvariance = -dinverse * inverse**3 / 2
    if frozen:
        dx = dz * inverse
        dold_mean = dnew_mean + dmean - total(dx, axes)
        dold_variance = dnew_variance + dvariance - total(dx * centred, axes) * inverse**2 / 2
    else:
        keep = scalar("MomentumTensor", momentum_tensor, momentum)
        dmean, dvariance = dmean + (1 - keep) * dnew_mean, dvariance + (1 - keep) * dnew_variance
        dx = _standardise_grad(dz, dmean, dvariance, centred, inverse, axes)
        dold_mean, dold_variance = keep * dnew_mean, keep * dnew_variance
    dkeep = dnew_mean * (old_mean - mean) + dnew_variance * (old_variance - variance)
    dold = dold_mean.reshape(running_mean.shape), dold_variance.reshape(running_variance.shape)
    return dx, dscale, dbias, *dold, scalar_grad(dkeep, momentum_tensor)


def _batch_axes(x: Array, layout: str) -> Shape:
    return tuple(axis for axis in range(x.ndim) if axis != channel_axis(layout, x.ndim))


@define_op(
    "rms_norm",
    ["x", "scale?"],
    ["y", "invvar"],
    dtypes=FLOATS,
    aliases={"X": "x", "Scale": "scale", "Y": "y", "Out": "y"},
)
@widened_with_statistics
def rms_norm(
    x: Array, scale: Array | None = None, *, epsilon: float = 1e-5, normalized_shape: Ints = ()
) -> Any:
    """scale * x * invvar: invvar is 1 / sqrt(mean(x²) + epsilon) on the last axis or `normalized_shape`."""
    axes = _normalized_axes(x, normalized_shape)
    inverse = 1 / np.sqrt(average(double(x) ** 2, axes) + epsilon)
    return _affine(x * inverse, scale, None, x.shape[axes[0] :]), inverse.squeeze(axes)


@rms_norm.backward
@widened_grad
def rms_norm_grad(
    dout: tuple[Array, Array],
    out: Any,
    x: Array,
    scale: Array | None,
    *,
    epsilon: float,
    normalized_shape: Ints,
) -> Any:
    (dy, dinverse), axes = dout, _normalized_axes(x, normalized_shape)
    inverse = 1 / np.sqrt(average(double(x) ** 2, axes) + epsilon)
    z = x * inverse
    dz, dscale, _ = _affine_grad(dy, z, scale, None, x.shape[axes[0] :])
    pull = total(dz * z, axes) + kept(dinverse, x, axes) * inverse
    return inverse * (dz - z * pull / count(x, axes)), dscale


def _normalized_axes(x: Array, normalized_shape: Ints) -> Shape:
    sizes = tuple(ints("normalized_shape", normalized_shape)) or x.shape[-1:]
    require(sizes and x.shape[-len(sizes) :] == sizes, f"x {x.shape} must have axes, and end in {sizes}")
    return tuple(range(x.ndim - len(sizes), x.ndim))


def _moments(x: Array, axes: Shape) -> tuple[Array, Array, Array]:
    """``x`` less its mean, the mean, and the biased variance."""
    x = double(x)
    mean = average(x, axes)
    centred = x - mean
    centred -= average(centred, axes)  # the mean's own rounding, which is all that a constant row leaves
    return centred, mean, average(centred * centred, axes)


def _standardise_grad(
    dz: Array, dmean: Array, dvariance: Array, centred: Array, inverse: Array, axes: Shape
) -> Any:
    """The gradient of x, from those of ``z = centred * inverse`` and of the two moments."""
    z = centred * inverse
    through_moments = (kept(dmean, z, axes) + 2 * centred * kept(dvariance, z, axes)) / count(z, axes)
    return inverse * (dz - average(dz, axes) - z * average(dz * z, axes)) + through_moments


def _per_channel(x: Array, layout: str) -> Shape:
    """The shape in which one value a channel broadcasts against ``x``."""
    require(x.ndim >= 2, f"X must have a batch axis and a channel axis, but has shape {x.shape}")
    axis = channel_axis(layout, x.ndim)
    return (x.shape[axis],) + (1,) * (x.ndim - axis - 1)


def _spread(parameter: Array, shape: Shape, what: str) -> Array:
    size = math.prod(shape)
    require(parameter.size == size, f"{what} must hold {size} values, but has shape {parameter.shape}")
    return double(parameter).reshape(shape)


def _affine(z: Array, scale: Array | None, bias: Array | None, shape: Shape) -> Array:
    scaled = z if scale is None else z * _spread(scale, shape, "Scale")
    return scaled if bias is None else scaled + _spread(bias, shape, "Bias")


def _affine_grad(
    dy: Array, z: Array, scale: Array | None, bias: Array | None, shape: Shape
) -> tuple[Array, Array | None, Array | None]:
    return (
        _affine(double(dy), scale, None, shape),
        None if scale is None else unbroadcast(dy * z, shape).reshape(scale.shape),
        None if bias is None else unbroadcast(dy, shape).reshape(bias.shape),
    )
