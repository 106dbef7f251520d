"""The output check: forward against the test's values, a reference, or its own wider run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from optest import dtypes
from optest.checks.contract import Broken, as_failure, forward_contract
from optest.checks.flat import coarsest
from optest.checks.mismatch import mismatch
from optest.checks.options import OutputOptions
from optest.checks.output_rounding import Rounding
from optest.checks.runner import Runner, copies
from optest.dtypes import FLOAT64, Array, DType
from optest.errors import ContractError
from optest.kernel import Arrays, Kernel, Subject
from optest.numerics.function import EPS32, EPS64
from optest.numerics.packing import Packing
from optest.numerics.rounding import Allowance, settle
from optest.numerics.sampling import Draws
from optest.results import Failure, Result

# Each is a share of the element and of the output's scale. In float32 they add up to 1e-5.
FLOAT64_SHARE, FLOAT32_SHARE, HALF_ROUNDINGS = 1e-10, 5e-6, 1.5
# What float64 leaves of thousands of terms of order 1 that cancel.
RESIDUE = 1e-12


def check_output(
    subject: Subject,
    kernel: Kernel,
    options: OutputOptions,
    expected: Arrays | None = None,
    references: Sequence[Kernel] = (),
    *,
    has_peers: bool = False,
) -> Result:
    """``has_peers`` says that other kernels are compared with this one, which checks its formula."""
    check, failure = _Check(Runner(kernel, subject), options), None
    with np.errstate(all="ignore"):
        try:
            check.run(expected, references, has_peers)
        except (Broken, ContractError) as error:
            failure = as_failure(error)
        finally:
            check.runner.finish()
    return Result(
        "output",
        subject.op,
        subject.dtype.name,
        kernel.name,
        outputs=tuple(dict.fromkeys(check.names)),
        compared=tuple(check.compared),
        dtypes=tuple(dtype.name for dtype in check.runner.ran),
        calls=check.runner.calls,
        weaknesses=() if failure else tuple(dict.fromkeys(check.weaknesses)),
        failure=failure,
    )


def _slot(name: str) -> str:
    return name.partition("[")[0]


@dataclass
class _Check:
    runner: Runner
    options: OutputOptions
    outs: Arrays = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    weaknesses: list[str] = field(default_factory=list)

    @cached_property
    def draws(self) -> Draws:
        return Draws(self.runner.subject.seed)

    def run(self, expected: Arrays | None, references: Sequence[Kernel], has_peers: bool) -> None:
        contract = forward_contract(self.runner, in_place=False)
        if self.options.skipped:  # a workspace that is not checked may hold anything
            forward = contract.call
            contract.call = lambda arguments, occasion: self._kept(forward(arguments, occasion))
        self.outs = contract.first_call()
        self.weaknesses += filter(None, [contract.second_call(self.outs, self.draws)])
        if not self.outs:
            self.weaknesses.append("no output was compared")
            return
        if expected:
            self._compare_all(expected, "outputs", given=True)
        for reference in references:
            self._compare_all(self._reference_run(reference), reference.name)
        if not (expected or references):
            if self.wide[0] is not None:
                self._compare_all(self.wide[2], f"{self.wide[0]} forward", own=True)
            if not has_peers:
                self.weaknesses.append(
                    "the formula was not checked: give the test `outputs` or a `reference`"
                )
        elif not self.names:
            self.weaknesses.append("no output was compared")
        if self.names and not any(self.outs[name].size for name in self.names):
            self.weaknesses.append("the arrays are empty, so only the contract was checked")

    @cached_property
    def wide(self) -> tuple[DType | None, Arrays, Arrays]:
        """The widest run that works: its precision (None if it is the test's own), inputs and outputs."""
        for precision, inputs in self.runner.wider_inputs():
            outs = self._try_forward(inputs)
            if outs is not None:
                self.runner.note_ran(precision)
                return precision, inputs, outs
        return None, self.runner.subject.inputs, self.outs

    def _kept(self, outs: Arrays) -> Arrays:
        skipped = self.options.skipped
        return {name: out for name, out in outs.items() if name not in skipped and _slot(name) not in skipped}

    def _try_forward(self, inputs: Arrays) -> Arrays | None:
        try:
            outs = copies(self.runner.forward(copies(inputs)))
        except Exception:  # another dtype, or outside the domain
            return None
        return outs if Packing(self.outs, self.outs).fits(outs) else None

    def _reference_run(self, reference: Kernel) -> Arrays:
        self.runner.finish()  # so that the reference draws the same random numbers
        runner = Runner(reference, self.runner.subject)
        inputs = runner.subject.inputs
        try:
            return runner.forward(
                copies(runner.widened(inputs, FLOAT64) if runner.supports(FLOAT64) else inputs)
            )
        except ContractError as error:
            raise TypeError(f"{reference.name}: {error}") from None

    def _compare_all(self, expected: Arrays, source: str, *, given: bool = False, own: bool = False) -> None:
        self.compared.append(source)
        for name, values in self._kept(expected).items():
            if name not in self.outs:
                if _slot(name) in self.outs or name in map(_slot, self.outs):
                    ours, theirs = ("a list", "one array")[:: -1 if _slot(name) in self.outs else 1]
                    raise TypeError(f"{_slot(name)} is {ours} in forward, but {theirs} in {source}")
                if given and not self.runner.kernel.autograd:
                    raise ContractError(f"forward returned no {name}, which the test expects", name)
                continue
            self.names.append(name)
            if self.outs[name].shape != values.shape:
                text = f"{name} has shape {self.outs[name].shape}, but {values.shape} is expected by {source}"
                raise ContractError(text, name)
            if failure := self._compare(name, values, source, given, self.options.equal_nan or own):
                raise Broken(failure)

    def _compare(
        self, name: str, expected: Array, source: str, given: bool, equal_nan: bool
    ) -> Failure | None:
        out, options, subject = self.outs[name], self.options, self.runner.subject
        whole = not (dtypes.is_floating(out.dtype) or dtypes.is_floating(expected.dtype))
        if whole and np.array_equal(out, expected):
            return None
        if expected.dtype.kind == "c" != out.dtype.kind:
            out = out.astype(dtypes.COMPLEX128)
        packing = Packing({name: out}, [name])
        actual, truth = packing.pack({name: out}), packing.pack({name: expected})
        inputs = {n: a for n, a in subject.inputs.items() if n not in subject.exact}
        # The test's values are only as good as the dtypes that it computed them from and in.
        eps = coarsest(inputs, {name: out}, *([{name: expected}, subject.originals] if given else []))
        share = HALF_ROUNDINGS * eps if eps > EPS32 else FLOAT32_SHARE if eps > EPS64 else FLOAT64_SHARE
        rounding = eps if dtypes.is_floating(out.dtype) or dtypes.is_floating(expected.dtype) else 0
        if not dtypes.is_floating(out.dtype):
            share = 0
        relative = rounding + (share if options.rtol is None else options.rtol)
        allowance = Allowance(
            truth, packing, relative, share if options.atol is None else 0, options.atol or 0
        )
        # Where the truth is not finite, the output must be the same.
        odd = ~np.isfinite(truth) & (actual != truth) & ~(np.isnan(truth) & np.isnan(actual) & equal_nan)
        if given and dtypes.is_floating(expected.dtype):  # unless the test's own dtype overflowed
            odd &= ~(np.isinf(truth) & (actual * np.sign(truth) >= dtypes.largest(expected.dtype)))
        entries, notes = np.flatnonzero(odd), []
        if allowance.beyond(actual).size:
            excuses = Rounding(subject, self._try_forward, *self.wide[1:], allowance, actual, eps, self.draws)
            stages = excuses.stages(expected.dtype if given else None)
            entries = np.union1d(entries, settle(allowance, actual, stages))
            notes += [excuses.note] if excuses.note else []
            self.weaknesses += [excuses.weakness] if excuses.weakness else []
        if whole and not entries.size and not allowance.limit.any():  # integers beyond float64's reach
            entries = np.flatnonzero(out != expected)
            notes += [f"Exactly: got {out.flat[i]}, expected {expected.flat[i]}." for i in entries[:1]]
        if entries.size:
            failure = mismatch("output", f"{name} is wrong", allowance, actual, entries, source, self)
            if failure.actual != failure.actual and failure.expected != failure.expected:
                notes.append("NaN never equals NaN unless you pass equal_nan=True.")
            return replace(failure, notes=tuple(notes))
        if self._is_narrowed(out.dtype, expected.dtype, inputs):
            self.weaknesses.append(
                f"{name} is {out.dtype}, narrower than the inputs, and was compared only to that precision; "
                f"if that is meant, give the expected values in {out.dtype} too"
            )
        blind = allowance.size.any() and (allowance.size <= allowance.limit).all()
        if blind and np.isfinite(truth).all() and not self._is_rounding(allowance):
            self.weaknesses.append(
                f"zeros would have passed for {name}, whose largest value is {allowance.size.max():.2g}"
            )
        return None

    @staticmethod
    def _is_narrowed(out: DType, expected: DType, inputs: Arrays) -> bool:
        given = [array.dtype for array in inputs.values() if dtypes.is_floating(array.dtype)]
        if not (given and dtypes.is_floating(out) and dtypes.is_floating(expected)):
            return False
        return dtypes.eps(out) > max(map(dtypes.eps, (expected, *given)))

    def _is_rounding(self, allowance: Allowance) -> bool:
        """Whether the values are the rounding residue of a result that is truly zero."""
        return self.options.atol is None and bool(allowance.measured.any()) and allowance.size.max() < RESIDUE
