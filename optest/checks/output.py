"""The output check: forward against the test's values, a reference, or its own wider run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from optest import dtypes
from optest.checks.contract import Broken, as_failure, forward_contract
from optest.checks.flat import coarsest, shake_inputs
from optest.checks.mismatch import mismatch
from optest.checks.options import OutputOptions
from optest.checks.runner import Runner, copies
from optest.dtypes import FLOAT64, Array, DType
from optest.errors import ContractError
from optest.kernel import Arrays, Kernel, Subject
from optest.numerics.function import EPS32, EPS64
from optest.numerics.packing import Packing
from optest.numerics.rounding import Allowance, rms, settle
from optest.numerics.sampling import Draws, finite
from optest.results import Failure, Result

# Each is a share of the element and of the output's scale. In float32 they add up to 1e-5.
FLOAT64_SHARE, FLOAT32_SHARE, HALF_ROUNDINGS = 1e-10, 5e-6, 1.5
# A test's own 16-bit arithmetic is excused up to this share.
SLOPPIEST_EXPECTED = 0.1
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
        entries = np.union1d(
            np.flatnonzero(odd),
            settle(allowance, actual, self._stages(allowance, actual, eps, expected if given else None)),
        )
        if whole and not entries.size and not allowance.limit.any():  # integers beyond float64's reach
            entries = np.flatnonzero(out != expected)
        if entries.size:
            failure = mismatch("output", f"{name} is wrong", allowance, actual, entries, source, self)
            both_nan = failure.actual != failure.actual and failure.expected != failure.expected
            return replace(
                failure, notes=("NaN never equals NaN unless you pass equal_nan=True.",) * both_nan
            )
        blind = allowance.size.any() and (allowance.size <= allowance.limit).all()
        if blind and np.isfinite(truth).all() and not self._is_rounding(allowance):
            self.weaknesses.append(
                f"zeros would have passed for {name}, whose largest value is {allowance.size.max():.2g}"
            )
        return None

    def _is_rounding(self, allowance: Allowance) -> bool:
        """Whether the values are the rounding residue of a result that is truly zero."""
        return self.options.atol is None and bool(allowance.measured.any()) and allowance.size.max() < RESIDUE

    def _stages(
        self, allowance: Allowance, actual: Array, eps: float, given: Array | None
    ) -> Iterator[Callable[[], None]]:
        packing, subject = allowance.packing, self.runner.subject
        name = packing.names[0]
        _, inputs, outs = self.wide
        base, base_eps = (
            packing.pack(outs),
            coarsest({n: a for n, a in inputs.items() if n not in subject.exact}, {name: outs[name]}),
        )

        def run(arrays: Arrays) -> Array:
            found = self._try_forward(arrays)
            return np.full_like(base, np.nan) if found is None else packing.pack(found)

        def shaken(level: float, salt: int) -> Array:
            return run(shake_inputs(inputs, subject.exact, (), level, salt))

        def cast() -> None:
            originals = {
                n: subject.originals[n].astype(a.dtype) if n in subject.originals else a
                for n, a in inputs.items()
            }
            allowance.plain += finite(np.abs(run(originals) - base))

        sizes = [a.size for a in inputs.values() if dtypes.is_floating(a.dtype)]
        terms = max(max(sizes, default=1) / max(base.size, 1), 1)
        values = [
            rms(np.abs(a).astype(FLOAT64).reshape(-1)) for a in inputs.values() if dtypes.is_floating(a.dtype)
        ]
        natural = [max(allowance.rms[0], min(max(values, default=0), 1) * terms**0.5 * (eps <= EPS32))]

        def sloppy() -> None:
            # Forward matches its own wide run, so what is left is the test's 16-bit arithmetic.
            if (np.abs(actual - base) <= allowance.limit).all():
                share = min(eps * (2 + terms**0.5 / 2), SLOPPIEST_EXPECTED)
                allowance.widen(share * (allowance.size + allowance.rms[0]) + 4 * eps * allowance.sensitivity)

        if given is not None and subject.originals:
            yield cast
        if dtypes.is_floating(packing.dtypes[0]):
            yield from [lambda: allowance.measure(shaken, base, eps, base_eps, natural, self.draws)] * 4
            if given is not None and dtypes.is_half(given.dtype):
                yield sloppy
