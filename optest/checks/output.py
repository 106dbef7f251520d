"""The output check: forward against the test's values, a reference, or its own wider run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from optest.checks.accounting import EMPTY_ARRAYS, NARROWER_OUTPUT
from optest.checks.contract import forward_contract
from optest.checks.evaluation import Evaluation
from optest.checks.evidence import Mismatch, WrongSpecialValue
from optest.checks.given_values import despite_their_rounding, input_cast, rounded_inputs
from optest.checks.judgement import Basis, Judgement
from optest.checks.reference import widest_run
from optest.checks.running import loosened_if_needed, run_check
from optest.checks.tied_indices import tied_indices
from optest.core import dtypes
from optest.core.allowances import Allowances
from optest.core.dtypes import Array, DType, as_double, doubled
from optest.core.errors import ContractError
from optest.core.kernel import Arrays, Kernel, Sample, slot_of
from optest.core.options import OutputOptions
from optest.core.precision import FP64, Precision, narrowest, precision_of
from optest.core.result import Failed, Result, Tally, extended
from optest.core.runner import Runner
from optest.numerics.sizes import peak_index
from optest.numerics.streams import Stream
from optest.numerics.terms import Term, mixed_limit, mixed_slack


def check_output(
    sample: Sample, kernel: Kernel, options: OutputOptions, references: Sequence[Kernel], has_peers: bool
) -> Result:
    """``has_peers`` says that other kernels are compared with this one, which checks its formula."""
    body = partial(_check, options, references, has_peers)
    return run_check("output", sample, kernel, body, is_whole=options.needs_formula)


def _check(
    options: OutputOptions, references: Sequence[Kernel], has_peers: bool, runner: Runner, result: Result
) -> Result:
    stream, contract = Stream(runner.sample.seed), forward_contract(runner, keep=partial(_kept, options))
    runner.ahead(result, "the contract", "the outputs")
    outs = contract.first_call()
    result = contract.second_call(outs, stream, result)
    runner.ahead(result, "the outputs")
    run = Evaluation.of_outputs(runner, runner.sample.inputs, outs, outs)
    forward = Outputs(run, options, stream.of("output"))
    if outs and options.expected:
        result = forward.against_given(options.expected, result)
    for reference in references if outs else ():
        result = forward.against(widest_run(reference, runner), result)
    if outs and not (options.expected or references):
        if wide := run.widened:
            result = forward.against(wide, result)
        unchecked = "the formula was not checked: give the test `outputs` or a `reference`"
        result = extended(result, weaknesses=[unchecked] * (options.needs_formula and not has_peers))
        if has_peers:
            sizes = ((name, out.size, int(np.isfinite(out).sum())) for name, out in outs.items())
            result = extended(result, outputs=outs, tallies=[Tally(*counts) for counts in sizes])
    elif not result.outputs:
        return extended(result, weaknesses=["no output was compared"])
    if result.outputs and not any(outs[name].size for name in result.outputs):
        return extended(result, weaknesses=[EMPTY_ARRAYS])
    return result


def _require_room(name: str, dtype: DType, expected: Array, source: str) -> None:
    """A reference's indices and codes are exact, so rounding them to ``dtype`` is no excuse."""
    is_exact = expected.dtype.kind in "iu" or expected.dtype in dtypes.FLOAT8S
    if is_exact and dtypes.is_floating(dtype):
        values = doubled(expected)
        if not np.array_equal(doubled(values.astype(dtype)), values, equal_nan=True):
            theirs = f"the {expected.dtype} values of the {source.removeprefix('the ')}"
            raise ContractError(f"{name} has dtype {dtype}, which cannot hold {theirs}", name)


def _kept(options: OutputOptions, outs: Arrays) -> Arrays:
    """A workspace that is not checked may hold anything."""
    return {name: out for name, out in outs.items() if options.skipped.isdisjoint((name, slot_of(name)))}


@dataclass(frozen=True)
class Outputs:
    """A kernel's outputs, to be compared. The methods raise ``Failed``."""

    run: Evaluation
    options: OutputOptions
    stream: Stream
    loosened: tuple[float, float] = (0, 0)  # a relative and an absolute error that are allowed besides

    def against(self, wide: Evaluation, result: Result) -> Result:
        """``wide`` is a reference's widest run, or the kernel's own."""
        loosening = self.options.loosening
        return loosened_if_needed(
            loosening,
            lambda: self._against(wide, result),
            lambda: replace(self, loosened=loosening.amounts)._against(wide, result),
        )

    def _against(self, wide: Evaluation, result: Result) -> Result:
        is_own = wide.runner is self.run.runner
        source = f"{narrowest(wide.point.inputs).dtype} forward" if is_own else wide.runner.kernel.name
        names = self._matched(wide.values, source, required=False)
        for name in () if is_own else names:
            _require_room(name, self.run.values[name].dtype, wide.values[name], source)
        groups: dict[Precision, list[str]] = {}
        for name in names:  # one narrow output does not excuse the others
            groups.setdefault(self.run.only([name]).precision, []).append(name)
        for group in groups.values():
            theirs = wide.only(group)
            result = self._judged(theirs.values, theirs, "own" if is_own else "reference", source, result)
        weaknesses = (self._narrowed(name, wide.values[name], wide) for name in names if not is_own)
        return extended(result, outputs=names, compared=[source], weaknesses=weaknesses)

    def against_given(self, expected: Arrays, result: Result) -> Result:
        for name in self._matched(expected, "outputs", required=not self.run.runner.kernel.autograd):
            result = self._judged({name: expected[name]}, None, "given", "outputs", result)
            result = extended(result, outputs=[name], weaknesses=[self._narrowed(name, expected[name], None)])
        return extended(result, compared=["outputs"])

    def _matched(self, expected: Arrays, source: str, required: bool) -> list[str]:
        """The outputs that both sides have."""
        outs, names = self.run.values, []
        for name, values in _kept(self.options, expected).items():
            if name not in outs:
                if slot_of(name) in outs or name in map(slot_of, outs):
                    ours, theirs = ("a list", "one array")[:: -1 if slot_of(name) in outs else 1]
                    raise TypeError(f"{slot_of(name)} is {ours} in forward, but {theirs} in {source}")
                if required:
                    raise ContractError(f"forward returned no {name}, which the test expects", name)
            elif outs[name].shape != values.shape:
                text = f"{name} has shape {outs[name].shape}, but {values.shape} is expected by {source}"
                raise ContractError(text, name)
            else:
                names.append(name)
        return names

    def _judged(
        self, expected: Arrays, wide: Evaluation | None, basis: Basis, source: str, result: Result
    ) -> Result:
        subject, options, allowances = self.run.only(list(expected)), self.options, Allowances()
        for name in () if options.is_stable else expected:
            if (ties := tied_indices(self.run, name, expected[name])) and allowances.use("tied indices"):
                expected = expected | {name: subject.values[name]}
                result = extended(result, weaknesses=[ties.note])
        judgement = Judgement(
            subject,
            {name: as_double(values) for name, values in expected.items()},
            lambda: wide or subject.widened or subject,
            basis,
            source,
            self.stream,
            allowances,
            tuple(self._slack(subject, expected, basis)),
            partial(input_cast, subject) if basis == "given" else list,
            strict=options.atol is not None or options.rtol is not None,
            needs_resolution=basis == "reference",
        )
        try:
            result = judgement.check(result)
        except Failed as failed:
            if basis != "given":
                raise
            result = despite_their_rounding(judgement, failed, next(iter(expected.values())).dtype, result)
        for name, values in expected.items():
            self._require_exact(name, values, basis, source, allowances)
        return extended(result, allowances=allowances.used)

    def _slack(self, subject: Evaluation, expected: Arrays, basis: Basis) -> Iterator[Term]:
        options, sample = self.options, subject.runner.sample
        has_tolerance = options.atol is not None or options.rtol is not None
        if not (has_tolerance or basis == "given" or any(self.loosened)):
            return
        for name, values in expected.items():
            is_floating, truth = dtypes.is_floating(subject.values[name].dtype), as_double(values)
            # The test's values are only as good as the dtypes that it computed them from and in.
            theirs = narrowest({name: values}, rounded_inputs(sample, values)) if basis == "given" else FP64
            precision = max(theirs, subject.precision) if has_tolerance else theirs
            share = precision.output_error * is_floating
            relative = precision.eps * dtypes.is_floating(values.dtype)
            relative += share if options.rtol is None else options.rtol
            if has_tolerance:
                of_scale = share if options.atol is None else 0
                limit = mixed_limit(truth, relative, options.atol or 0, of_scale=of_scale)
                yield Term(None, "slack", {name: limit})
            elif basis == "given":
                yield Term("given values", "slack", {name: mixed_limit(truth, relative, of_scale=share)})
            if any(self.loosened):
                yield mixed_slack(None, {name: truth}, *self.loosened)

    def _require_exact(
        self, name: str, expected: Array, basis: Basis, source: str, allowances: Allowances
    ) -> None:
        """What no statistic covers: values that are not finite, and integers beyond float64's reach."""
        out, notes = self.run.values[name], []
        if dtypes.is_floating(expected.dtype) and np.isfinite(expected).all():
            return
        actual, truth = doubled(out), doubled(expected)
        odd = ~np.isfinite(truth) & (actual != truth)
        odd &= ~(np.isnan(truth) & np.isnan(actual) & (self.options.equal_nan or basis == "own"))
        if basis == "given" and expected.dtype in dtypes.FLOATS:  # unless the test's own dtype overflowed
            overflowed = (
                odd & np.isinf(truth) & (actual * np.sign(truth) >= precision_of(expected.dtype).largest)
            )
            odd &= ~overflowed if overflowed.any() and allowances.use("overflow") else True
        if out.dtype.kind in "iu" and expected.dtype.kind in "iu":
            odd = (out != expected) & (actual == truth)
            notes = [
                f"Exactly: got {out.flat[i]}, expected {expected.flat[i]}." for i in np.flatnonzero(odd)[:1]
            ]
        if not odd.any():
            return
        index = peak_index(odd)
        if np.isnan(actual[index]) and np.isnan(truth[index]):
            notes.append("NaN never equals NaN unless you pass equal_nan=True.")
        elif not np.isfinite(truth[index]) and basis == "reference":
            notes.append(
                f"The {source.removeprefix('the ')} is not finite here, and may be the one that is wrong."
            )
        mismatch = Mismatch(name, index, actual, truth, np.zeros(out.shape), np.asarray(odd))
        evidence = WrongSpecialValue(mismatch, self.run)
        raise Failed(
            replace(mismatch.failure("output", f"{name} is wrong", source, evidence), notes=tuple(notes))
        )

    def _narrowed(self, name: str, expected: Array, reference: Evaluation | None) -> str | None:
        run, out = self.run, self.run.values[name].dtype
        inputs = run.runner.sample.without_exact(run.point.inputs).values()
        others = [array.dtype for array in inputs if dtypes.is_floating(array.dtype)]
        if not (others and dtypes.is_floating(out) and dtypes.is_floating(expected.dtype)):
            return None
        declared = run.runner.kernel.precision or FP64
        due = max(declared, *map(precision_of, (expected.dtype, *others)))
        if out in dtypes.FLOAT8S or not precision_of(out) > due:
            return None
        if reference and (kernel := reference.runner.kernel).autograd:  # it may narrow this output too
            written = reference.on(kernel.recast(None, out)) if kernel.recast else reference
            if (outs := written.runner.attempt(run.point.inputs)) and outs[name].dtype == out:
                return None
        advice = f"make the reference return {out}" if reference else f"give the expected values in {out}"
        compared = f"{NARROWER_OUTPUT}, and was compared only to that precision"
        return f"{name} is {out}, {compared}; if that is meant, {advice} too"
