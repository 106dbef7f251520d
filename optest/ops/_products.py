"""Products and their gradients. They never divide, so they are right at zeros."""

from __future__ import annotations

import numpy as np

from optest.core.dtypes import Array
from optest.ops._arguments import Shape
from optest.ops._math import count, times


def shifted(x: Array, first: int) -> Array:
    """``x`` moved one place along its last axis, with ``first`` coming in."""
    return np.concatenate([np.full_like(x[..., :1], first), x[..., :-1]], -1)


def product(x: Array, axes: Shape, keepdims: bool) -> Array:
    """``prod``, where a zero clears an overflow."""
    products = np.asarray(x.prod(axes, x.dtype, keepdims=keepdims))
    if np.isfinite(products).all():
        return products
    cleared = np.any(x == 0, axes, keepdims=keepdims) & np.isfinite(x).all(axes, keepdims=keepdims)
    return np.where(cleared, 0, products)


def running_product(x: Array) -> Array:
    """``cumprod`` along the last axis, where a zero clears an earlier overflow."""
    products = np.cumprod(x, -1, x.dtype)
    if np.isfinite(products).all():
        return products
    cleared = np.logical_or.accumulate(x == 0, -1) & np.logical_and.accumulate(np.isfinite(x), -1)
    return np.where(cleared, 0, products)


def products_of_others(x: Array, axes: Shape) -> Array:
    """For each element, the product of the others along ``axes``."""
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = np.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], count(x, axes))
    before = shifted(running_product(rows), 1)
    after = shifted(running_product(rows[..., ::-1]), 1)[..., ::-1]
    return np.moveaxis(times(before, after).reshape(moved.shape), last, axes)


def discounted_sums(terms: Array, factors: Array) -> Array:
    """Solve ``s[i] = terms[i] + factors[i + 1] * s[i + 1]`` along the last axis, in log2(n) passes."""
    sums, links = terms.astype(np.result_type(terms, factors)), factors[..., 1:]
    reach = 1
    while reach < sums.shape[-1]:
        sums[..., :-reach] += times(links, sums[..., reach:])
        links = times(links[..., :-reach], links[..., reach:])
        reach *= 2
    return sums
