"""The contract: arguments are left alone, and a second call agrees, on strided arrays too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from optest import dtypes
from optest.checks.flat import coarsest, shake_inputs
from optest.checks.mismatch import mismatch
from optest.checks.runner import Runner, copies
from optest.dtypes import Array
from optest.errors import ContractError
from optest.kernel import Arrays
from optest.numerics.function import EPS32, EPS64
from optest.numerics.layouts import same_bits, strided, within
from optest.numerics.packing import Packing
from optest.numerics.rounding import Allowance, rms
from optest.numerics.sampling import Draws, typical
from optest.results import Failure


class Broken(Exception):
    """Ends a check early with its failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def as_failure(error: Broken | ContractError) -> Failure:
    if isinstance(error, Broken):
        return error.failure
    return Failure("contract", str(error), error.tensor, evidence=error)


@dataclass
class Contract:
    """One kernel call's contract. ``arguments`` are ours; the kernel gets copies."""

    runner: Runner
    direction: str  # "forward" or "backward"
    call: Callable[[Sequence[Arrays], str], Arrays]
    arguments: Sequence[Arrays]
    labels: Sequence[str]  # how to name an array of each group of arguments
    in_place: bool

    def first_call(self) -> Arrays:
        handed = [copies(group) for group in self.arguments]
        result = self.call([dict(group) for group in handed], "")
        for label, ours, theirs in zip(self.labels, self.arguments, handed, strict=True):
            for name, array in ours.items():
                if not (self.in_place or same_bits(array, theirs[name])):
                    raise Broken(self._overwritten(label.format(name), name, array, theirs[name]))
        return copies(result)

    def second_call(self, first: Arrays, draws: Draws) -> str | None:
        """Compare another call with the first. Returns a weakness, if strided arrays were refused."""
        kernel, refusal, other = self.runner.kernel, None, None
        if not kernel.contiguous:
            try:
                views = [{name: strided(array) for name, array in group.items()} for group in self.arguments]
                other = self.call(views, "on strided arrays")
            except ContractError:
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
                refusal = (
                    f"{self.direction} refused strided arrays ({reason}); if it must, declare contiguous=True"
                )
        # One strided call that agrees has shown both things.
        if other is None or self._difference(first, other, "", None):
            self._tell_apart(first, other and copies(other), draws)
        return None if kernel.autograd else refusal

    def _tell_apart(self, first: Arrays, on_strided: Arrays | None, draws: Draws) -> None:
        again = self.call([copies(group) for group in self.arguments], "a second time")
        if failure := self._difference(
            first, again, "changed between two calls with the same arguments", None
        ):
            raise Broken(replace(failure, notes=(_UNSTEADY[self.direction],)))
        if on_strided is None:
            return
        steady = all(same_bits(first[name], again[name]) for name in first)
        text = "changed when the same values came as strided arrays"
        if failure := self._difference(first, on_strided, text, draws if steady else None):
            cause = f"{self.direction} agrees on contiguous arrays twice, and differs only on strided ones"
            hint = "Honour the strides, or register the op with contiguous=True."
            raise Broken(replace(failure, cause=cause, notes=(hint,)))

    def _overwritten(self, what: str, name: str, before: Array, after: Array) -> Failure:
        failure = Failure(
            "contract",
            f"{self.direction} modified its argument {what}",
            name,
            source="before the call",
            cause=f"{self.direction} writes into {what}, which the caller still needs",
            notes=("Write to a new array, or declare in_place=True.",),
        )
        if before.shape != after.shape:
            return failure
        changed = ~((before == after) | ((before != before) & (after != after)))
        index = tuple(int(i) for i in np.unravel_index(np.argmax(changed), changed.shape))
        extent = f"{int(changed.sum()):,} of {changed.size:,} elements"
        return replace(
            failure, index=index, actual=after[index].item(), expected=before[index].item(), extent=extent
        )

    def _difference(self, first: Arrays, second: Arrays, text: str, draws: Draws | None) -> Failure | None:
        """With ``draws``, the kernel is known to be steady, so its sensitivity can be measured."""
        subject = "{name}" if self.direction == "forward" else "the gradient of {name}"
        for name, array in first.items():
            if name not in second or (array.shape, array.dtype) != (second[name].shape, second[name].dtype):
                return Failure("contract", f"the shape or dtype of {subject.format(name=name)} {text}", name)
        packing = Packing(first, [name for name in first if not _agree(first[name], second[name])])
        if not packing.names:
            return None
        truth, actual = packing.pack(first), packing.pack(second)
        eps = coarsest(first, *self.arguments)
        # Sums in another order: far more than one rounding, far less than any stale or misread value.
        share = 8 * eps if eps > EPS32 else 2.0**-12 if eps > EPS64 else 2.0**-18
        allowance = Allowance(truth, packing, share, share)
        natural = self._natural(packing)
        for part, dtype, usual in zip(packing.parts, packing.dtypes, natural, strict=True):
            if dtypes.is_floating(dtype):
                allowance.plain[part] += 64 * min(eps, EPS32) * usual
            else:
                allowance.plain[part] = 0
        for _ in range(4 if draws else 0):
            if draws and allowance.beyond(actual).size:
                allowance.measure(
                    lambda level, salt: self._shaken(packing, level, salt), truth, eps, eps, natural, draws
                )
        entries = allowance.beyond(actual)
        if not entries.size:
            return None
        return mismatch("contract", f"{subject} {text}", allowance, actual, entries, "first call")

    def _natural(self, packing: Packing) -> list[float]:
        """How large the terms of each result may be, judging by the first group of arguments."""
        given = [a for a in self.arguments[0].values() if dtypes.is_floating(a.dtype)]
        total = sum(rms(np.abs(a).astype(np.float64).reshape(-1)) * a.size**0.5 for a in given)
        return [total / max(part.stop - part.start, 1) ** 0.5 for part in packing.parts]

    def _shaken(self, packing: Packing, level: float, salt: int) -> Array:
        exact = self.runner.subject.exact
        try:
            return packing.pack(
                self.call([shake_inputs(g, exact, (), level, salt) for g in self.arguments], "")
            )
        except Exception:  # outside the kernel's domain, which shows nothing
            return np.full(packing.size, np.nan)


def _agree(a: Array, b: Array) -> bool:
    """A quick test that passes what a sum in another order usually gives."""
    if same_bits(a, b):
        return True
    is_full = a.dtype in (dtypes.FLOAT64, dtypes.FLOAT32)
    return is_full and within(a, b, 64 * dtypes.eps(a.dtype) * typical(a.reshape(-1)))


_UNSTEADY = {
    "forward": "Forward keeps state, reads uninitialised memory, or draws from a generator of its own. "
    "The global generators are restored before each call; give any other a fixed seed.",
    "backward": "Backward keeps state between calls (a buffer that is never cleared?) "
    "or reads uninitialised memory.",
}


def forward_contract(runner: Runner, in_place: bool) -> Contract:
    def call(arguments: Sequence[Arrays], occasion: str) -> Arrays:
        return runner.forward(arguments[0], occasion)

    return Contract(
        runner, "forward", call, [runner.subject.inputs], ["{}"], in_place or runner.kernel.in_place
    )


def backward_contract(
    runner: Runner, douts: Arrays, outs: Arrays, checked: tuple[str, ...], in_place: bool
) -> Contract:
    inputs = runner.subject.inputs

    def call(arguments: Sequence[Arrays], occasion: str) -> Arrays:
        gradients = runner.backward(arguments[0], arguments[1], arguments[2], checked, occasion)
        for name, gradient in gradients.items():
            if gradient.dtype != inputs[name].dtype:
                due = inputs[name].dtype
                text = f"the gradient of {name} has dtype {gradient.dtype}, but {name} has dtype {due}"
                raise ContractError(text, name, gradient)
        return gradients

    labels = ["dout ({})", "out ({})", "{}"]
    return Contract(
        runner, "backward", call, [douts, outs, inputs], labels, in_place or runner.kernel.in_place
    )
