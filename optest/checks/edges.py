"""The edge check: the output and gradient checks again, on each variation that can be judged."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from optest.checks.accounting import NO_FINITE_OUTPUT
from optest.checks.domain import Domain
from optest.checks.judgement import only_as_accurate
from optest.checks.variations import VARIATIONS, varied
from optest.core.dtypes import FLOAT32
from optest.core.fatal import describe, is_fatal
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.options import GradOptions, OutputOptions
from optest.core.precision import TF32
from optest.core.result import Failure, Result, extended
from optest.core.runner import Runner

# Of a long list of inputs, only the first few are also varied one at a time.
MOST_ALONE = 3

# A kernel's output check or its gradient check, as the options say, bound to its references.
Check: TypeAlias = Callable[[Kernel, Sample, OutputOptions | GradOptions], Result]


def check_edges(
    sample: Sample, kernel: Kernel, options: GradOptions, check: Check, definitions: Sequence[Kernel]
) -> Result:
    """``definitions`` are the kernels whose float64 forward says where the op is defined."""
    # First, so that no variation is blamed for a kernel that is wrong anyway, or for a wrong declaration.
    first = check(kernel, sample, options)
    result = replace(first, check="edges", compared=(), resolution=None, unverified=0, weaknesses=())
    result = replace(
        result, uniform_resolution=None, tallies=tuple(t._replace(gap=None) for t in first.tallies)
    )
    if first.failure:
        return replace(result, failure=_named(first.failure, "the test's own inputs"))
    with Runner(kernel, sample) as runner:
        outs = runner.outputs(sample.inputs)
    # Other outputs, such as the indices of tied maxima, may rightly differ from kernel to kernel.
    exact = OutputOptions(skipped=frozenset(outs).difference(first.outputs), equal_nan=True)
    # Hard values do not show that an error is TF32's noise, so that is settled on the test's own.
    for usual in (
        (first, check(kernel, sample, exact)) if sample.dtype == FLOAT32 and not kernel.precision else ()
    ):
        if "coarser arithmetic" in usual.allowances and not usual.failure:
            kernel, result = (
                replace(kernel, precision=TF32),
                extended(result, weaknesses=[only_as_accurate(TF32)]),
            )
    pairs = (
        (exact, replace(exact, atol=options.atol, rtol=options.max_relative_error)),
        (replace(options, max_relative_error=None, atol=None), options),
    )
    for name, varied_sample in hard_samples(sample, options.checked, definitions, outs):
        for strict, loose in pairs:
            try:
                found = check(kernel, varied_sample, strict)
                again = (
                    check(kernel, varied_sample, loose) if found.failure and options.user_tolerance else found
                )
                if found.failure and not again.failure:
                    weakness = f"with {name}, it passes only thanks to {options.user_tolerance}"
                    found, result = again, replace(result, weaknesses=result.weaknesses or (weakness,))
            except Exception as error:
                if is_fatal(error):
                    raise
                return replace(result, weaknesses=(), failure=_named(_raised(error), name))
            result = replace(result, kinks=max(result.kinks, found.kinks), calls=result.calls + found.calls)
            if found.failure:
                return replace(result, weaknesses=(), failure=_named(found.failure, name))
            judged = [tally._replace(gap=None) for tally in found.tallies if tally.verified]
            # At a hard value, a gradient that is zero and not NaN has shown something.
            is_judged = judged or any(t.is_zero and t.gap != NO_FINITE_OUTPUT for t in found.tallies)
            result = extended(
                result, compared=[name] * bool(is_judged), allowances=found.allowances, tallies=judged
            )
    unjudged = "no variation was judged: each leaves the op's domain, or has nothing to be compared with"
    if not result.compared:
        return replace(result, weaknesses=(unjudged,))
    # A hard value may rightly leave nothing to compare, but each gradient must have been compared somewhere.
    return extended(result, weaknesses=[t.gap for t in first.tallies if not result.verified.get(t.tensor)])


def hard_samples(
    sample: Sample, checked: tuple[str, ...], definitions: Sequence[Kernel], outs: Arrays
) -> Iterator[tuple[str, Sample]]:
    """Each variation that lies in the op's domain and is new, with its name."""
    # Exact inputs stay, unless they are all there is to vary, as in a cast.
    free = [name for name in checked if name not in sample.exact] or checked
    own = {name: sample.inputs[name] for name in free if sample.inputs[name].size}
    domain = Domain.of(sample, checked, definitions, outs)
    seen = {_fingerprint(own)}
    for variation in VARIATIONS:
        groups = [own]
        for group in groups:
            with np.errstate(all="ignore"):
                wanted = varied(variation, group, sample.seed)
                changes = domain.inside(wanted)
            whole = changes is wanted
            if group is own and len(own) > 1 and (variation.alone or not whole):
                groups += [{name: own[name]} for name in list(own)[:MOST_ALONE]]
            if changes is None or (fingerprint := _fingerprint({**own, **changes})) in seen:
                continue
            seen.add(fingerprint)
            names = [name for name, array in changes.items() if array.tobytes() != own[name].tobytes()]
            inputs = {**sample.inputs, **changes}
            yield f"{variation.name} in {', '.join(names)}", replace(sample, inputs=inputs, originals={})


def _fingerprint(arrays: Arrays) -> tuple[int, ...]:
    return tuple(hash(array.tobytes()) for array in arrays.values())


def _named(failure: Failure, variation: str) -> Failure:
    return replace(failure, summary=f"with {variation}, {failure.summary}")


def _raised(error: Exception) -> Failure:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind, _, text = describe(error).partition(": ")
    notes = "".join(traceback.format_exception_only(error)).splitlines()[1:]
    place = f"at {Path(frame.filename).name}:{frame.lineno}, in {frame.name}"
    summary = f"the kernel raises {kind} where the float64 forward is finite: {text}"
    return Failure("contract", summary, notes=(*notes, place))
