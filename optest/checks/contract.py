"""The contract: arguments and the memory round them are left alone, and a second call agrees, in another
layout and between other guards too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from optest.checks.cuts import weighing
from optest.checks.evidence import Mismatch
from optest.checks.flat import jittered_inputs
from optest.core import dtypes
from optest.core.allowances import Allowances
from optest.core.budget import OutOfCalls
from optest.core.dtypes import Array, doubled
from optest.core.errors import ContractError, unknown
from optest.core.fatal import describe, is_fatal
from optest.core.kernel import Arrays, Direction, InPlace, copies, grad_name, refused_layouts, tensor_words
from optest.core.memory import Layouts, MemoryLayout
from optest.core.precision import FP32, TF32, Precision, arithmetic_of, float8_only, precision_of
from optest.core.result import Failed, Failure, Result, extended
from optest.core.runner import Runner
from optest.numerics.guards import Poison, all_guarded, breach, guarded
from optest.numerics.judge import Judge
from optest.numerics.layouts import other_layout, same_bits, within
from optest.numerics.sizes import peak_index, rms, typical
from optest.numerics.streams import Stream
from optest.numerics.terms import Term, apply, mixed_limit, settle

# Forward and backward, and each of them again for the contract.
ALL_CALLS = 4
# A sum in another order moves by up to this many roundings of its terms (empirical).
REORDERING = 64
# Jittered calls that measure how far rounding can move a result, and their distance in eps.
JITTERS, NEARBY = 4, 2
# After a sum in another order, up to this share of 8-bit codes may land on their neighbours.
NEIGHBOURS = 0.01

_CHANGED = "changed between two calls with the same arguments"
_HONOUR_STRIDES = "Honour the strides, or make the arguments contiguous inside the kernel."
_IN_BOUNDS = "Check the loop's limits, and the mask of its last block."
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
    has_third_call: bool = True  # for a forward that reduces

    def first_call(self) -> Arrays:
        """On the arguments as the user gave them. A kernel that refuses their layout gets a weakness."""
        kernel = self.runner.kernel
        try:
            return copies(self._guarded_call(self._own("nan"), "", watched=True))
        except (ContractError, Failed):
            raise
        except Exception as error:
            if is_fatal(error) or not kernel.layouts:
                raise
            given, weakness = dict(kernel.layouts), refused_layouts(self.direction, kernel.layouts, error)
        kernel.layouts.clear()
        try:
            result = self.first_call()
        except Exception:  # the layout was not the reason
            kernel.layouts.update(given)
            raise
        self.runner.kernel = replace(kernel, weaknesses=lambda: [*kernel.weaknesses(), weakness])
        return result

    def second_call(self, first: Arrays, stream: Stream, result: Result) -> Result:
        """Compare another call with the first. A kernel that refuses strided arrays makes ``result`` weak."""
        kernel, other = self.runner.kernel, None
        is_plain = all(layout.is_contiguous for layout in kernel.layouts.values())
        elsewhere = "as strided arrays" if is_plain else "in another memory layout"
        if not kernel.contiguous:
            try:
                # A kernel may copy a strided array, and work in place on a plain one.
                other = self._guarded_call(self._other(), "on strided arrays", watched=not is_plain)
            except (ContractError, Failed):
                raise
            except Exception as error:
                if is_fatal(error):
                    raise
                advice = "if it must, declare contiguous=True"
                refused = "strided arrays" if is_plain else "another memory layout"
                text = f"{self.direction} refused {refused} ({describe(error)}); {advice}"
                result = result if kernel.autograd else extended(result, weaknesses=[text])
        # One such call that agrees rules out state, stride faults and reads out of bounds at once.
        if other is not None and not self._reduces(first) and not self._depends(first, other, Allowances()):
            return result
        other, allowances = other and copies(other), Allowances()
        again = self._repeat(first, "large", allowances)
        jitters = stream.of("contract") if all(same_bits(first[n], again[n]) for n in first) else None
        text = f"changed when the same values came {elsewhere}"
        if other is not None and (failure := self._difference(first, other, text, allowances, jitters)):
            # An infinity and a large number can do the same harm, as to a scale, and so seem to agree.
            with suppress(OutOfCalls):
                self._repeat(first, "zero", Allowances())
            own, others = (
                ("contiguous arrays", "strided ones") if is_plain else ("the arrays as given", "others")
            )
            cause = f"{self.direction} agrees on {own} twice, and differs only on {others}"
            raise Failed(replace(failure, cause=cause, notes=(_HONOUR_STRIDES,)))
        return extended(result, allowances=allowances.used)

    def _repeat(self, first: Arrays, poison: Poison, allowances: Allowances) -> Arrays:
        """The first call again, between guards of ``poison``. It fails if the two disagree."""
        again = self._guarded_call(self._own(poison), "a second time")
        if changed := self._depends(first, again, allowances):
            self._explain(changed, first, copies(again), poison)
        return again

    def _reduces(self, outs: Arrays) -> bool:
        """Whether forward may be a maximum, which skips a NaN just past the end.

        That is worth a third call, between large guards in the user's layout. The second call had such
        guards, but a kernel that copies strided arrays did not run between them.
        """
        if self.direction != "forward" or not self.has_third_call:
            return False
        largest = max((array.size for array in self.arguments[0].values()), default=0)
        return any(0 < 2 * out.size <= largest + 1 for out in outs.values()) and largest > 1

    def _layouts(self, group: str) -> Layouts:
        return {} if group else self.runner.kernel.layouts

    def _own(self, poison: Poison) -> list[Arrays]:
        return [all_guarded(arrays, self._layouts(group), poison) for group, arrays in self._grouped()]

    def _other(self) -> list[Arrays]:
        def moved(array: Array, own: MemoryLayout | None) -> Array:
            layout = other_layout(own or MemoryLayout.dense(array.shape))
            return guarded(array, layout, "large", is_trial=True)

        return [
            {name: moved(array, self._layouts(group).get(name)) for name, array in arrays.items()}
            for group, arrays in self._grouped()
        ]

    def _grouped(self) -> Iterator[tuple[str, Arrays]]:
        return zip(self.groups, self.arguments, strict=True)

    def _guarded_call(self, handed: Sequence[Arrays], occasion: str, *, watched: bool = False) -> Arrays:
        """It fails if a guard is overwritten, or where they are ``watched``, an argument."""
        result = self.call([dict(group) for group in handed], occasion)
        for (group, ours), theirs in zip(self._grouped(), handed, strict=True):
            for name, array in ours.items():
                if found := breach(theirs[name]):
                    self._breached(self._written_outside(group, name, theirs[name], *found))
                if watched and not (self.may_overwrite(group or name) or same_bits(array, theirs[name])):
                    raise Failed(self._overwritten(group, name, array, theirs[name]))
        return result

    def _depends(self, first: Arrays, second: Arrays, allowances: Allowances) -> Failure | None:
        """How a call between other guards differs from the first, which may have read a NaN."""
        if failure := self._difference(first, second, _CHANGED, allowances):
            return failure
        for name, array in first.items():
            has_nan = dtypes.is_floating(array.dtype) and np.isnan(array).any()
            if has_nan and (lost := np.isnan(array) & ~np.isnan(second[name])).any():
                index = peak_index(lost)
                values = second[name][index].item(), array[index].item()
                summary = f"{self._result(name)} {_CHANGED}"
                return Failure("contract", summary, name, index, *values, source="first call")
        return None

    def _explain(self, changed: Failure, first: Arrays, again: Arrays, poison: Poison) -> NoReturn:
        """Two calls in one layout differ: the kernel reads some argument's guards, or is unsteady."""
        read, is_steady = [], None
        with suppress(OutOfCalls):
            repeated = self._guarded_call(self._own("nan"), "a second time")
            is_steady = not self._depends(first, repeated, Allowances())
            for i, (group, arrays) in enumerate(self._grouped() if is_steady else ()):
                for name in arrays:
                    # The others' NaN could hide this one's, so they are the ones that stay as in ``again``.
                    handed = self._own(poison)
                    handed[i][name] = guarded(arrays[name], self._layouts(group).get(name), "nan")
                    if self._depends(self._guarded_call(handed, "a second time"), again, Allowances()):
                        read.append((group, name))
        if not is_steady:
            raise Failed(replace(changed, notes=(_UNSTEADY[self.direction],) * (is_steady is False)))
        what = " and ".join(_argument(group, name) for group, name in read) or "an argument"
        layouts = [layout for group, name in read if (layout := self._layouts(group).get(name))]
        self._breached(
            replace(
                changed,
                summary=f"{self.direction} reads out of bounds of {what}",
                cause=f"{self._result(changed.tensor)} changes with the memory outside {what}",
                notes=(_IN_BOUNDS if all(layout.is_contiguous for layout in layouts) else _HONOUR_STRIDES,),
            )
        )

    def _breached(self, failure: Failure) -> NoReturn:
        self.runner.kernel.breaches.append(failure.summary)
        raise Failed(failure)

    def _written_outside(self, group: str, name: str, array: Array, where: str, extent: str) -> Failure:
        summary = f"{self.direction} writes out of bounds, {where} its argument {_argument(group, name)}"
        note = _IN_BOUNDS if array.flags.c_contiguous else _HONOUR_STRIDES
        return Failure("contract", summary, name, extent=extent, notes=(note,))

    def _result(self, name: str | None) -> str:
        return tensor_words(str(name), self.direction == "backward")

    def may_overwrite(self, name: str) -> bool:
        declared, known_as = (self.in_place, self.runner.kernel.in_place), {name, _as_declared(name)}
        return any(known_as & names if isinstance(names, frozenset) else names for names in declared)

    def _overwritten(self, group: str, name: str, before: Array, after: Array) -> Failure:
        what, allowed = _argument(group, name), [_as_declared(group or name)]
        failure = Failure(
            "contract",
            f"{self.direction} modified its argument {what}",
            name,
            source="before the call",
            cause=f"{self.direction} writes into {what}, which the caller still needs",
            notes=(f"Write to a new array. Only if its callers expect this, declare in_place={allowed}.",),
        )
        if before.shape != after.shape:
            return failure
        changed = ~((before == after) | ((before != before) & (after != after)))
        index = peak_index(changed)
        extent = f"{int(changed.sum()):,} of {changed.size:,} elements"
        return replace(
            failure, index=index, actual=after[index].item(), expected=before[index].item(), extent=extent
        )

    def _difference(
        self, first: Arrays, second: Arrays, text: str, allowances: Allowances, stream: Stream | None = None
    ) -> Failure | None:
        """With ``stream``, the kernel is known to repeat itself, so its conditioning can be measured."""
        for name, array in first.items():
            if name not in second or (array.shape, array.dtype) != (second[name].shape, second[name].dtype):
                return Failure("contract", f"the shape or dtype of {self._result(name)} {text}", name)
        differing = [name for name in first if not _agree(first[name], second[name])]
        precision, judges = self._precision(first), {}
        for name in differing:
            truth, dtype = doubled(first[name]), first[name].dtype
            judges[name] = judge = Judge(doubled(second[name]), truth, dtype, precision, 0, allowances)
            if not judge.codes:
                reordering = REORDERING * min(precision, FP32).eps * self._term_size(truth.size)
                limit = mixed_limit(truth, precision.repeat_error, reordering)
                apply(judges, Term(None, "slack", {name: limit}), allowances)
        with weighing(f"{self._result(differing[0])} {text}" if differing else None):
            findings = settle(judges, self._conditioning(judges, precision, stream), allowances)
        for name, finding in findings.items():
            summary = f"{self._result(name)} {text}"
            return Mismatch.of(name, judges[name], finding).failure("contract", summary, "first call")
        return None

    def _precision(self, results: Arrays) -> Precision:
        """Unless told, a framework's float32 kernel may use TF32, which magnifies a sum's other order."""
        kernel, groups = self.runner.kernel, (results, *self.arguments)
        precision = float8_only(*groups) or arithmetic_of(*groups)
        if kernel.precision:
            return max(precision, kernel.precision)
        return TF32 if precision is FP32 and kernel.has_tensor_cores else precision

    def _term_size(self, count: int) -> float:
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


def _as_declared(name: str) -> str:
    """At second order the cotangents are among the inputs."""
    return "dout" if name.endswith(grad_name("")) else name


def _argument(group: str, name: str) -> str:
    return f"{group} ({name})" if group else name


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

    contract = Contract(runner, "forward", call, [inputs], [""], in_place, returned)
    layouts = runner.kernel.layouts
    # Work in place has no meaning on elements that share memory.
    layouts |= {
        n: each.compact for n, each in layouts.items() if each.may_overlap and contract.may_overwrite(n)
    }
    return contract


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
