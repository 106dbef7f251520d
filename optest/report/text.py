"""Results as the text of a failure or a warning."""

from __future__ import annotations

import cmath
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from optest.core.kernel import Arrays
from optest.core.op import OWN_KERNEL, RULE
from optest.core.plan import Origin
from optest.core.result import Failure, Result
from optest.core.seeding import base_seed

# A message fits on one screen.
MOST_LINES = 20


def failure_text(results: Sequence[Result], inputs: Arrays, origin: Origin) -> str:
    """One message for every failed result among ``results``."""
    failed = [result for result in results if result.failure]
    names = ", ".join(result.implementation for result in failed)
    head = [f"{len(failed)} implementations failed: {names}"] * (len(failed) > 1)
    others = [f"{r.implementation} ({r.not_run or 'passed'})" for r in results if not r.failure]
    tail = [f"  others: {'; '.join(others)}"] * bool(others)
    if any(result.faults for result in failed):
        *lines, last = (line for result in failed for line in _faults(result, results, origin))
        return "\n".join([*head, *lines, *tail, last])
    tail.append(f"  seed {base_seed()}, checksum of the inputs {checksum(inputs)}")
    tail.append(origin.replay(""))
    room = MOST_LINES - len(head) - len(tail)
    body = [line for result in failed for line in _block(result, results, max(room // len(failed), 1))]
    return "\n".join([*head, *body[:room], *tail])


def weakness_text(result: Result, origin: Origin) -> str:
    reasons = "; ".join([*result.weaknesses, *_refusals(result)])
    return f"{origin.test}: the {result.check} check of {title_of(result)} is weak: {reasons}"


def checksum(inputs: Arrays) -> str:
    """Shows whether a replay got the same data, which the seed alone cannot promise."""
    total = 0
    for name, array in inputs.items():
        total = zlib.crc32(array.tobytes(), zlib.crc32(f"{name}{array.shape}".encode(), total))
    return f"{total:08x}"


def place(failure: Failure) -> str:
    index = ", ".join(map(str, failure.index or ())) or "()"
    return f"{failure.tensor}[{index}]"


def _refusals(result: Result) -> list[str]:
    return [text for text in result.refusals if not any(text in weakness for weakness in result.weaknesses)]


def title_of(result: Result) -> str:
    which = "" if result.implementation == OWN_KERNEL else f", {result.implementation}"
    return f"{result.op} [{result.dtype}{which}]"


def _faults(result: Result, everyone: Sequence[Result], origin: Origin) -> Iterator[str]:
    """Of a sweep. Each ends with its own replay line, and all but the first are brief."""
    for k, failure in enumerate(result.faults):
        assert failure.occasion
        pattern, inputs, case = failure.occasion
        brief = replace(failure, errors=None, extent=None, allowed=None, notes=()) if k else failure
        title, *details = _block(replace(result, failure=brief, refusals=()), everyone, MOST_LINES)
        yield f"Also, {title}" if k else title
        yield from [f"  pattern: {pattern}"] * bool(pattern)
        yield from details
        yield f"  seed {base_seed()}, checksum of the inputs {inputs}"
        yield origin.replay(case)


def _block(result: Result, everyone: Sequence[Result], room: int) -> list[str]:
    failure = result.failure
    assert failure
    blame = ""
    if result.implementation == RULE:
        cleared = any(r.implementation == OWN_KERNEL and r.status in ("passed", "weak") for r in everyone)
        blame = f"the composite rule is wrong{', not the kernel' * cleared}: "
    order = "at second order, " if result.check == "double gradient" else ""
    extent = [f"extent: {failure.extent}"] * bool(failure.extent)
    cause = [f"cause: {failure.cause}"] * bool(failure.cause)
    details = _witness(failure) + _overall(failure)
    if len(details) + len(extent) + len(cause) >= room and cause:
        extent = []  # the cause says more
    lines = [f"{title_of(result)}: {blame}{order}{failure.summary}"]
    lines += [f"  {line}" for line in (*details, *extent, *cause, *failure.notes, *result.refusals)]
    return [" ".join(line.splitlines()) for line in lines[:room]]


def _witness(failure: Failure) -> list[str]:
    """The one element that the verdict rests on."""
    lines = []
    if failure.index is not None:
        value = "" if failure.at is None else f", where {failure.tensor} is {failure.at:.8g}"
        lines.append(f"at {place(failure)}{value}")
    if failure.actual is None or failure.expected is None:
        return lines
    got, due = _distinct(failure.actual, failure.expected)
    lines.append(f"got {got}, expected {due} ({failure.source})")
    if failure.allowed is not None:
        error = abs(failure.actual - failure.expected)
        measurable = failure.expected and cmath.isfinite(error)
        relative = f" ({error / abs(failure.expected):.2g} relative)" if measurable else ""
        lines.append(f"error {error:.3g}{relative}, allowed {failure.allowed:.3g}")
    return lines


def _overall(failure: Failure) -> list[str]:
    """The kernel's error beside what the dtype explains."""
    if failure.errors is None or not cmath.isfinite(failure.errors.kernel):
        return []
    ours, theirs = failure.errors.kernel, failure.errors.reference
    return [
        f"rms error {ours:.2g} relative, where the reference's own in {failure.precision} is {theirs:.2g}"
    ]


def _distinct(a: complex, b: complex) -> tuple[str, str]:
    """Both values, with enough digits to show where they part."""
    digits = next((n for n in range(4, 16) if f"{a:.{n}g}" != f"{b:.{n}g}"), 4) + 2
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
