"""Losses. None of them reduces over the batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import FLOATS, Array
from optest.core.op import define_op
from optest.ops._arguments import axis_of, broadcast_shape, indices, require, stretch, whole
from optest.ops._math import (
    log1p_exp,
    log_probabilities,
    logistic,
    logits_grad,
    probabilities,
    times,
    total,
    unbroadcast,
)
from optest.ops._precision import promoted, widened, widened_grad


@define_op(
    "softmax_with_cross_entropy", ["Logits", "Label"], ["Softmax", "Loss"], dtypes=FLOATS, exact=["Label"]
)
@widened
def softmax_with_cross_entropy(
    logits: Array,
    label: Array,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> Any:
    """-sum(label * log(softmax)), keeping the class axis. Without `use_softmax`, `Logits` is the softmax."""
    axes = (axis_of(axis, logits.ndim),)
    target = _target(logits, label, axes[0], soft_label, ignore_index)
    log_p = log_probabilities(logits, axes) if use_softmax else np.log(logits)
    loss = total(np.where(target == 0, 0, -target * log_p), axes)
    return probabilities(logits, axes) if use_softmax else logits, loss


@softmax_with_cross_entropy.backward
@widened_grad
def softmax_with_cross_entropy_grad(
    dout: tuple[Array, Array],
    out: Any,
    logits: Array,
    label: Array,
    *,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
) -> Any:
    (dp, dloss), axes = dout, (axis_of(axis, logits.ndim),)
    target = _target(logits, label, axes[0], soft_label, ignore_index)
    if use_softmax:
        p, log_p = probabilities(logits, axes), log_probabilities(logits, axes)
        dlogits = logits_grad(dp * p - dloss * target, p, axes)
    else:
        log_p = np.log(logits)
        dlogits = dp - np.where(target == 0, 0, dloss * target / logits)
    return dlogits, -times(dloss, log_p) if soft_label else None


def _target(logits: Array, label: Array, axis: int, soft: bool, ignore_index: int | None) -> Array:
    """The label as a weight for each class. An ignored label has none."""
    require(logits.ndim, "the class scores must have at least one axis")
    if soft:
        require(
            label.shape == logits.shape, f"a soft Label must have shape {logits.shape}, not {label.shape}"
        )
        return label.astype(logits.dtype)
    before, classes, after = logits.shape[:axis], logits.shape[axis], logits.shape[axis + 1 :]
    shape = (*before, 1, *after)
    require(label.shape in (shape, before + after), f"the label must have shape {shape}, not {label.shape}")
    chosen = whole(label, "the label").reshape(shape)
    counted = chosen != ignore_index
    indices(chosen[counted], classes, "the label", from_end=False)
    is_chosen = chosen == np.arange(classes).reshape(classes, *(1,) * len(after))
    return np.asarray(is_chosen & counted, logits.dtype)


@define_op("onehot_cross_entropy", ["X", "label"], ["Y"], dtypes=FLOATS, exact=["label"])
@widened
def onehot_cross_entropy(x: Array, label: Array) -> Any:
    """-log(x[i, label[i]]). The labels may be floats with whole values."""
    return -np.log(x[_is_label(x, label)]).reshape(x.shape[:-1])


@onehot_cross_entropy.backward
@widened_grad
def onehot_cross_entropy_grad(dout: Array, out: Array, x: Array, label: Array) -> Any:
    return np.where(_is_label(x, label), -dout[..., None] / x, 0), None


def _is_label(x: Array, label: Array) -> Any:
    return _target(x, label, x.ndim - 1, soft=False, ignore_index=None) != 0


@define_op("sigmoid_cross_entropy_with_logits", ["X", "Label", "pos_weight?"], dtypes=FLOATS, exact=["Label"])
@widened
def sigmoid_cross_entropy_with_logits(
    x: Array,
    label: Array,
    pos_weight: Array | None = None,
    *,
    normalize: bool = False,
    ignore_index: int = -100,
) -> Any:
    """(1 - label) * x + pos_weight * log(1 + exp(-x)). As in Paddle, the weight applies to every label."""
    positive, negative, counted, divisor = _binary_weights(x, label, pos_weight, normalize, ignore_index)
    return np.where(counted, times(positive, log1p_exp(-x)) + times(negative, log1p_exp(x)), 0) / divisor


@sigmoid_cross_entropy_with_logits.backward
@widened_grad
def sigmoid_cross_entropy_with_logits_grad(
    dout: Array,
    out: Array,
    x: Array,
    label: Array,
    pos_weight: Array | None,
    *,
    normalize: bool,
    ignore_index: int,
) -> Any:
    positive, negative, counted, divisor = _binary_weights(x, label, pos_weight, normalize, ignore_index)
    dloss = np.where(counted, dout, 0) / divisor
    dweight = None if pos_weight is None else unbroadcast(dloss * log1p_exp(-x), pos_weight.shape)
    return dloss * (negative * logistic(x) - positive * logistic(-x)), -dloss * x, dweight


def _binary_weights(
    x: Array, label: Array, pos_weight: Array | None, normalize: bool, ignore_index: int
) -> tuple[Array, Array, Array, int]:
    """The weights of -log(sigmoid(x)) and -log(sigmoid(-x)), the labels that count, and the divisor."""
    require(label.shape == x.shape, f"Label must have X's shape {x.shape}, not {label.shape}")
    label = label.astype(x.dtype)
    positive = label if pos_weight is None else label + (stretch(pos_weight, x.shape, "pos_weight") - 1)
    counted = label != ignore_index
    return positive, 1 - label, counted, max(int(counted.sum()), 1) if normalize else 1


@define_op("huber_loss", ["X", "Y"], ["Out", "Residual"], dtypes=FLOATS)
@promoted
def huber_loss(x: Array, y: Array, *, delta: float) -> Any:
    """Half the square of `Residual` = y - x up to `delta`, and linear beyond."""
    require(delta >= 0, f"delta must not be negative, but is {delta}")
    broadcast_shape(X=x.shape, Y=y.shape)
    residual = y - x
    held = np.clip(residual, -delta, delta)
    return held * (residual - held / 2), residual


@huber_loss.backward
@widened_grad
def huber_loss_grad(dout: tuple[Array, Array], out: Any, x: Array, y: Array, *, delta: float) -> Any:
    dresidual = dout[0] * np.clip(y - x, -delta, delta) + dout[1]
    return unbroadcast(-dresidual, x.shape), unbroadcast(dresidual, y.shape)
