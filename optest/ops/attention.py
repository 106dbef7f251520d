"""Attention and rotary position embedding, on arrays [..., heads, sequence, features]."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from optest.core.dtypes import FLOATS, Array, is_floating
from optest.core.op import define_op
from optest.ops._arguments import broadcast_shape, indices, require, stretch, whole
from optest.ops._math import added_at, logits_grad, peak, total, unbroadcast
from optest.ops._precision import double, widened, widened_grad


@define_op(
    "scaled_dot_product_attention",
    ["Q", "K", "V", "Mask?"],
    dtypes=FLOATS,
    aliases={"query": "Q", "key": "K", "value": "V", "attn_mask": "Mask"},
)
@widened
def scaled_dot_product_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    """softmax(scale * Q K^T + Mask) V. K and V may have fewer heads; a bool mask says what to keep."""
    fits = min(q.ndim, k.ndim, v.ndim) >= 2 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    require(
        fits, f"Q {q.shape}, K {k.shape} and V {v.shape} must be [..., L, E], [..., S, E] and [..., S, F]"
    )
    keys, values = _per_head(k, q), _per_head(v, q)
    broadcast_shape(
        **{"Q's batch": q.shape[:-2], "K's batch": keys.shape[:-2], "V's batch": values.shape[:-2]}
    )
    return _weights(q, keys, mask, is_causal, _scale(q, scale)) @ values


@scaled_dot_product_attention.backward
@widened_grad
def scaled_dot_product_attention_grad(
    dout: Array,
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    *,
    is_causal: bool,
    scale: float | None,
) -> Any:
    keys, values, factor = _per_head(k, q), _per_head(v, q), _scale(q, scale)
    weights = _weights(q, keys, mask, is_causal, factor)
    dscores = logits_grad(dout @ values.swapaxes(-1, -2) * weights, weights, (-1,))
    return (
        unbroadcast(factor * dscores @ keys, q.shape),
        _per_head_grad(factor * dscores.swapaxes(-1, -2) @ q, k, q),
        _per_head_grad(weights.swapaxes(-1, -2) @ dout, v, q),
        unbroadcast(dscores, mask.shape) if mask is not None and is_floating(mask.dtype) else None,
    )


def _scale(q: Array, scale: float | None) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def _weights(q: Array, keys: Array, mask: Array | None, is_causal: bool, scale: float) -> Array:
    """The attention weights. A query that may see no key has only zeros."""
    scores = scale * (q @ keys.swapaxes(-1, -2))
    if mask is not None:
        require(mask.dtype.kind in "bf", f"Mask must be bool or floating, not {mask.dtype}")
        mask = stretch(mask, scores.shape, "Mask")
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(q.shape[-2], keys.shape[-2], dtype=np.bool_), scores, -np.inf)
    weights = np.exp(scores - peak(scores, (-1,)))
    sums = total(weights, (-1,))
    return np.asarray(weights / np.where(sums == 0, 1, sums))


def _group_size(x: Array, q: Array) -> int:
    """How many query heads share each head of ``x``, beyond what broadcasting does."""
    if min(x.ndim, q.ndim) < 3 or min(x.shape[-3], q.shape[-3]) <= 1:
        return 1
    heads, shared = q.shape[-3], x.shape[-3]
    require(heads % shared == 0, f"Q's {heads} heads do not divide into groups for K's or V's {shared}")
    return int(heads // shared)


def _per_head(x: Array, q: Array) -> Array:
    size = _group_size(x, q)
    return double(x if size == 1 else np.repeat(x, size, -3))


def _per_head_grad(grad: Array, x: Array, q: Array) -> Array:
    if (size := _group_size(x, q)) > 1:
        grad = grad.reshape(*grad.shape[:-3], x.shape[-3], size, *x.shape[-2:]).sum(-3)
    return unbroadcast(grad, x.shape)


@define_op("rope", ["X", "Cos?", "Sin?", "Positions?"], dtypes=FLOATS, exact=["Positions"])
@widened
def rope(
    x: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Any:
    """Rotate feature pair i of D by position * base^(-2i/D), or by the given `Cos` and `Sin`."""
    c, s = _rotation(x, cos, sin, positions, base, interleaved)
    return x * c + _quarter_turn(x, interleaved) * s


@rope.backward
@widened_grad
def rope_grad(
    dout: Array,
    out: Array,
    x: Array,
    cos: Array | None,
    sin: Array | None,
    positions: Array | None,
    *,
    base: float,
    interleaved: bool,
) -> Any:
    c, s = _rotation(x, cos, sin, positions, base, interleaved)
    return (
        dout * c - _quarter_turn(dout * s, interleaved),
        _table_grad(dout * x, cos, positions, interleaved),
        _table_grad(dout * _quarter_turn(x, interleaved), sin, positions, interleaved),
        None,
    )


def _rotation(
    x: Array, cos: Array | None, sin: Array | None, positions: Array | None, base: float, interleaved: bool
) -> list[Array]:
    """The cosine and the sine for each element of ``x``."""
    require(x.ndim >= 2 and x.shape[-1] % 2 == 0, f"X must be [..., sequence, even size], not {x.shape}")
    require((cos is None) == (sin is None), "Cos and Sin must be given together")
    size = x.shape[-1]
    if cos is None or sin is None:
        places = np.arange(x.shape[-2]) if positions is None else whole(positions, "Positions")
        angles = places[..., None] * float(base) ** (-np.arange(0, size, 2) / size)
        tables = [np.cos(angles), np.sin(angles)]
    else:
        fits = cos.shape == sin.shape and cos.shape[-1:] in ((size,), (size // 2,))
        require(fits, f"Cos {cos.shape} and Sin {sin.shape} must be alike, and end in {size // 2} or {size}")
        tables = [t if positions is None else t[_table_rows(t, positions)] for t in (cos, sin)]
    full = (t if t.shape[-1] == size else _paired(t, t, interleaved) for t in tables)
    return [stretch(t, x.shape, "the rotation that Cos, Sin and Positions give") for t in full]


def _table_rows(table: Array, positions: Array) -> Array:
    require(table.ndim == 2, f"with Positions, Cos and Sin must be 2-d, not {table.shape}")
    return indices(positions, len(table), "Positions", from_end=False)


def _table_grad(grad: Array, table: Array | None, positions: Array | None, interleaved: bool) -> Any:
    if table is None:
        return None
    if table.shape[-1] != grad.shape[-1]:
        grad = np.add(*_halves(grad, interleaved))
    if positions is None:
        return unbroadcast(grad, table.shape)
    rows = _table_rows(table, positions)
    return added_at(table.shape, rows, unbroadcast(grad, (*rows.shape, table.shape[1])))


def _halves(x: Array, interleaved: bool) -> tuple[Array, Array]:
    """The first and the second member of every pair."""
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _paired(first: Array, second: Array, interleaved: bool) -> Array:
    return np.stack([first, second], -1 if interleaved else -2).reshape(
        *first.shape[:-1], 2 * first.shape[-1]
    )


def _quarter_turn(x: Array, interleaved: bool) -> Array:
    first, second = _halves(x, interleaved)
    return _paired(-second, first, interleaved)
