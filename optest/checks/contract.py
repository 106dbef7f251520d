"""The contract: arguments are left alone, and a second call agrees, on strided arrays too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from optest.checks.evidence import Mismatch
from optest.checks.flat import jittered_inputs
from optest.core import dtypes
from optest.core.allowances import Allowances
from optest.core.dtypes import Array
from optest.core.errors import ContractError
from optest.core.kernel import Arrays, Direction, copies
from optest.core.precision import FP32, narrowest, precision_of
from optest.core.result import Failed, Failure, Result, extended
from optest.core.runner import Runner
from optest.numerics.layouts import same_bits, strided, within
from optest.numerics.packing import Packing
from optest.numerics.rounding import JITTERS, Judge
from optest.numerics.sizes import rms, typical
from optest.numerics.streams import Stream

# A sum in another order moves by up to this many roundings of its terms (empirical).
REORDERING = 64

_UNSTEADY = {
    "forward": "Forward keeps state, reads uninitialised memory, or draws from a generator of its own. "
    "The global generators are restored before each call; give any other a fixed seed.",
    "backward": "Backward keeps state between calls (a buffer that is never cleared?) "
    "or reads uninitialised memory.",
}


@dataclass(frozen=True)
class Contract:
    """One kernel call's contract. ``arguments`` are ours; the kernel gets copies."""

    runner: Runner
    direction: Direction
    call: Callable[[Sequence[Arrays], str], Arrays]
    arguments: Sequence[Arrays]
    labels: Sequence[str]  # how to name an array of each group of arguments
    in_place: bool

    def first_call(self) -> Arrays:
        handed = [copies(group) for group in self.arguments]
        result = self.call([dict(group) for group in handed], "")
        for label, ours, theirs in zip(self.labels, self.arguments, handed, strict=True):
            for name, array in ours.items():
                if not (self.in_place or self.runner.kernel.in_place or same_bits(array, theirs[name])):
                    raise Failed(self._overwritten(label.format(name), name, array, theirs[name]))
        return copies(result)

    def second_call(self, first: Arrays, stream: Stream, result: Result) -> Result:
        """Compare another call with the first. A kernel that refuses strided arrays makes ``result`` weak."""
        kernel, other = self.runner.kernel, None
        if not kernel.contiguous:
            try:
                views = [{name: strided(array) for name, array in group.items()} for group in self.arguments]
                other = self.call(views, "on strided arrays")
            except ContractError:
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
                advice = "if it must, declare contiguous=True"
                text = f"{self.direction} refused strided arrays ({reason}); {advice}"
                result = result if kernel.autograd else extended(result, weaknesses=[text])
        # One strided call that agrees has shown both things.
        if other is not None and not self._difference(first, other, "", Allowances()):
            return result
        other, allowances = other and copies(other), Allowances()
        again = self.call([copies(group) for group in self.arguments], "a second time")
        text = "changed between two calls with the same arguments"
        if failure := self._difference(first, again, text, allowances):
            raise Failed(replace(failure, notes=(_UNSTEADY[self.direction],)))
        jitters = stream.of("contract") if all(same_bits(first[n], again[n]) for n in first) else None
        text = "changed when the same values came as strided arrays"
        if other is not None and (failure := self._difference(first, other, text, allowances, jitters)):
            cause = f"{self.direction} agrees on contiguous arrays twice, and differs only on strided ones"
            hint = "Honour the strides, or register the op with contiguous=True."
            raise Failed(replace(failure, cause=cause, notes=(hint,)))
        return extended(result, allowances=allowances.used)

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

    def _difference(
        self, first: Arrays, second: Arrays, text: str, allowances: Allowances, stream: Stream | None = None
    ) -> Failure | None:
        """With ``stream``, the kernel is known to repeat itself, so its conditioning can be measured."""
        what = "{name}" if self.direction == "forward" else "the gradient of {name}"
        for name, array in first.items():
            if name not in second or (array.shape, array.dtype) != (second[name].shape, second[name].dtype):
                return Failure("contract", f"the shape or dtype of {what.format(name=name)} {text}", name)
        packing = Packing(first, [name for name in first if not _agree(first[name], second[name])])
        if not packing.names:
            return None
        truth, natural = packing.pack(first), self._natural(packing)
        precision = narrowest(first, *self.arguments)
        judge = Judge(packing.pack(second), truth, packing, precision, allowances)
        reordering = [REORDERING * min(precision, FP32).eps * size for size in natural]
        judge.tolerate(precision.repeat_error, precision.repeat_error, reordering)
        for part, dtype in zip(packing.parts, packing.dtypes, strict=True):
            judge.plain[part] *= dtypes.is_floating(dtype)
        measure = partial(judge.conditioning, partial(self._jittered, packing), truth, precision, natural)
        entries = judge.settle(measure(stream.salt()) for _ in range(JITTERS) if stream)
        if not entries.size:
            return None
        return Mismatch.of(judge, entries).failure("contract", f"{what} {text}", "first call")

    def _natural(self, packing: Packing) -> list[float]:
        """How large the terms of each result may be, judging by the first group of arguments."""
        given = [a for a in self.arguments[0].values() if dtypes.is_floating(a.dtype)]
        total = sum(rms(np.abs(a).astype(np.float64).reshape(-1)) * a.size**0.5 for a in given)
        return [total / max(part.stop - part.start, 1) ** 0.5 for part in packing.parts]

    def _jittered(self, packing: Packing, level: float, salt: int) -> Array:
        arguments = [jittered_inputs(g, self.runner.sample.exact, (), level, salt) for g in self.arguments]
        try:
            return packing.pack(self.call(arguments, ""))
        except Exception:  # outside the kernel's domain, which shows nothing
            return np.full(packing.size, np.nan)


def _agree(a: Array, b: Array) -> bool:
    """A quick test that passes what a sum in another order usually gives."""
    if same_bits(a, b):
        return True
    if a.dtype not in (dtypes.FLOAT64, dtypes.FLOAT32):
        return False
    return within(a, b, REORDERING * precision_of(a.dtype).eps * typical(a.reshape(-1)))


def forward_contract(
    runner: Runner, in_place: bool = False, keep: Callable[[Arrays], Arrays] = dict
) -> Contract:
    """``keep`` picks the outputs that the contract covers."""

    def call(arguments: Sequence[Arrays], occasion: str) -> Arrays:
        return keep(runner.forward(arguments[0], occasion))

    return Contract(runner, "forward", call, [runner.sample.inputs], ["{}"], in_place)


def backward_contract(
    runner: Runner, douts: Arrays, outs: Arrays, checked: tuple[str, ...], in_place: bool
) -> Contract:
    inputs = runner.sample.inputs

    def call(arguments: Sequence[Arrays], occasion: str) -> Arrays:
        gradients = runner.backward(arguments[0], arguments[1], arguments[2], checked, occasion)
        for name, gradient in gradients.items():
            if gradient.dtype != inputs[name].dtype:
                due = inputs[name].dtype
                text = f"the gradient of {name} has dtype {gradient.dtype}, but {name} has dtype {due}"
                raise ContractError(text, name, gradient)
        return gradients

    labels = ["dout ({})", "out ({})", "{}"]
    return Contract(runner, "backward", call, [douts, outs, inputs], labels, in_place)
