"""Backward with a right formula on the wrong array, or with its values in the wrong places."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from optest.core import dtypes
from optest.core.dtypes import Array
from optest.core.kernel import Arrays
from optest.diagnosis.cause import Cause
from optest.diagnosis.errors import ENOUGH, number
from optest.diagnosis.experiment import Arguments
from optest.diagnosis.rearranging import Move, long_axes, moves, rearrangements
from optest.diagnosis.repair import Repair, Trial, first_repair, passes, repairs
from optest.diagnosis.survey import Survey

Repairs = Iterator[tuple[Cause, Repair]]

# A wrong order leaves at most this many right elements for each wrong one. With more, another order merely
# avoids the values that go wrong.
WIDESPREAD = 4
# Secant steps towards an offset; one that is real settles in three or four.
SECANTS = 8
# The first of them, as a share of the element, and the share to which the offset is reported.
FIRST_OFFSET, OFFSET_DIGITS = 2.0**-10, 1e-2


def misplaced(survey: Survey) -> Cause | None:
    return first_repair(survey, _placements(survey)) if survey.errors.count > 1 else None


def wrong_argument(survey: Survey) -> Cause | None:
    # Other values may merely step round a NaN in some elements.
    telling = survey.errors.finite or not survey.partial
    return first_repair(survey, _substitutions(survey)) if telling else None


def negated_input(survey: Survey) -> Cause | None:
    """A comparison turned round, or a minimum for a maximum."""
    experiment, name = survey.experiment, survey.experiment.name

    def negated(a: Arguments) -> Arguments:
        return a.with_input(name, -a.inputs[name])

    def repair(a: Arguments) -> Array:
        return experiment.backward(negated(a))

    # It must hold for both signs: an even gradient would otherwise just step round a one-sided fault.
    mirrored = Trial(repair, inputs=negated(experiment.arguments).inputs)
    if not (repairs(survey, repair) and passes(experiment, mirrored)):
        return None
    return Cause(f"backward is right when it is handed -{name} in place of {name}")


def conjugated(survey: Survey) -> Cause | None:
    experiment = survey.experiment
    if not any(d.kind == "c" for d in (*experiment.flat.x.dtypes, *experiment.flat.y.dtypes)):
        return None

    def conj(arrays: Arrays) -> Arrays:
        return {name: np.asarray(a.conj()) if a.dtype.kind == "c" else a for name, a in arrays.items()}

    hint = "Complex gradients follow PyTorch: dout times the conjugate of the derivative."
    text = "a conjugate is missing: backward is right when its inputs and out are conjugated"
    repair: Repair = lambda a: experiment.backward(Arguments(a.douts, conj(a.outs), conj(a.inputs)))
    return Cause(text, hint) if repairs(survey, repair) else None


def exchanged(survey: Survey) -> Cause | None:
    experiment, inputs = survey.experiment, survey.experiment.arguments.inputs
    for other in experiment.flat.x.names:
        if other == experiment.name or not _alike(inputs[other], inputs[experiment.name]):
            continue
        theirs, ours = partial(experiment.backward, name=other), Trial(experiment.backward, name=other)
        if repairs(survey, theirs) and passes(experiment, ours):
            return Cause(f"the gradients of {experiment.name} and {other} are returned in each other's place")
    return None


def offset_input(survey: Survey) -> Cause | None:
    """An epsilon that only one of forward and backward adds."""
    experiment, errors, name = survey.experiment, survey.errors, survey.experiment.name
    if errors.count < ENOUGH or not errors.finite or experiment.x.dtype.kind == "c":
        return None
    ratios = np.abs(errors.actual - errors.expected) / errors.allowed
    at = np.unravel_index(np.where(errors.wrong & errors.judged, ratios, 0).argmax(), ratios.shape)

    def shifted(offset: float, a: Arguments) -> Array:
        return experiment.backward(a.with_input(name, a.inputs[name] + offset))

    last, last_gap = 0.0, float(errors.actual[at] - errors.expected[at])
    offset = FIRST_OFFSET * float(abs(experiment.x[at]) or experiment.scale)
    for _ in range(SECANTS):
        gap = float(shifted(offset, experiment.arguments)[at] - errors.expected[at])
        if gap == last_gap or not np.isfinite(gap):
            return None
        last, offset, last_gap = offset, offset - gap * (offset - last) / (gap - last_gap), gap
        if abs(gap) < errors.allowed[at]:
            break
    offset = number(offset, OFFSET_DIGITS * abs(offset))
    if not repairs(survey, partial(shifted, offset)):
        return None
    return Cause(
        f"backward is right when it is handed {name} {'-+'[offset > 0]} {abs(offset):g} in place of {name}",
        "Use the same epsilon or offset in forward and backward.",
    )


def _placements(survey: Survey) -> Repairs:
    experiment = survey.experiment
    x = experiment.arguments.inputs[experiment.name]

    def moved(move: Move, a: Arguments) -> Array:
        return move(experiment.backward(a))

    def fed(name: str, move: Move, a: Arguments) -> Array:
        return experiment.backward(a.with_douts({name: move(a.douts[name])}))

    def turned(move: Move, a: Arguments) -> Array:
        douts, outs, inputs = (
            {name: move(v) if v.shape == x.shape else v for name, v in group.items()}
            for group in (a.douts, a.outs, a.inputs)
        )
        return move(experiment.backward(Arguments(douts, outs, inputs)))

    for text, move in moves("the gradient", experiment.x):
        yield Cause(text), partial(moved, move)
    if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1:
        text = "the gradient is right once it is averaged with its transpose"
        yield Cause(text), partial(moved, lambda g: (g + g.swapaxes(-1, -2)) / 2)
    for name, shape in zip(experiment.flat.y.names, experiment.flat.y.shapes, strict=True):
        label = "dout" if len(experiment.point.outs) == 1 else f"the dout of {name}"
        for words, move in rearrangements(shape):
            text = f"backward reads {label} in the wrong order: it is right once that is {words}"
            yield Cause(text), partial(fed, name, move)
    # Only if all arrays keep their size together can a kernel with fixed bounds stay inside them.
    arrays = (*experiment.arguments.inputs.values(), *experiment.point.outs.values())
    # A pointwise op has no axis to get wrong: another shape would merely step round its fault.
    if not survey.pointwise and all(array.shape == x.shape or array.size == 1 for array in arrays):
        for a, b in combinations(long_axes(x.shape), 2):
            lone = len(experiment.arguments.inputs) == 1
            trouble = "works along the wrong axis" if lone else "mixes up two axes"
            text = f"backward {trouble}: it is right with axes {a} and {b} of every array swapped"
            yield Cause(text), partial(turned, partial(np.swapaxes, axis1=a, axis2=b))


def _substitutions(survey: Survey) -> Repairs:
    experiment = survey.experiment
    widespread = survey.errors.right.sum() <= WIDESPREAD * survey.errors.count
    inputs, outs = experiment.arguments.inputs, experiment.point.outs

    def input_as_out(x: str, y: str, a: Arguments) -> Array:
        return experiment.backward(a.with_out(y, a.inputs[x]))

    def out_as_input(x: str, y: str, a: Arguments) -> Array:
        return experiment.backward(a.with_input(x, a.outs[y]))

    def changed(x: str, move: Move, a: Arguments) -> Array:
        return experiment.backward(a.with_input(x, move(a.inputs[x])))

    floating = [name for name, array in inputs.items() if dtypes.is_floating(array.dtype)]
    for x in floating:
        for y in (name for name, out in outs.items() if _alike(out, inputs[x])):
            text = f"backward uses the output where it needs the input: it is right when handed {x} as {y}"
            yield Cause(text), partial(input_as_out, x, y)
            text = f"backward uses the input where it needs the output: it is right when handed {y} as {x}"
            yield Cause(text), partial(out_as_input, x, y)
    for x in floating:
        for words, move in rearrangements(inputs[x].shape):
            if widespread and not words.startswith("rolled"):
                text = f"backward reads {x} in the wrong order: it is right once that is {words}"
                yield Cause(text), partial(changed, x, move)


def _alike(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype
