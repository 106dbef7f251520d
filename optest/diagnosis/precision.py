"""A gradient that differs from a wider backward's, or from another kernel's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.evidence import WrongPrecision
from optest.checks.flat import Flat
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays, copies
from optest.core.result import Failure
from optest.diagnosis.cause import explained
from optest.diagnosis.errors import REDUCTION
from optest.diagnosis.low_precision import TwoPrecisions, explain_low_precision, free_inputs
from optest.diagnosis.values import GRADIENT, Residual, described
from optest.numerics.streams import Stream


def explain_precision(failure: Failure, evidence: WrongPrecision) -> Failure:
    narrow, wide, cotangent, mismatch = evidence.narrow, evidence.wide, evidence.cotangent, evidence.mismatch
    name, sample = mismatch.name, narrow.runner.sample
    dtype, inputs = narrow.inputs[name].dtype, {name: narrow.inputs[name], **narrow.inputs}
    failure, tensor = described(failure, mismatch, GRADIENT, dtype, inputs, {})
    labels = {out: "dout" if len(narrow.y.names) == 1 else f"dout({out})" for out in narrow.y.names}

    def arguments(cotangent: Array) -> Arrays:
        return {**narrow.inputs, **{labels[out]: value for out, value in narrow.y.unpack(cotangent).items()}}

    def run(flat: Flat, given: Arrays) -> Array:
        inputs = {n: given[n].astype((flat.inputs if flat is wide else given)[n].dtype) for n in flat.inputs}
        own = all(given[n] is narrow.inputs[n] for n in inputs)
        outs = copies(flat.origin.outs) if own else flat.runner.outputs(inputs)
        douts = {n: np.zeros_like(out) for n, out in outs.items()}
        douts |= {n: given[label].astype(outs[n].dtype) for n, label in labels.items()}
        return np.atleast_1d(doubled(flat.runner.backward(douts, outs, inputs, (name,))[name]))

    both = TwoPrecisions(
        dtype,
        wide.inputs[name].dtype,
        arguments(cotangent),
        (*free_inputs(sample), *labels.values()),
        partial(run, narrow),
        partial(run, wide),
        tensor.errors,
        Stream(sample.seed).of("diagnosis"),
    )

    def lasts(residual: Residual) -> bool:
        """A sum that stalls looks like a factor, but only under the cotangent that stalled it."""
        fresh = arguments(narrow.origin.defined_part(narrow.drawn_cotangent(both.stream)))
        actual, truth, wrong = both.narrow(fresh), both.wide(fresh), tensor.errors.wrong
        left, error = (np.linalg.norm(v[wrong]) for v in (residual(actual, truth), actual - truth))
        return bool(error and left * REDUCTION <= error)

    if wide.runner is not narrow.runner:  # another kernel, which says nothing of this one in a wider dtype
        return explained(failure, tensor.cause(lasts))
    if (found := explain_low_precision(failure, both)).cause:
        return found
    note = f"Look at what backward does differently in {dtype} and in {both.wide_dtype}."
    return explained(replace(failure, notes=(*failure.notes, note)), tensor.cause(lasts))
