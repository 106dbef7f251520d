"""Faults that only statistics show. Each is named once the values, repaired accordingly, pass the judge."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from optest.checks.evaluation import Point
from optest.checks.judgement import WrongValues, coarser_name
from optest.core import dtypes
from optest.core.dtypes import Array
from optest.core.precision import BF16, FP16, FP32, TF32
from optest.diagnosis.cause import Cause
from optest.diagnosis.errors import ENOUGH, varied
from optest.diagnosis.factors import LEAST_DOUBT, Factor, named_factor
from optest.diagnosis.values import TRUTH, Residual, Tensor
from optest.numerics.judge import RMS_LIMIT, Judge
from optest.numerics.sizes import finite

# A fitted factor is given to this many standard errors.
DOUBT = 3
# Truncation is named if the error follows the dtype's step by this many standard errors,
# or if this share of at least so many elements are exactly the truth, chopped.
CLEAR_TRUNCATION, CHOPPED, ENOUGH_CHOPPED = 3, 0.9, 16
# Kernels work in blocks of a power of two up to this. What is left over is a tail.
LARGEST_BLOCK = 2**10
# A tail is at most this share of its axis.
LONGEST_TAIL = 1 / 3
# A repair must leave at most this share of the error, or it may only have moved it below the limit.
LEFT = 0.7
# Errors are capped at this many standard deviations, so that their squares do not overflow.
LARGEST_Z = 2**20
# In eps: half the rms error of one rounding. To call less than that bfloat16's would only hide it.
LEAST_NOISE = 0.1


def truncation(evidence: WrongValues, tensor: Tensor) -> Cause | None:
    judge = _judge(evidence)
    if judge.stored is None or judge.stored.width != "half":
        return None
    signs, step = np.sign(finite(judge.truth)), judge.step
    chopped = signs * np.floor(judge.size / step) * step
    inexact = chopped != judge.nearest
    is_chopped = inexact.sum() >= ENOUGH_CHOPPED and (judge.actual == chopped)[inexact].mean() >= CHOPPED
    if not is_chopped:
        follows = judge.truncation() > CLEAR_TRUNCATION
        if not follows or judge.against(judge.actual + signs * step / 2).finding():
            return None
    text = f"truncation: {tensor.label} is cut towards zero, not rounded to the nearest {judge.dtype}"
    return Cause(text, "Round to nearest even in the last conversion.")


def factor(evidence: WrongValues, tensor: Tensor, lasts: Callable[[Residual], bool]) -> Cause | None:
    judge = _judge(evidence)
    found = _fitted(judge, tensor)
    if not (found and _mends(judge, judge.actual / found.value) and lasts(lambda a, e: a / found.value - e)):
        return None
    is_small = judge.precision.width == "half" and abs(found.value - 1) <= judge.precision.eps / 2
    hint = f"A constant that is rounded to {judge.precision.name} does this too: keep constants in float32."
    return Cause(f"a constant factor: {tensor.label} is {found.times(TRUTH)}", hint if is_small else None)


def slices(evidence: WrongValues, tensor: Tensor) -> Cause | None:
    """One slice, or the last few of an axis, while the rest is right."""
    judge, name = _judge(evidence), evidence.name
    z = np.minimum(np.abs(judge.error / judge.spread), LARGEST_Z)
    for axis, start, stop in _stretches(z, evidence):
        index = (slice(None),) * axis + (slice(start, stop),)
        mask = np.zeros(z.shape, bool)
        mask[index] = True
        # The rest must be clearly right, and not merely below the limit.
        if judge.against(np.where(mask, judge.truth, 2 * judge.actual - judge.truth)).finding():
            continue
        if tensor.errors.count < ENOUGH and evidence.settled.findings[name].kind == "element":
            return None  # a few elements, which the extent names
        place = ", ".join(
            (str(start) if stop - start == 1 else f"{start}:") if a == axis else ":" for a in range(z.ndim)
        )
        kind = "one slice" if stop - start == 1 else f"a tail of {stop - start:,} along axis {axis}"
        part = judge.against(np.where(mask, judge.actual, 0), np.where(mask, judge.truth, 0))
        found = _fitted(part, tensor)
        if found and _mends(judge, np.where(mask, judge.actual / found.value, judge.actual)):
            return Cause(
                f"{kind}: in {name}[{place}], and only there, {tensor.label} is {found.times(TRUTH)}"
            )
        return Cause(f"{kind}: {tensor.label} is wrong in {name}[{place}], and right elsewhere")
    return None


def dropped_tail(evidence: WrongValues) -> Cause | None:
    """A sum that stops short: the kernel gives what the truth is once the last terms are zero."""
    judge, reference = _judge(evidence), evidence.judgement.wide_run()
    if evidence.judgement.basis not in ("own", "reference"):
        return None
    for name, axis, length, point in _without_tails(reference.point):
        if (found := reference.at(point)) and _mends(judge, judge.actual, found[evidence.name]):
            index = ", ".join([":"] * axis + [f"-{length}:"])
            return Cause(
                f"a sum leaves out a tail: the values are those for {name}[{index}] = 0",
                "Look at the loop's bound, and at the mask of its last block.",
            )
    return None


def coarser_arithmetic(evidence: WrongValues) -> Cause | None:
    judgement, judge = evidence.judgement, _judge(evidence)
    for precision in (FP32, TF32 if judgement.precision is FP32 else FP16, BF16):
        if precision is BF16 and not judge.codes and judge.relative(judge.error) < LEAST_NOISE * BF16.eps:
            break
        if precision > judgement.precision and judgement.explained_by(precision, evidence.settled):
            text = f"the error is rounding noise, as large as that of {coarser_name(precision)}"
            if judgement.subject.runner.kernel.precision is FP32 and precision is TF32:
                return Cause(text, "Switch TF32 off for this kernel, and use the accurate functions.")
            where = ", as under autocast" * (precision in (FP16, BF16))
            return Cause(text, f'If it is meant to compute so{where}, pass precision="{precision.name}".')
    return None


def _judge(evidence: WrongValues) -> Judge:
    return evidence.settled.judges[evidence.name]


def _mends(judge: Judge, actual: Array, truth: Array | None = None) -> bool:
    after = judge.against(actual, truth)
    if after.finding():
        return False
    before, left = (np.linalg.norm(np.ravel(j.error / j.spread)) for j in (judge, after))
    # An error of scale may be far below the noise, and then no repair makes the whole much smaller.
    return bool(left <= LEFT * before or (truth is None and judge.finding().kind in ("scale", "slice")))  # type: ignore[union-attr]


def _fitted(judge: Judge, tensor: Tensor) -> Factor | None:
    if judge.codes or not varied(judge.truth[np.isfinite(judge.truth)]):
        return None
    fit = judge.fit(finite(np.asarray((judge.actual - judge.truth) / judge.spread)))
    value = 1 + fit.scale
    if value in (0, 1):
        return None
    return named_factor(value, max(DOUBT * fit.least_error, LEAST_DOUBT), tensor.errors, tensor.arrays)


def _stretches(z: Array, evidence: WrongValues) -> Iterator[tuple[int, int, int]]:
    """The axis, start and stop of each slice or tail that may hold the whole error, narrowest first."""
    finding = evidence.settled.findings[evidence.name]
    if finding.axis is not None:
        yield finding.axis, finding.position, finding.position + 1
    sizes = {
        axis: np.sqrt(np.square(z).mean(tuple(a for a in range(z.ndim) if a != axis)))
        for axis, length in enumerate(z.shape)
        if length > 1
    }
    stretches = []
    for axis, size in sizes.items():
        worst, length = int(size.argmax()), len(size)
        stretches += [(axis, worst, worst + 1)] * (z.ndim > 1)
        start = int(np.argmax(size > min(RMS_LIMIT, size.max() / 2)))
        stretches += [(axis, start, length)] * (1 < length - start <= LONGEST_TAIL * length)
    yield from sorted(stretches, key=lambda s: (s[2] - s[1]) / z.shape[s[0]])


def _without_tails(point: Point) -> Iterator[tuple[str, int, int, Point]]:
    """``point`` with zeros at the end of one axis of one array, after the name, the axis and their count."""
    for group in ("douts", "inputs"):
        arrays = getattr(point, group)
        for name, array in arrays.items():
            # Wider integers are indices, not terms.
            has_terms = dtypes.is_floating(array.dtype) or array.itemsize == 1
            for axis, size in enumerate(array.shape if has_terms else ()):
                lengths = {1} | {size % 2**k for k in range(LARGEST_BLOCK.bit_length())}
                for length in sorted(n for n in lengths if 0 < n <= LONGEST_TAIL * size):
                    cut = array.copy()
                    np.moveaxis(cut, axis, 0)[-length:] = 0
                    label = "dout" if group == "douts" else name
                    yield label, axis, length, replace(point, **{group: arrays | {name: cut}})
