"""The output check: forward against the test's values, a reference, or its own wider run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from optest.checks.contract import forward_contract
from optest.checks.evidence import Mismatch, WrongOutput
from optest.checks.output_rounding import OutputRounding
from optest.checks.running import run_check
from optest.core import dtypes
from optest.core.allowances import Allowances
from optest.core.dtypes import Array, DType
from optest.core.errors import ContractError
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.options import OutputOptions
from optest.core.precision import FP64, Precision, narrowest, precision_of
from optest.core.result import Failed, Result, extended
from optest.core.runner import Runner
from optest.numerics.packing import Packing
from optest.numerics.rounding import Judge
from optest.numerics.streams import Stream

# What float64 leaves of thousands of terms of order 1 that cancel.
RESIDUE = 1e-12


def check_output(
    sample: Sample, kernel: Kernel, options: OutputOptions, references: Sequence[Kernel], has_peers: bool
) -> Result:
    """``has_peers`` says that other kernels are compared with this one, which checks its formula."""
    return run_check("output", sample, kernel, partial(_check, options, references, has_peers))


def _check(
    options: OutputOptions, references: Sequence[Kernel], has_peers: bool, runner: Runner, result: Result
) -> Result:
    stream, contract = Stream(runner.sample.seed), forward_contract(runner, keep=partial(_kept, options))
    outs = contract.first_call()
    result = contract.second_call(outs, stream, result)
    forward = _Forward(runner, options, outs, stream.of("output"))
    if outs and options.expected:
        result = forward.compare(options.expected, "outputs", result, given=True)
    for reference in references if outs else ():
        result = forward.compare(_reference_outputs(reference, runner), reference.name, result)
    if outs and not (options.expected or references):
        if forward.wide:
            result = forward.compare(forward.wide[1], f"{forward.wide[0].dtype} forward", result, own=True)
        unchecked = "the formula was not checked: give the test `outputs` or a `reference`"
        result = extended(result, weaknesses=[None if has_peers else unchecked])
    elif not result.outputs:
        return extended(result, weaknesses=["no output was compared"])
    if result.outputs and not any(outs[name].size for name in result.outputs):
        return extended(result, weaknesses=["the arrays are empty, so only the contract was checked"])
    return result


def _slot(name: str) -> str:
    return name.partition("[")[0]


def _kept(options: OutputOptions, outs: Arrays) -> Arrays:
    """A workspace that is not checked may hold anything."""
    return {name: out for name, out in outs.items() if options.skipped.isdisjoint((name, _slot(name)))}


def _reference_outputs(reference: Kernel, beside: Runner) -> Arrays:
    runner, inputs = Runner(reference, beside.sample, beside), beside.sample.inputs
    try:
        return runner.outputs(runner.widened(inputs, FP64) if runner.supports(FP64) else inputs)
    except ContractError as error:
        raise TypeError(f"{reference.name}: {error}") from None


@dataclass(frozen=True)
class _Forward:
    """A kernel's outputs, and the means to run it again."""

    runner: Runner
    options: OutputOptions
    outs: Arrays
    stream: Stream

    @cached_property
    def wide(self) -> tuple[Precision, Arrays] | None:
        """The outputs in the widest precision that runs, if that is wider than the test's."""
        return next(self.runner.wider(self.again), None)

    def again(self, inputs: Arrays) -> Arrays | None:
        outs = self.runner.attempt(inputs)
        return outs if outs is not None and Packing(self.outs, self.outs).fits(outs) else None

    def compare(
        self, expected: Arrays, source: str, result: Result, *, given: bool = False, own: bool = False
    ) -> Result:
        """``given`` says that the test computed ``expected`` itself, and ``own`` that this kernel did."""
        for name, values in _kept(self.options, expected).items():
            if name not in self.outs:
                if _slot(name) in self.outs or name in map(_slot, self.outs):
                    ours, theirs = ("a list", "one array")[:: -1 if _slot(name) in self.outs else 1]
                    raise TypeError(f"{_slot(name)} is {ours} in forward, but {theirs} in {source}")
                if given and not self.runner.kernel.autograd:
                    raise ContractError(f"forward returned no {name}, which the test expects", name)
                continue
            if self.outs[name].shape != values.shape:
                text = f"{name} has shape {self.outs[name].shape}, but {values.shape} is expected by {source}"
                raise ContractError(text, name)
            result = self._compare_one(name, values, source, extended(result, outputs=[name]), given, own)
        return extended(result, compared=[source])

    def _compare_one(
        self, name: str, expected: Array, source: str, result: Result, given: bool, own: bool
    ) -> Result:
        out, options, sample = self.outs[name], self.options, self.runner.sample
        whole = not (dtypes.is_floating(out.dtype) or dtypes.is_floating(expected.dtype))
        if whole and np.array_equal(out, expected):
            return result
        if expected.dtype.kind == "c" != out.dtype.kind:
            out = out.astype(dtypes.COMPLEX128)
        packing = Packing({name: out}, [name])
        inputs = sample.without_exact(sample.inputs)
        actual, truth = packing.pack({name: out}), packing.pack({name: expected})
        # The test's values are only as good as the dtypes that it computed them from and in.
        precision = narrowest(inputs, {name: out}, *([{name: expected}, sample.originals] if given else []))
        judge = Judge(actual, truth, packing, precision, Allowances())
        share = precision.output_error if dtypes.is_floating(out.dtype) else 0
        relative = (0 if whole else precision.eps) + (share if options.rtol is None else options.rtol)
        judge.tolerate(relative, share if options.atol is None else 0, options.atol or 0)
        # Where the truth is not finite, the output must be the same.
        odd = ~np.isfinite(truth) & (actual != truth)
        odd &= ~(np.isnan(truth) & np.isnan(actual) & (options.equal_nan or own))
        if given and dtypes.is_floating(expected.dtype):  # unless the test's own dtype overflowed
            largest = precision_of(expected.dtype).largest
            overflowed = odd & np.isinf(truth) & (actual * np.sign(truth) >= largest)
            odd &= ~overflowed if overflowed.any() and judge.allowances.use("overflow") else True
        entries, notes = np.flatnonzero(odd), []
        if judge.wrong().size:
            wide, outs = self.wide or (None, self.outs)
            moved = self.runner.widened(sample.inputs, wide) if wide else sample.inputs
            rounding = OutputRounding(judge, sample, self.again, moved, outs[name], self.stream)
            wrong, note, weakness = rounding.settle(expected.dtype if given else None)
            entries, notes = np.union1d(entries, wrong), [note]
            result = extended(result, weaknesses=[weakness])
        if whole and not entries.size and not judge.limit.any():  # integers beyond float64's reach
            entries = np.flatnonzero(out != expected)
            notes += [f"Exactly: got {out.flat[i]}, expected {expected.flat[i]}." for i in entries[:1]]
        if entries.size:
            mismatch = Mismatch.of(judge, entries)
            if np.isnan(mismatch.actual[mismatch.index]) and np.isnan(mismatch.expected[mismatch.index]):
                notes.append("NaN never equals NaN unless you pass equal_nan=True.")
            evidence = WrongOutput(mismatch, self.runner, self.outs, self.wide)
            failure = mismatch.failure("output", f"{name} is wrong", source, evidence)
            raise Failed(replace(failure, notes=tuple(filter(None, notes))))
        weaknesses = _narrowed(name, out.dtype, expected.dtype, inputs), _vacuous(name, judge, options)
        return extended(result, weaknesses=weaknesses, allowances=judge.allowances.used)


def _narrowed(name: str, out: DType, expected: DType, inputs: Arrays) -> str | None:
    others = [array.dtype for array in inputs.values() if dtypes.is_floating(array.dtype)]
    if not (others and dtypes.is_floating(out) and dtypes.is_floating(expected)):
        return None
    if precision_of(out) > max(map(precision_of, (expected, *others))):
        advice = f"if that is meant, give the expected values in {out} too"
        return f"{name} is {out}, narrower than the inputs, and was compared only to that precision; {advice}"
    return None


def _vacuous(name: str, judge: Judge, options: OutputOptions) -> str | None:
    if not (judge.size.any() and (judge.size <= judge.limit).all() and np.isfinite(judge.truth).all()):
        return None
    # The rounding residue of a result that is truly zero is rightly no better than zeros.
    if options.atol is None and judge.measured.any() and judge.size.max() < RESIDUE:
        return None
    return f"zeros would have passed for {name}, whose largest value is {judge.size.max():.2g}"
