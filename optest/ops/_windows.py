"""The geometry of windows that slide over images."""

from __future__ import annotations

import numpy as np

from optest.core.dtypes import Array
from optest.ops._arguments import Ints, Shape, channel_axis, ints, one_of, require


def channels_first(x: Array, layout: str) -> Array:
    require(x.ndim == 4, f"the image must be 4-d, but has shape {x.shape}")
    return np.moveaxis(x, channel_axis(layout, 4), 1)


def in_layout(x: Array, layout: str) -> Array:
    return np.moveaxis(x, 1, channel_axis(layout, 4))


def pair(values: Ints, attr: str) -> Shape:
    """A positive size for height and for width. One number stands for both."""
    sizes = ints(attr, values)
    require(len(sizes) in (1, 2) and min(sizes) > 0, f"{attr} must be two positive sizes, not {values}")
    return sizes[0], sizes[-1]


def borders(image: Shape, window: Shape, strides: Shape, paddings: Ints, algorithm: str) -> list[Shape]:
    """The padding before and after, for height and for width."""
    if one_of(algorithm, ("EXPLICIT", "SAME", "VALID"), "padding_algorithm") == "VALID":
        return [(0, 0), (0, 0)]
    if algorithm == "SAME":
        needs = (max(k - (n % step or step), 0) for n, k, step in zip(image, window, strides, strict=True))
        return [(need // 2, need - need // 2) for need in needs]
    sizes = ints("paddings", paddings)
    valid = len(sizes) in (1, 2, 4) and min(sizes) >= 0
    require(valid, f"paddings must be [h, w] or [top, bottom, left, right], none negative, not {paddings}")
    top, bottom, left, right = (size for size in sizes for _ in range(4 // len(sizes)))
    return [(top, bottom), (left, right)]


def window_count(size: int, window: int, stride: int, ceil_mode: bool = False) -> int:
    """How many windows there are along a padded axis. With ``ceil_mode`` the last may overhang."""
    room = size - window + (stride - 1) * ceil_mode
    require(room >= 0, f"a window of size {window} does not fit in the padded size {size}")
    return room // stride + 1
