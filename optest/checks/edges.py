"""The edge check: the output and gradient checks again, on each variation that can be judged."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from optest.checks.domain import Domain
from optest.checks.gradient import floating_outputs
from optest.checks.options import GradOptions, OutputOptions
from optest.checks.runner import Runner, copies
from optest.checks.variations import VARIATIONS, varied
from optest.kernel import Arrays, Kernel, Subject
from optest.results import Failure, Result

# Of a long list of inputs, only the first few are also varied one at a time.
MOST_ALONE = 3
OWN_INPUTS = "the test's own inputs"


@dataclass(frozen=True)
class Checks:
    """The two checks of one kernel, bound to what it is compared with."""

    output: Callable[[Subject, OutputOptions], Result]
    gradient: Callable[[Subject, GradOptions], Result]


def check_edges(
    subject: Subject, kernel: Kernel, options: GradOptions, checks: Checks, definitions: Sequence[Kernel]
) -> Result:
    """``definitions`` are the forms whose float64 forward says where the op is defined."""
    strict = replace(options, max_relative_error=None, atol=None)
    # First, so that no variation is blamed for a kernel that is wrong anyway, or for a wrong declaration.
    first = checks.gradient(subject, options)
    result = Result(
        "edges", subject.op, subject.dtype.name, kernel.name, options.checked, first.outputs, (), first.dtypes
    )
    if first.failure:
        return replace(result, calls=first.calls, failure=_named(first.failure, OWN_INPUTS))
    outs = _own_outputs(kernel, subject)
    chosen = floating_outputs(outs, options.outputs, Runner(kernel, subject))
    # Other outputs, such as the indices of tied maxima, may rightly differ from form to form.
    exact = OutputOptions(skipped=frozenset(outs).difference(chosen), equal_nan=True)
    loose = replace(exact, atol=options.atol, rtol=options.max_relative_error)

    def judge(at: Subject) -> Iterator[tuple[Result, bool]]:
        """Each check's result, and whether it took the test's own tolerance."""
        found = checks.output(at, exact)
        if again := bool(found.failure) and options != strict:
            loosened = checks.output(at, loose)
            found = found if loosened.failure else loosened
        yield found, again
        found = checks.gradient(at, strict)
        again = bool(found.failure) and options != strict
        yield checks.gradient(at, options) if again else found, again

    judged, excused, runs = [], [], [first]
    for name, at in hard_subjects(subject, options.checked, definitions, outs):
        failure = None
        try:
            for found, loosened in judge(at):
                runs.append(found)
                judged += [name] * bool(found.compared or found.failure)
                excused += [name] * loosened
                if failure := found.failure:
                    break
        except Exception as error:
            failure = _raised(error)
        if failure:
            result = replace(result, failure=_named(failure, name))
            break
    return replace(
        result,
        compared=tuple(dict.fromkeys(judged)),
        kinks=max(run.kinks for run in runs),
        calls=sum(run.calls for run in runs),
        weaknesses=() if result.failure else _weaknesses(judged, excused, options),
    )


def hard_subjects(
    subject: Subject, checked: tuple[str, ...], definitions: Sequence[Kernel], outs: Arrays
) -> Iterator[tuple[str, Subject]]:
    """Each variation that lies in the op's domain and is new, with its name."""
    # Exact inputs stay, unless they are all there is to vary, as in a cast.
    free = [name for name in checked if name not in subject.exact] or checked
    own = {name: subject.inputs[name] for name in free if subject.inputs[name].size}
    with np.errstate(all="ignore"):
        domain = Domain.of(subject, checked, definitions, outs)
    seen = {_fingerprint(own)}
    for variation in VARIATIONS:
        groups = [own]
        for group in groups:
            with np.errstate(all="ignore"):
                wanted = varied(variation, group, subject.seed)
                changes = domain.inside(wanted)
            whole = changes is wanted
            if group is own and len(own) > 1 and (variation.alone or not whole):
                groups += [{name: own[name]} for name in list(own)[:MOST_ALONE]]
            if changes is None or (fingerprint := _fingerprint({**own, **changes})) in seen:
                continue
            seen.add(fingerprint)
            names = [name for name, array in changes.items() if array.tobytes() != own[name].tobytes()]
            inputs = {**subject.inputs, **changes}
            yield f"{variation.name} in {', '.join(names)}", replace(subject, inputs=inputs, originals={})


def _own_outputs(kernel: Kernel, subject: Subject) -> Arrays:
    runner = Runner(kernel, subject)
    try:
        with np.errstate(all="ignore"):
            return copies(runner.forward(copies(subject.inputs)))
    finally:
        runner.finish()


def _fingerprint(arrays: Arrays) -> tuple[int, ...]:
    return tuple(hash(array.tobytes()) for array in arrays.values())


def _named(failure: Failure, variation: str) -> Failure:
    return replace(failure, summary=f"with {variation}, {failure.summary}")


def _raised(error: Exception) -> Failure:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text, *notes = str(error).splitlines() or [""]
    place = f"at {Path(frame.filename).name}:{frame.lineno}, in {frame.name}"
    summary = f"the kernel raises {type(error).__name__} where the float64 forward is finite: {text}"
    return Failure("contract", summary, notes=(*notes, place))


def _weaknesses(judged: Sequence[str], excused: Sequence[str], options: GradOptions) -> tuple[str, ...]:
    if not judged:
        return ("no variation was judged: each leaves the op's domain, or has nothing to be compared with",)
    given = {"max_relative_error": options.max_relative_error, "atol": options.atol}
    thanks = " and ".join(f"{name}={value:g}" for name, value in given.items() if value)
    return (f"with {excused[0]}, it passes only thanks to {thanks}",) if excused else ()
