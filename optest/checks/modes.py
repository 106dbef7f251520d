"""The modes beyond reverse, each as several checks whose results join that of the plain call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from optest.checks.batching import check_batched, members_of, placements
from optest.checks.cuts import after, before
from optest.checks.forward_mode import ForwardMode
from optest.core.errors import ModeMissing
from optest.core.fatal import describe, is_fatal
from optest.core.kernel import Kernel, Sample
from optest.core.options import CompareOptions, GradOptions, Loosening, Mode, gradient_of
from optest.core.result import Result, extended, joined, prefixed
from optest.core.runner import raised_by
from optest.core.transforms import Jvp, Transform, Vmap

# Of a long list of inputs, only the first few also get a tangent one at a time.
MOST_ALONE = 4

_WORDS = {"reverse": "reverse mode", "forward": "forward mode", "vmap": "vmap"}
_ANY: dict[Mode, Transform] = {"forward": Jvp(()), "vmap": Vmap({})}

# What one check is, in words, and that check.
_Trial = tuple[str, Callable[[], Result]]


def has_mode(kernel: Kernel, mode: Mode) -> bool:
    """Whether its framework has. The kernel may still raise."""
    return kernel.backward is not None if mode == "reverse" else kernel.transformed(_ANY[mode]) is not None


def further_modes(modes: Collection[Mode]) -> list[str]:
    """Those beyond reverse, in words."""
    return [_WORDS[mode] for mode in modes if mode != "reverse"]


def missing(mode: Mode, reason: str = "only PyTorch and JAX have it") -> ModeMissing:
    return ModeMissing(f"{_WORDS[mode]} was asked for, but the kernel has none: {reason}")


def check_modes(
    sample: Sample,
    kernel: Kernel,
    reference: Kernel | None,
    options: GradOptions | CompareOptions,
    plain: Result,
) -> Result:
    """``plain`` is the passed check of the plain call, with its backward if that was asked for."""
    gradient = gradient_of(options)
    checked, outputs = plain.inputs or (gradient.checked if gradient else ()), plain.outputs
    if isinstance(options, CompareOptions):
        differentiable = tuple(name for name in outputs if gradient and name in (gradient.outputs or outputs))
        optional = options.optional.difference(plain.inputs)
    else:
        differentiable, optional = outputs, frozenset()
    modes = _Modes(sample, kernel, reference, checked, outputs, differentiable, options.loosening, optional)
    return modes.check(options.modes, plain)


@dataclass(frozen=True)
class _Modes:
    """``outputs`` are those to compare, and ``differentiable`` those among them that must have a tangent."""

    sample: Sample
    kernel: Kernel
    reference: Kernel | None
    checked: tuple[str, ...]
    outputs: tuple[str, ...]
    differentiable: tuple[str, ...]
    loosening: Loosening
    optional: frozenset[str]  # checked inputs that the kernel may take as constants

    def check(self, modes: tuple[Mode, ...], result: Result) -> Result:
        for i, mode in enumerate(others := tuple(mode for mode in modes if mode != "reverse")):
            with before(partial(further_modes, others[i + 1 :])):
                result = self._each(mode, result)
            if result.failure:
                break
        return result

    def _each(self, mode: Mode, result: Result) -> Result:
        """A kernel has a mode if any call in it runs. The others are then refusals."""
        refused: dict[str, Exception] = {}
        passed: list[Result] = []
        last, had_gradient = "", bool(result.inputs)
        for what, trial in self._forward(refused) if mode == "forward" else self._vmap():
            last = what
            try:
                with after(result, "some of " * bool(passed) + _WORDS[mode]):
                    found = trial()
            except Exception as error:
                if is_fatal(error) or raised_by(error).kernel != self.kernel.name:
                    raise
                refused[what] = error
                continue
            if found.failure:
                failure = prefixed(found.failure, f"{what}, ")
                return replace(result, failure=failure, weaknesses=())
            passed.append(found)
            if mode == "vmap" and result.verified:  # each tensor keeps the figures of the plain call
                found = replace(found, errors={}, tallies=())
            found = replace(found, compared=tuple(f"{source} ({_WORDS[mode]})" for source in found.compared))
            result = joined(result, found)
        # An input that has no tangent by itself has been judged with the others, if they ran together.
        is_covered = passed and mode == "forward" and (last not in refused or self.optional)
        if refused and not is_covered:
            what, raised = next(iter(refused.items()))
            if not passed:
                raise missing(mode, f"it raised {describe(raised)}") from raised
            others = f", and {len(refused) - 1} more such calls" * (len(refused) > 1)
            weakness = f"the kernel refused a call {what} ({describe(raised)}){others}"
            result = extended(result, weaknesses=[weakness])
        tallies = [tally for found in passed for tally in found.tallies if tally.size]
        if mode == "forward" and tallies and all(tally.is_zero for tally in tallies) and not had_gradient:
            return extended(
                result, weaknesses=["the tangents are zero at these inputs, so a wrong factor would pass"]
            )
        return result

    def _forward(self, refused: Collection[str]) -> Iterator[_Trial]:
        """Alone, an input's part cannot hide behind the others', whose tangents are absent and not zero."""

        def along(*moving: str) -> str:
            return f"in forward mode along {', '.join(moving)}"

        def trial(moving: tuple[str, ...]) -> _Trial:
            mode = ForwardMode(
                self.sample, self.kernel, self.reference, moving, self.differentiable, self.loosening
            )
            return along(*moving), mode.check

        names = [name for name in self.checked if self.sample.inputs[name].size]
        alone = [name for k, name in enumerate(names) if k < MOST_ALONE or name in self.optional]
        yield from (trial((name,)) for name in alone)
        together = tuple(n for n in names if n not in self.optional or along(n) not in refused)
        if len(together) > 1:
            yield trial(together)

    def _vmap(self) -> Iterator[_Trial]:
        sample, definition = self.sample, self.reference or self.kernel
        arguments = {name: array for name, array in sample.inputs.items() if name not in sample.held}
        members = cache(partial(members_of, sample, definition, list(arguments)))

        def trial(axes: dict[str, int]) -> Result:
            return check_batched(
                sample, self.kernel, definition, members(), axes, self.outputs, self.loosening
            )

        if not arguments:
            raise missing("vmap", "it has no tensor among its arguments")
        for axes in placements(arguments):
            over = ", ".join(f"axis {axis} of {name}" for name, axis in axes.items())
            yield f"under vmap over {over}", partial(trial, axes)
