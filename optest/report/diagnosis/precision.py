"""A gradient that differs from a wider backward's, or from another kernel's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.flat import Flat
from optest.checks.mismatch import Mismatch
from optest.checks.runner import copies
from optest.dtypes import Array
from optest.kernel import Arrays
from optest.numerics.sampling import Draws
from optest.report.diagnosis.bench import COTANGENT, widened
from optest.report.diagnosis.budget import Budget, Cause
from optest.report.diagnosis.errors import SHRINK
from optest.report.diagnosis.narrow import Twins, explain_narrow, free_inputs
from optest.report.diagnosis.patterns import Pattern
from optest.report.diagnosis.values import GRADIENT, described, first_pattern
from optest.results import Failure


def explain_precision(failure: Failure, mismatch: Mismatch, budget: Budget) -> tuple[Failure, Cause | None]:
    precision, w = mismatch.context
    narrow: Flat = precision.narrow
    wide: Flat = precision.wide
    name, subject = failure.tensor, narrow.runner.subject
    assert name
    dtype, inputs = narrow.inputs[name].dtype, {name: narrow.inputs[name], **narrow.inputs}
    failure, tensor = described(failure, mismatch, GRADIENT, dtype, inputs, {})
    budget.fit(narrow.x.size + narrow.y.size)
    labels = {out: "dout" if len(narrow.y.names) == 1 else f"dout({out})" for out in narrow.y.names}

    def arguments(w: Array) -> Arrays:
        return {**narrow.inputs, **{labels[out]: value for out, value in narrow.y.unpack(w).items()}}

    def run(flat: Flat, given: Arrays) -> Array:
        inputs = {n: given[n].astype((flat.inputs if flat is wide else given)[n].dtype) for n in flat.inputs}
        own = all(given[n] is narrow.inputs[n] for n in inputs)
        outs = copies(flat.origin.outs if own else budget.metered(flat.runner.forward)(copies(inputs)))
        douts = {
            n: given[labels[n]].astype(a.dtype) if n in labels else np.zeros_like(a) for n, a in outs.items()
        }
        return np.atleast_1d(
            widened(budget.metered(flat.runner.backward)(douts, outs, inputs, (name,))[name])
        )

    twins = Twins(
        dtype,
        wide.inputs[name].dtype,
        arguments(w),
        (*free_inputs(subject), *labels.values()),
        partial(run, narrow),
        partial(run, wide),
        tensor.errors,
        Draws(subject.seed + 1),
    )

    def lasts(pattern: Pattern) -> bool:
        """A sum that stalls looks like a factor, but only under the cotangent that stalled it."""
        fresh = arguments(narrow.origin.defined_part(COTANGENT * twins.draws.signed(w.size)))
        actual, truth, wrong = twins.narrow(fresh), twins.wide(fresh), tensor.errors.wrong
        left, error = (np.linalg.norm(v[wrong]) for v in (pattern.residual(actual, truth), actual - truth))
        return bool(error and left * SHRINK <= error)

    if wide.runner is not narrow.runner:  # another kernel, which says nothing of this one in a wider dtype
        return failure, first_pattern(tensor, lasts)
    failure, cause = explain_narrow(failure, twins)
    if cause:
        return failure, cause
    note = f"Look at what backward does differently in {dtype} and in {twins.wide_dtype}."
    return replace(failure, notes=(*failure.notes, note)), first_pattern(tensor, lasts)
