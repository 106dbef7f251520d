"""What never reaches the gradient: parts of dout, or a term of the formula."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias, get_args

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.diagnosis.cause import Cause
from optest.diagnosis.enclosing import largest
from optest.diagnosis.errors import ENOUGH, REDUCTION
from optest.diagnosis.experiment import Arguments, Experiment
from optest.diagnosis.rearranging import long_axes
from optest.diagnosis.regions import Region, box, run
from optest.diagnosis.repair import Trial, fits, passes
from optest.diagnosis.survey import Survey
from optest.numerics.allowed_error import CONFIRMED
from optest.numerics.sizes import finite, norm

# Marks a trial's own outputs; no slot is named so.
KEPT = "@kept"
# Steps, as shares of the input, that tell positions apart: in float64, and through float32's noise.
STEP, NOISY_STEP = 2.0**-16, 2.0**-6
# A measured position counts as an element's if it is this near a whole number.
NEAR = 0.25

# Of the outputs that read one element, the one whose dout arrives.
Survivor: TypeAlias = Literal["last", "first"]


def dropped_output(survey: Survey) -> Cause | None:
    experiment = survey.experiment
    for name in experiment.flat.y.names if len(experiment.flat.y.names) > 1 else ():
        lost = {name: np.ones(experiment.point.outs[name].shape, bool)}
        if _ignores(experiment, lost) and _right_without(survey, lost):
            shown = "the gradient is right for the other outputs alone"
            return Cause(f"backward drops the dout of {name}: {shown}")
    return None


def dropped_part(survey: Survey) -> Cause | None:
    experiment = survey.experiment
    for name, shape in zip(experiment.flat.y.names, experiment.flat.y.shapes, strict=True):
        label = "dout" if len(experiment.point.outs) == 1 else f"dout({name})"
        for end, length in _ends(label, shape):
            count = largest(partial(_ignores_end, experiment, name, end), length - 1)
            if count and _right_without(survey, {name: end(count).mask}):
                part = end(count).text.removeprefix("in ")
                return Cause(f"backward drops part of dout, {part}: the gradient is right for the rest alone")
    return None


def overwritten(survey: Survey) -> Cause | None:
    """Several outputs read one element, and the dout of only one of them arrives."""
    experiment = survey.experiment
    if survey.pointwise or len(experiment.flat.y.names) > 1 or experiment.x.dtype.kind == "c":
        return None
    (out,), name, inputs = experiment.flat.y.names, experiment.name, experiment.arguments.inputs
    sources = _sources(experiment, inputs)
    if sources is None:
        return None
    for which in get_args(Survivor):
        lost = _overwritten_outputs(sources, which)
        if not (lost.any() and _ignores(experiment, {out: lost}) and _right_without(survey, {out: lost})):
            continue
        shown = f"of the outputs that read one element of {name}, only the {which} one's dout arrives"
        if _is_broadcast(sources, experiment.x.size) and not _indices(inputs):
            return Cause(f"a broadcast is not summed: {shown}", "Sum dout over the broadcast axes.")
        # A loop that stops one short looks the same if the repeat happens to be at its end.
        if not _at_an_end(lost) or _follows_indices(experiment, which):
            return Cause(f"repeated indices are overwritten: {shown}", "Accumulate, as np.add.at does.")
    return None


def _ends(label: str, shape: tuple[int, ...]) -> Iterator[tuple[Callable[[int], Region], int]]:
    """Ways to cut some slices or elements off an array, each with how many there are."""
    axes, size = long_axes(shape), int(np.prod(shape))

    def slices(axis: int, last: bool, count: int) -> Region:
        ranges = [range(length) for length in shape]
        ranges[axis] = ranges[axis][-count:] if last else ranges[axis][:count]
        return box(label, shape, ranges)

    for last in (True, False):
        yield from ((partial(slices, axis, last), shape[axis]) for axis in axes)
    if len(axes) > 1:
        yield lambda count: run(label, shape, size - count, size), size


def _ignores_end(experiment: Experiment, name: str, end: Callable[[int], Region], count: int) -> bool:
    return _ignores(experiment, {name: end(count).mask})


def _packed(experiment: Experiment, lost: Arrays) -> Array:
    outputs = experiment.flat.y
    kinds = zip(outputs.names, outputs.dtypes, strict=True)
    marks = {name: np.asarray(lost.get(name, False)) * (1 + 1j if d.kind == "c" else 1) for name, d in kinds}
    mask: Array = outputs.pack(marks) != 0
    return mask


def _ignores(experiment: Experiment, lost: Arrays) -> bool:
    """Whether backward gives zeros for a dout that has only the ``lost`` elements."""
    return not experiment.vjp(np.where(_packed(experiment, lost), experiment.cotangent, 0)).any()


def _right_without(survey: Survey, lost: Arrays) -> bool:
    """Whether backward's result is the true gradient of the outputs that are not ``lost``."""
    experiment, names = survey.experiment, survey.experiment.flat.y.names
    step, slopes = survey.measurement.overall
    cotangent, mask = np.where(np.isfinite(slopes.error), experiment.cotangent, 0), _packed(experiment, lost)
    gap = float(np.dot(cotangent[~mask], slopes.value[~mask]) - np.vdot(experiment.analytic, step).real)
    limit = CONFIRMED * slopes.project(cotangent)[1] + norm((cotangent * slopes.value)[mask]) / REDUCTION
    if not slopes.changed[mask].any() or not abs(gap) <= limit:
        return False

    def kept(outs: Arrays) -> Arrays:
        return {n + KEPT: np.where(lost.get(n, False), 0, outs[n]).astype(outs[n].dtype) for n in names}

    def unchanged(a: Arguments) -> Array:
        return experiment.backward(a.with_douts({name: a.douts[name + KEPT] for name in names}))

    return passes(experiment, Trial(unchanged, observe=kept))


def _sources(experiment: Experiment, inputs: Arrays) -> Array | None:
    """The one element that each output reads, or -1. None if forward is no such selection.

    Element i moves by step * (1 + i / n), and then by step alone. The ratio of an output's changes gives i.
    """
    (out,), x, runner = experiment.flat.y.names, inputs[experiment.name], experiment.flat.runner
    step = experiment.scale * (NOISY_STEP if experiment.noise.is_rounded else STEP)

    def change(weights: Array | float) -> Array:
        moved = (np.asarray(x + sign * step * weights, x.dtype) for sign in (1, -1))
        up, down = (doubled(runner.outputs({**inputs, experiment.name: value})[out]) for value in moved)
        return (up - down).real

    even = change(1.0)
    graded = change(1 + np.arange(x.size).reshape(x.shape) / x.size)
    position = np.where(even == 0, -1, (graded / even - 1) * x.size)
    sources = np.rint(position)
    whole = (np.abs(position - sources) < NEAR) & (sources >= -1) & (sources < x.size)
    return sources.astype(np.intp) if whole.all() and sources.ndim else None


def _overwritten_outputs(sources: Array, which: Survivor) -> Array:
    """Of the outputs that read one element, all but the last, or all but the first."""
    line = sources.reshape(-1)
    order = np.arange(line.size)[:: -1 if which == "last" else 1]
    lost = line >= 0
    lost[order[np.unique(line[order], return_index=True)[1]]] = False
    return lost.reshape(sources.shape)


def _is_broadcast(sources: Array, size: int) -> bool:
    """Whether the outputs read every element in order, repeated along whole axes."""
    for axis in range(sources.ndim):
        first = sources.take([0], axis)
        sources = first if (sources == first).all() else sources
    return np.array_equal(sources.reshape(-1), np.arange(size))


def _at_an_end(lost: Array) -> bool:
    for axis in range(lost.ndim):
        slices = np.moveaxis(lost, axis, 0).reshape(lost.shape[axis], -1)
        whole = slices.all(1)
        if (whole == slices.any(1)).all() and np.count_nonzero(np.diff(whole)) == 1:
            return True
    return False


def _indices(inputs: Arrays) -> list[str]:
    integers = (name for name, array in inputs.items() if array.dtype in dtypes.INTEGERS)
    return [name for name in integers if np.unique(inputs[name]).size < inputs[name].size]


def _follows_indices(experiment: Experiment, which: Survivor) -> bool:
    """Whether the overwritten outputs are still those predicted when the indices come in another order."""
    (out,), own = experiment.flat.y.names, experiment.arguments
    for shift in (1, -1):
        inputs = {**own.inputs, **{n: np.roll(own.inputs[n], shift) for n in _indices(own.inputs)}}
        sources = _sources(experiment, inputs)
        if sources is None or not _indices(inputs):
            return False
        rolled = replace(own, inputs=inputs, outs=experiment.flat.runner.outputs(inputs))
        if experiment.backward(
            rolled.with_douts({out: own.douts[out] * _overwritten_outputs(sources, which)})
        ).any():
            return False
    return True


def shared_term(survey: Survey) -> Cause | None:
    """What comes back through a statistic of a row is one number times a known pattern."""
    experiment, errors, own = survey.experiment, survey.errors, survey.experiment.arguments
    if not errors.finite or experiment.x.dtype.kind == "c":
        return None
    patterns = {"one value": np.ones(experiment.x.shape)}
    for name, array in {experiment.name: own.inputs[experiment.name], **own.outs}.items():
        if array.shape == experiment.x.shape and array.dtype in dtypes.FLOATS:
            patterns[f"a multiple of {name}"] = finite(doubled(array))
            if name in own.outs and (array <= 0).all():  # log-probabilities
                patterns[f"a multiple of exp({name})"] = np.exp(doubled(array))
    long = long_axes(experiment.x.shape)
    error = np.where(errors.judged, errors.actual - errors.expected, 0)
    for axes in [tuple(long)] * (len(long) > 1) + [(axis,) for axis in reversed(long)]:
        counts = errors.wrong.sum(axes, keepdims=True)
        if np.median(counts[counts > 0]) < ENOUGH:
            continue
        for words, pattern in patterns.items():
            if fits(survey, _without(pattern * errors.judged, axes, error)) and passes(
                experiment, Trial(confine=partial(_without, pattern, axes))
            ):
                where = f"along each line of axis {axes[0]}" if len(axes) < len(long) else "throughout"
                return Cause(
                    f"one term is missing or wrong: {where}, the error is {words}, and the rest is right",
                    "Check the term that comes back through a mean, sum or norm.",
                )
    return None


def _without(pattern: Array, axes: tuple[int, ...], values: Array) -> Array:
    share = finite((values * pattern).sum(axes, keepdims=True) / (pattern**2).sum(axes, keepdims=True))
    rest: Array = values - share * pattern
    return rest
