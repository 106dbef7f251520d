"""The contract: arguments are left alone, and a second call agrees, on strided arrays too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from optest.checks.evidence import Mismatch
from optest.checks.flat import jittered_inputs
from optest.checks.given_values import mixed_limit
from optest.core import dtypes
from optest.core.allowances import Allowances
from optest.core.dtypes import Array, doubled
from optest.core.errors import ContractError, unknown
from optest.core.kernel import Arrays, Direction, InPlace, copies
from optest.core.precision import FP32, TF32, Precision, arithmetic_of, float8_only, precision_of
from optest.core.result import Failed, Failure, Result, extended
from optest.core.runner import Runner
from optest.numerics.judge import Judge, Term, apply, settle
from optest.numerics.layouts import same_bits, strided, within
from optest.numerics.sizes import rms, typical
from optest.numerics.streams import Stream

# A sum in another order moves by up to this many roundings of its terms (empirical).
REORDERING = 64
# Jittered calls that measure how far rounding can move a result, and their distance in eps.
JITTERS, NEARBY = 4, 2
# After a sum in another order, up to this share of 8-bit codes may land on their neighbours.
NEIGHBOURS = 0.01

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
    groups: Sequence[str]  # "dout", "out", or "" for the inputs
    in_place: InPlace  # besides what the kernel declares
    returned: Arrays = field(default_factory=dict)  # all of forward's outputs, covered or not

    def first_call(self) -> Arrays:
        handed = [copies(group) for group in self.arguments]
        result = self.call([dict(group) for group in handed], "")
        for group, ours, theirs in zip(self.groups, self.arguments, handed, strict=True):
            for name, array in ours.items():
                if not (self._may_overwrite(group or name) or same_bits(array, theirs[name])):
                    raise Failed(self._overwritten(group, name, array, theirs[name]))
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
            hint = "Honour the strides, or make the arguments contiguous inside the kernel."
            raise Failed(replace(failure, cause=cause, notes=(hint,)))
        return extended(result, allowances=allowances.used)

    def _may_overwrite(self, name: str) -> bool:
        declared = self.in_place, self.runner.kernel.in_place
        return any(name in names if isinstance(names, frozenset) else names for names in declared)

    def _overwritten(self, group: str, name: str, before: Array, after: Array) -> Failure:
        what = f"{group} ({name})" if group else name
        failure = Failure(
            "contract",
            f"{self.direction} modified its argument {what}",
            name,
            source="before the call",
            cause=f"{self.direction} writes into {what}, which the caller still needs",
            notes=(
                f"Write to a new array. Only if its callers expect this, declare in_place={[group or name]}.",
            ),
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
        differing = [name for name in first if not _agree(first[name], second[name])]
        precision, judges = self._precision(first), {}
        for name in differing:
            truth, dtype = doubled(first[name]), first[name].dtype
            judges[name] = judge = Judge(doubled(second[name]), truth, dtype, precision, 0, allowances)
            if not judge.codes:
                reordering = REORDERING * min(precision, FP32).eps * self._natural(truth.size)
                limit = mixed_limit(truth, precision.repeat_error, precision.repeat_error, reordering)
                apply(judges, Term(None, "slack", {name: limit}), allowances)
        findings = settle(judges, self._conditioning(judges, precision, stream), allowances)
        for name, finding in findings.items():
            summary = f"{what.format(name=name)} {text}"
            return Mismatch.of(name, judges[name], finding).failure("contract", summary, "first call")
        return None

    def _precision(self, results: Arrays) -> Precision:
        """Unless told, a framework's float32 kernel may use TF32, which magnifies a sum's other order."""
        kernel, groups = self.runner.kernel, (results, *self.arguments)
        precision = float8_only(*groups) or arithmetic_of(*groups)
        if kernel.precision:
            return max(precision, kernel.precision)
        return TF32 if precision is FP32 and kernel.has_tensor_cores else precision

    def _natural(self, count: int) -> float:
        """How large the terms of a result may be, judging by the first group of arguments."""
        given = [a for a in self.arguments[0].values() if dtypes.is_floating(a.dtype)]
        total = sum(rms(np.abs(a).astype(np.float64).reshape(-1)) * a.size**0.5 for a in given)
        return float(total / max(count, 1) ** 0.5)

    def _conditioning(
        self, judges: dict[str, Judge], precision: Precision, stream: Stream | None
    ) -> Iterator[Term]:
        is_rounded = any(dtypes.is_floating(array.dtype) for array in self.runner.sample.inputs.values())
        for name, judge in judges.items():
            is_quantised = (
                is_rounded and judge.codes and judge.dtype.itemsize == 1 and judge.dtype != dtypes.BOOL
            )
            if is_quantised and np.count_nonzero(judge.error) <= NEIGHBOURS * judge.size.size:
                yield Term("crossed jump", "slack", {name: judge.step if judge.stored else 1})
        for salt in (stream.salt() for _ in range(JITTERS) if stream):
            level, exact = NEARBY * precision.eps, self.runner.sample.exact
            try:
                moved = self.call([jittered_inputs(g, exact, (), level, salt) for g in self.arguments], "")
                changes = {name: doubled(moved[name]) - judge.truth for name, judge in judges.items()}
            except Exception:  # outside the kernel's domain, which shows nothing
                continue
            yield Term("conditioning", "sample", changes)


def _agree(a: Array, b: Array) -> bool:
    """A quick test that passes what a sum in another order usually gives."""
    if same_bits(a, b):
        return True
    if a.dtype not in (dtypes.FLOAT64, dtypes.FLOAT32):
        return False
    return within(a, b, REORDERING * precision_of(a.dtype).eps * typical(a.reshape(-1)))


def forward_contract(
    runner: Runner, in_place: InPlace = False, keep: Callable[[Arrays], Arrays] = dict
) -> Contract:
    """``keep`` picks the outputs that the contract covers."""
    inputs, returned = runner.sample.inputs, Arrays()
    for names in (in_place, runner.kernel.in_place):
        for name in sorted(names - {*inputs, "dout", "out"}) if isinstance(names, frozenset) else ():
            raise ValueError(unknown("argument", name, [*inputs, "dout", "out"], "in in_place"))

    def call(arguments: Sequence[Arrays], occasion: str) -> Arrays:
        outs = runner.forward(arguments[0], occasion)
        kept = keep(outs)
        if not returned:
            returned.update({name: out if name in kept else out.copy() for name, out in outs.items()})
        return kept

    return Contract(runner, "forward", call, [inputs], [""], in_place, returned)


def backward_contract(
    runner: Runner, douts: Arrays, outs: Arrays, checked: tuple[str, ...], in_place: InPlace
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

    return Contract(runner, "backward", call, [douts, outs, inputs], ["dout", "out", ""], in_place)
