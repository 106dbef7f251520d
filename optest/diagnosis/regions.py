"""The simplest part of a tensor that holds all of its wrong elements."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, floor, lgamma, log, log10

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array
from optest.diagnosis.errors import ENOUGH, MARGINAL, Errors

# A region may hold this many right elements for each wrong one: small errors fade out at its edge.
IMPURITY = 0.25
# A range of values is named only if chance would line the wrong elements up less often than this.
CHANCE = 1e-3
# With fewer right elements than this, marginal errors point to no place.
FEW_RIGHT = 16
# The most separate indices that are worth listing.
LISTED = 5
# A stretch that covers more of a tensor than this says nothing.
MOST_OF_IT = 0.75
# A place that holds right elements too still says something, if it is at most this share of the tensor.
SMALL_PART = 0.25
# Padding of the usual 3, 5 and 7 wide windows, in up to three dimensions.
BORDER_WIDTHS, BORDER_AXES = (1, 2, 3), 3


@dataclass(frozen=True)
class Region:
    mask: Array
    text: str  # reads after "wrong": "in X[3, :]", "where X < 0"
    solid: bool = False  # one block or stretch


def find_region(name: str, errors: Errors, guides: Mapping[str, Array]) -> Region | None:
    """``guides`` are arrays, of the same shape, whose values may decide which elements are wrong."""
    wrong, right, count = errors.wrong, errors.right, errors.count
    if count in (0, wrong.size):
        return None
    special = [r for label, guide in guides.items() for r in _special(label, guide, wrong)]
    special = [region for region in special if not region.mask.all()]
    if exact := next((region for region in special if not (region.mask & right).any()), None):
        return exact
    telling = _beyond_chance(count, int(right.sum()))
    # Among a few elements that are all near the limit, chance decides which ones cross it.
    if errors.least < MARGINAL and right.sum() < max(FEW_RIGHT, errors.unclear.sum()) and not telling:
        return None
    if count == 1 or not right.any():
        return single(name, wrong) if count == 1 else None
    places = list(_places(name, wrong, right))
    ranges = (r for label, guide in guides.items() for r in _ranges(label, guide, wrong, right))
    values = (r for r in ranges if errors.abrupt or r.mask.mean() <= MOST_OF_IT)
    scored = []
    for regions in (special, places, values if telling else ()):
        for region in regions:
            inside = int((region.mask & right).sum())
            if not inside:
                return region
            scored.append((inside, region))
    inside, best = min(scored, key=lambda pair: pair[0], default=(0, None))
    if inside <= IMPURITY * min(count, int(right.sum())):
        return best
    smallest = min(places, key=lambda place: place.mask.mean())
    return smallest if smallest.mask.mean() <= SMALL_PART else None


def place_words(region: Region | None, count: int, exceptions: Array) -> str:
    """Where a cause holds. ``exceptions`` marks the elements that it is known not to describe."""
    if region is None:
        return "in that element" if count == 1 else f"in those {count:,} elements"
    return f"in some elements {region.text}" if (region.mask & exceptions).any() else region.text


def possibly_wrong(errors: Errors, region: Region | None) -> Array:
    """The wrong elements, and those of their region that show nothing either way."""
    return errors.wrong | (region.mask & ~errors.right) if region else errors.wrong


def affected(label: str, errors: Errors, region: Region | None, partial: bool) -> tuple[Array, str]:
    """The elements that a pattern is tried on, and words for them."""
    if not partial:
        return np.ones_like(errors.wrong), label
    where = place_words(region, errors.count, errors.right)
    return possibly_wrong(errors, region), f"{where}, and only there, {label}"


def single(name: str, wrong: Array) -> Region:
    position = int(wrong.argmax())
    index = ", ".join(map(str, np.unravel_index(position, wrong.shape)))
    which = {wrong.size - 1: "the last element, ", 0: "the first element, "}.get(position, "")
    return Region(wrong, f"in {which}{name}[{index}]", True)


def box(name: str, shape: tuple[int, ...], ranges: list[range]) -> Region:
    mask = np.zeros(shape, bool)
    mask[_index(ranges)] = True
    cut = [axis for axis, r in enumerate(ranges) if len(r) < shape[axis]]
    text = f"{name}[{', '.join(_slice(r, n) for r, n in zip(ranges, shape, strict=True))}]"
    if len(cut) == 1 and len(shape) == 2:
        span, unit = ranges[cut[0]], ("row", "column")[cut[0]]
        end = "last" if span[-1] == shape[cut[0]] - 1 else "first" if span.start == 0 else None
        if len(span) == 1:
            text = f"the {end} {unit}, {text}" if end else f"{unit} {span.start}, {text}"
        elif end and span.step == 1:
            text = f"the {end} {len(span):,} {unit}s, {text}"
    return Region(mask, f"in {text}", all(r.step == 1 for r in ranges))


def run(name: str, shape: tuple[int, ...], start: int, stop: int) -> Region:
    """Elements that follow each other in row-major order."""
    mask = np.zeros(shape, bool)
    mask.reshape(-1)[start:stop] = True
    if stop - start == 1:
        return single(name, mask)
    flat = name if len(shape) == 1 else f"{name}.flat"
    end = "last" if stop == mask.size else "first" if start == 0 else None
    text = f"{flat}[{_slice(range(start, stop), mask.size)}]"
    return Region(mask, f"in the {end} {stop - start:,} elements, {text}" if end else f"in {text}", True)


def borders(name: str, shape: tuple[int, ...]) -> Iterator[Region]:
    """The outermost elements along the last axes, which are an image's or a volume's."""
    for axes in range(1, min(len(shape), BORDER_AXES) + 1):
        for width in BORDER_WIDTHS:
            if min(shape[-axes:]) > 2 * width:
                mask = np.ones(shape, bool)
                mask[(slice(None),) * (len(shape) - axes) + (slice(width, -width),) * axes] = False
                of = name if axes == len(shape) else f"{name}'s last {f'{axes} axes' if axes > 1 else 'axis'}"
                wide = f", {width} wide" * (width > 1)
                yield Region(mask, f"{'on the border' if axes > 1 else 'at both ends'} of {of}{wide}")


def _places(name: str, wrong: Array, right: Array) -> Iterator[Region]:
    shape, positions = wrong.shape, np.flatnonzero(wrong)
    start, stop = int(positions[0]), int(positions[-1]) + 1
    axes = range(wrong.ndim)
    used = [np.flatnonzero(wrong.any(tuple(a for a in axes if a != axis))) for axis in axes]
    ranges = [_progression(indices) for indices in used]
    for axis in reversed(axes):  # the whole axis, if no element speaks against it
        span = ranges[axis]
        for step in dict.fromkeys((span.step, 1)):
            wider = [*ranges[:axis], range(span.start % step, shape[axis], step), *ranges[axis + 1 :]]
            if not right[_index(wider)].any():
                ranges = wider
    hull, line = box(name, shape, ranges), right.reshape(-1)
    whole_rows = wrong.ndim > 1 and len(ranges[-1]) == shape[-1]
    regular = any(r.step > 1 and len(r) >= ENOUGH for r in ranges)
    if whole_rows or regular:
        yield hull
    short = stop - start <= MOST_OF_IT * wrong.size
    if short and not line[stop:].any():
        yield run(name, shape, start, wrong.size)
    if short and not line[:start].any():
        yield run(name, shape, 0, stop)
    yield hull
    if short:
        yield run(name, shape, start, stop)
    if positions.size > 2:
        yield from (border for border in borders(name, shape) if not (wrong & ~border.mask).any())
    if positions.size > 2 and wrong.ndim > 1 and shape[-1] == shape[-2] > 2:
        offset = np.arange(shape[-1]) - np.arange(shape[-1])[:, None]
        parts = {"on": offset == 0, "above": offset > 0, "below": offset < 0, "off": offset != 0}
        matrices = name if wrong.ndim == 2 else f"{name}'s last 2 axes"
        for where, mask in parts.items():
            if not (wrong & ~mask).any():
                yield Region(np.broadcast_to(mask, shape), f"{where} the diagonal of {matrices}")
    for axis, indices in enumerate(used):
        if indices.size <= LISTED and indices.size < shape[axis]:
            mask = np.zeros(shape, bool)
            np.moveaxis(mask, axis, 0)[indices] = True
            index = ", ".join(str(indices.tolist()) if a == axis else ":" for a in axes)
            yield Region(mask, f"in {name}[{index}]")


def _index(ranges: list[range]) -> tuple[slice, ...]:
    return tuple(slice(r.start, r.stop, r.step) for r in ranges)


def _progression(indices: Array) -> range:
    step = int(np.gcd.reduce(np.diff(indices))) if indices.size > 2 else 1
    return range(int(indices[0]), int(indices[-1]) + 1, step)


def _slice(span: range, size: int) -> str:
    if len(span) == 1 and size > 1:
        return str(span.start)
    stop = "" if span[-1] + span.step >= size else span[-1] + 1
    return f"{span.start or ''}:{stop}{f':{span.step}' * (span.step > 1)}"


def _special(label: str, guide: Array, wrong: Array) -> Iterator[Region]:
    """The region of a special value that all wrong elements have: zero, infinity, or a negative label."""
    values = guide[wrong]
    value = values[0]
    odd = (value == 0 or np.isinf(value)) if dtypes.is_floating(guide.dtype) else value < 0
    if odd and (values == value).all():
        yield Region(guide == value, f"where {label} is {value.real + 0:g}")


def _ranges(label: str, guide: Array, wrong: Array, right: Array) -> Iterator[Region]:
    if guide.dtype.kind == "c":
        label, guide = f"|{label}|", np.abs(guide)
    low, high = guide[wrong].min(), guide[wrong].max()
    if low == high:
        yield Region(guide == low, f"where {label} is {float(low):g}")
    if not dtypes.is_floating(guide.dtype) or np.isnan(low):
        return
    spans = []
    for text, values in ((label, guide), (f"|{label}|", np.abs(guide)))[: 1 + bool(low < 0 < high)]:
        low, high, others = float(values[wrong].min()), float(values[wrong].max()), values[right]
        below, above = others[others < low], others[others > high]
        if below.size:
            low = -_between(-low, -float(below.max()))
            yield Region(values > low, f"where {text} > {low + 0.0:.12g}")
        if above.size:
            high = _between(high, float(above.min()))
            yield Region(values < high, f"where {text} < {high:.12g}")
        if below.size and above.size:
            inside = (low < values) & (values < high)
            spans.append(Region(inside, f"where {low + 0.0:.12g} < {text} < {high:.12g}"))
    yield from spans


def _between(low: float, high: float) -> float:
    """A short number above ``low``, and at most ``high``: of those as short, the nearest to ``low``."""
    if low < 0 <= high:
        return 0.0
    if not np.isfinite(high - low):
        return high
    for power in range(ceil(log10(max(abs(low), abs(high)))), sys.float_info.min_10_exp, -1):
        short = float(f"{floor(low / 10.0**power) + 1}e{power}")
        if low < short <= high:
            return short
    return high


def _beyond_chance(wrong: int, right: int) -> bool:
    """Of the C(wrong + right, wrong) orders by value, right + 1 have the wrong elements side by side."""
    orders = lgamma(wrong + right + 1) - lgamma(wrong + 1) - lgamma(right + 1)
    return orders > log((right + 1) / CHANCE)


def guides_for(shape: tuple[int, ...], arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays that line up with a tensor: those of its shape, and labels of its leading axes."""
    guides = {}
    for name, array in arrays.items():
        if dtypes.is_floating(array.dtype):
            if array.shape == shape:
                guides[name] = array.astype(dtypes.with_precision(array.dtype, dtypes.FLOAT64), copy=False)
        elif array.ndim and array.size > 1:
            lead = array.shape[:-1] if array.shape[-1] == 1 else array.shape
            if lead == shape[: len(lead)]:
                guides[name] = np.broadcast_to(array.reshape(lead + (1,) * (len(shape) - len(lead))), shape)
    return guides
