"""Pooling, along the width and then along the height."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from optest.core.dtypes import FLOATS, Array
from optest.core.op import define_op
from optest.ops._arguments import Ints, one_of, require
from optest.ops._math import added_at, total
from optest.ops._precision import widened, widened_grad
from optest.ops._windows import borders, channels_first, in_layout, pair, window_count


@define_op("pool2d", ["X"], dtypes=FLOATS)
@widened
def pool2d(
    x: Array,
    *,
    ksize: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    pooling_type: str = "",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Any:
    """The `max` or `avg` of each window. With `adaptive`, `ksize` is the output's size."""
    x = channels_first(x, data_format)
    rows, columns = _pools(
        x,
        ksize,
        strides,
        paddings,
        ceil_mode,
        exclusive,
        pooling_type,
        global_pooling,
        adaptive,
        padding_algorithm,
    )
    return in_layout(rows.forward(columns.forward(x)), data_format)


@pool2d.backward
@widened_grad
def pool2d_grad(dout: Array, out: Array, x: Array, *, data_format: str, **attrs: Any) -> Any:
    x, dout = channels_first(x, data_format), channels_first(dout, data_format)
    rows, columns = _pools(x, **attrs)
    return in_layout(columns.backward(rows.backward(dout, columns.forward(x)), x), data_format)


@dataclass(frozen=True)
class _Pool:
    """Pooling along the last axis. It swaps the last two, so two passes restore their order."""

    cells: Array  # [window, place]; places that a window lacks point one past the end
    divisors: Array | None  # None for the maximum

    def forward(self, x: Array) -> Array:
        windows = self._windows(x)
        pooled = windows.max(-1) if self.divisors is None else total(windows, (-1,), False) / self.divisors
        return np.asarray(pooled).swapaxes(2, 3)

    def backward(self, dout: Array, x: Array) -> Array:
        dout = dout.swapaxes(2, 3)[..., None]
        if self.divisors is None:  # the first maximum takes all
            shares = np.where(
                self._windows(x).argmax(-1)[..., None] == np.arange(self.cells.shape[1]), dout, 0
            )
        else:
            shares = dout / self.divisors[:, None]
        return added_at((*x.shape[:3], x.shape[3] + 1), (..., self.cells), shares)[..., :-1]

    def _windows(self, x: Array) -> Array:
        filler = np.full((*x.shape[:3], 1), -np.inf if self.divisors is None else 0, x.dtype)
        return np.concatenate([x, filler], -1)[..., self.cells]


def _pools(
    x: Array,
    ksize: Ints,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool,
    exclusive: bool,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
) -> list[_Pool]:
    """The pools of the height and of the width."""
    averages = one_of(pooling_type, ("max", "avg"), "pooling_type") == "avg"
    image = x.shape[2:]
    require(all(image), f"cannot pool an image of size {image}")
    window = image if global_pooling else pair(ksize, "ksize")
    unpadded = global_pooling or adaptive
    steps = (1, 1) if unpadded else pair(strides, "strides")
    pads = borders(image, window, steps, paddings, "VALID" if unpadded else padding_algorithm)
    pools = []
    for size, k, step, (before, after) in zip(image, window, steps, pads, strict=True):
        if adaptive:
            starts, ends = np.arange(k) * size // k, -(-np.arange(1, k + 1) * size // k)
        else:
            starts = np.arange(window_count(before + size + after, k, step, ceil_mode)) * step - before
            ends = np.minimum(starts + k, size + before)  # Paddle counts the leading padding on both sides
        first, last = np.maximum(starts, 0), np.minimum(ends, size)
        cells = first[:, None] + np.arange(max((last - first).max(), 1))
        divisors = np.maximum(last - first if exclusive else ends - starts, 1)
        pools.append(_Pool(np.where(cells < last[:, None], cells, size), divisors if averages else None))
    return pools
