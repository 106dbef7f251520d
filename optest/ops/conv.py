"""Convolution, as one matrix product for each tap of the filter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from optest.core.dtypes import FLOATS, Array
from optest.core.op import define_op
from optest.ops._arguments import Ints, Shape, require
from optest.ops._precision import promoted, widened_grad
from optest.ops._windows import borders, channels_first, in_layout, pair, window_count


@define_op("conv2d", ["Input", "Filter"], ["Output"], dtypes=FLOATS)
@promoted
def conv2d(
    x: Array,
    weight: Array,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
) -> Any:
    """Cross-correlation with a `Filter` [out, in / groups, kh, kw]. SAME padding resets the dilations."""
    x = channels_first(x, data_format)
    grid = _Grid.of(x, weight, strides, paddings, padding_algorithm, dilations, groups)
    padded = grid.padded(x)
    result = sum(grid.filters(weight[tap]) @ grid.columns(padded[cells]) for tap, cells in grid.taps())
    return in_layout(np.reshape(result, (len(x), len(weight), *grid.counts)), data_format)


@conv2d.backward
@widened_grad
def conv2d_grad(
    dout: Array,
    out: Array,
    x: Array,
    weight: Array,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Any:
    x = channels_first(x, data_format)
    grid = _Grid.of(x, weight, strides, paddings, padding_algorithm, dilations, groups)
    padded, douts = grid.padded(x), grid.columns(channels_first(dout, data_format))
    dpadded, dweight = np.zeros_like(padded), np.zeros_like(weight)
    for tap, cells in grid.taps():
        dweight[tap] = (douts @ grid.columns(padded[cells]).swapaxes(2, 3)).sum(0).reshape(weight.shape[:2])
        dpadded[cells] += (grid.filters(weight[tap]).swapaxes(1, 2) @ douts).reshape(padded[cells].shape)
    (top, _), (left, _) = grid.borders
    return in_layout(dpadded[..., top : top + x.shape[2], left : left + x.shape[3]], data_format), dweight


@dataclass(frozen=True)
class _Grid:
    """Where the filter meets the image. Each tuple is for height and width."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    borders: list[Shape]
    counts: Shape
    groups: int

    @classmethod
    def of(
        cls,
        x: Array,
        weight: Array,
        strides: Ints,
        paddings: Ints,
        algorithm: str,
        dilations: Ints,
        groups: int,
    ) -> _Grid:
        fits = weight.ndim == 4 and groups > 0 and weight.shape[1] * groups == x.shape[1]
        require(
            fits and len(weight) % groups == 0,
            f"Filter {weight.shape} must be [out, in / groups, kh, kw] for in={x.shape[1]}, groups={groups}",
        )
        kernel, steps = pair(weight.shape[2:], "the filter's size"), pair(strides, "strides")
        gaps = (1, 1) if algorithm == "SAME" else pair(dilations, "dilations")
        pads = borders(x.shape[2:], kernel, steps, paddings, algorithm)
        counts = (
            window_count(x.shape[2 + i] + sum(pads[i]), (kernel[i] - 1) * gaps[i] + 1, steps[i])
            for i in (0, 1)
        )
        return cls(kernel, steps, gaps, pads, tuple(counts), groups)

    def padded(self, x: Array) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *self.borders])

    def taps(self) -> Iterator[tuple[Any, Any]]:
        """For each tap, its index in the filter and that of the padded image's cells which it meets."""
        for tap in np.ndindex(self.kernel):
            axes = zip(tap, self.dilations, self.strides, self.counts, strict=True)
            yield (..., *tap), (..., *(slice(i * gap, i * gap + n * step, step) for i, gap, step, n in axes))

    def filters(self, tap: Array) -> Array:
        """[out, in / groups] as [groups, out / groups, in / groups]."""
        return tap.reshape(self.groups, len(tap) // self.groups, tap.shape[1])

    def columns(self, image: Array) -> Array:
        """[N, C, H, W] as [N, groups, C / groups, H * W]."""
        batch, channels, height, width = image.shape
        return np.ascontiguousarray(image).reshape(
            batch, self.groups, channels // self.groups, height * width
        )
