"""``gradcheck``, ``compare`` and ``sweep``: the checks of a function, in one line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from optest.backends.adapter import tidied
from optest.core.errors import Names
from optest.core.op import Op
from optest.core.options import Mode, Ties
from optest.core.precision import PrecisionLike
from optest.core.result import Result
from optest.declare.plain_call import PlainCall
from optest.report.replay import origin_of_call
from optest.report.signals import without_own_frames
from optest.run import run

__unittest = True


@without_own_frames
def gradcheck(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Callable[..., Any] | None = None,
    inputs_to_check: Names | None = None,
    output_names: Names | None = None,
    modes: Sequence[Mode] | None = None,
    order: Literal[1, 2] = 1,
    max_relative_error: float | None = None,
    atol: float | None = None,
    exhaustive: bool = False,
    ties: Ties = "any",
    contiguous: bool = False,
    in_place: bool | Names = False,
    precision: PrecisionLike | None = None,
    dtypes: Iterable[Any] | None = None,
    max_calls: int | None = None,
) -> Result:
    """Check the gradient of ``fn(*args, **kwargs)``, as ``OpTest.check_grad`` checks an op's.

    Args:
        fn: a PyTorch, JAX, Paddle or NumPy function, or a module, whose parameters are checked too.
        args: a tuple or list of arguments, or one tensor. They may be nested, and need not all be tensors.
        backward: for NumPy arrays, the gradient as a function of ``(dout, out, *args)``.
        inputs_to_check: names such as ``"x"`` or ``"params['w']"``. By default the floating arguments;
            for PyTorch and Paddle those that require a gradient, if any do.
        output_names: names such as ``"out"`` or ``"out[1]"``. By default the outputs that have a gradient.
        modes: any of "reverse", "forward" and "vmap". By default the first.
        order: 2 checks the gradient of the backward as well.
        max_relative_error, atol, exhaustive, ties: as for ``check_grad``.
        contiguous: only hand ``fn`` C-contiguous arrays.
        in_place: ``fn`` may overwrite its arguments behind autograd's back, or those named, such as "dout".
        precision: the narrowest arithmetic that ``fn`` may use inside, as for ``compare``.
        dtypes: the only dtypes that ``fn`` is handed. By default it also runs in wider ones.
        max_calls: the most calls of ``fn``, forward and backward; by default ``OPTEST_MAX_CALLS``, or 10,000.
            If that leaves something unchecked, it warns.
    """
    return _run(
        PlainCall(
            fn,
            None,
            args,
            kwargs,
            origin_of_call("gradcheck"),
            backward=backward,
            inputs_to_check=inputs_to_check,
            output_names=output_names,
            modes=modes,
            order=order,
            precision=precision,
            contiguous=contiguous,
            in_place=in_place,
            ties=ties,
            max_relative_error=max_relative_error,
            atol=atol,
            exhaustive=exhaustive,
            dtypes=dtypes,
            max_calls=max_calls,
        )
    )


@without_own_frames
def compare(
    kernel: Callable[..., Any],
    reference: Callable[..., Any] | Op,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Callable[..., Any] | None = None,
    inputs_to_check: Names | None = None,
    output_names: Names | None = None,
    modes: Sequence[Mode] | None = None,
    order: Literal[1, 2] = 1,
    precision: PrecisionLike | None = None,
    contiguous: bool = False,
    in_place: bool | Names = False,
    ties: Ties = "strict",
    max_relative_error: float | None = None,
    atol: float | None = None,
    max_calls: int | None = None,
) -> Result:
    """Check that ``kernel(*args, **kwargs)`` is as right as its dtype allows, given a plain ``reference``.

    It checks the contract, the outputs and the gradients, and runs the kernel only in the dtypes of ``args``.

    Args:
        reference: a function or module of the kernel's framework, or a registered ``Op``.
        args, kwargs, backward, order, contiguous, in_place, max_calls: as for ``gradcheck``.
        inputs_to_check: by default those that require a gradient. If none does, all floating arguments
            for which the kernel gives one.
        output_names: the only outputs to compare.
        modes: any of "reverse", "forward" and "vmap"; one that is named and that the kernel lacks is an
            error. ``[]`` compares outputs only.
        precision: the narrowest arithmetic that the kernel may use inside, such as ``"tf32"`` or, under
            autocast, ``"bfloat16"``. By default the dtype's.
        ties: with "any", the gradients of tied elements need not add up to the reference's sum.
        max_relative_error, atol: only loosen. A pass that needs them warns.
    """
    _require_reference(reference)
    return _run(
        PlainCall(
            kernel,
            reference,
            args,
            kwargs,
            origin_of_call("compare"),
            backward=backward,
            inputs_to_check=inputs_to_check,
            output_names=output_names,
            modes=modes,
            order=order,
            precision=precision,
            contiguous=contiguous,
            in_place=in_place,
            ties=ties,
            max_relative_error=max_relative_error,
            atol=atol,
            max_calls=max_calls,
        )
    )


@without_own_frames
def sweep(
    kernel: Callable[..., Any],
    reference: Callable[..., Any] | Op | None,
    make: Callable[..., Any] | Sequence[Any],
    *,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    attrs: Mapping[str, Sequence[Any]] | None = None,
    skip: Names = (),
    max_cases: int | None = None,
    max_elements: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    backward: Callable[..., Any] | None = None,
    inputs_to_check: Names | None = None,
    output_names: Names | None = None,
    modes: Sequence[Mode] | None = None,
    order: Literal[1, 2] = 1,
    precision: PrecisionLike | None = None,
    contiguous: bool = False,
    in_place: bool | Names = False,
    ties: Ties = "strict",
    max_relative_error: float | None = None,
    atol: float | None = None,
    max_calls: int | None = None,
    dtypes: Iterable[Any] | None = None,
) -> Result:
    """``compare`` at the sizes, ranks, attrs, values and orders of calls that a test would not think of.

    A failure gives the smallest case that fails, what the failing ones have in common, and a replay line.

    Args:
        reference: as for ``compare``. With None, each case gets ``gradcheck``.
        make: a function of the sizes that returns the arguments. Or the arguments themselves: axes of equal
            length then count as one size, and the data is resampled.
        sizes: each size's ordinary value, or a list of its only values. The others are ``make``'s defaults.
        attrs: each keyword's values, the ordinary one first.
        skip: variations to leave out, such as "empty" or "ties", or groups of them, such as "rank".
        max_cases, max_elements: the most cases, and the most elements in the inputs of one.
        modes: by default every mode that the kernel has.
        dtypes: with no reference, as for ``gradcheck``. The other keywords are ``compare``'s, for each case.
    """
    # Imported late: a suite that has no sweep never pays for it.
    from optest.sweeping.of_call import sweep_call
    from optest.sweeping.subject import Settings

    if reference is not None:
        _require_reference(reference)
        if dtypes is not None:
            raise TypeError("dtypes= is for a sweep without a reference")
    call = PlainCall(
        kernel,
        reference,
        (),
        kwargs,
        origin_of_call("sweep"),
        backward=backward,
        inputs_to_check=inputs_to_check,
        output_names=output_names,
        modes=modes,
        order=order,
        precision=precision,
        contiguous=contiguous,
        in_place=in_place,
        ties=ties,
        max_relative_error=max_relative_error,
        atol=atol,
        max_calls=max_calls,
        dtypes=dtypes,
    )
    settings = Settings.read(skip, max_cases, max_elements, modes, ties, max_calls)
    with tidied():
        return sweep_call(call, make, sizes, attrs, settings)


def _run(call: PlainCall) -> Result:
    with tidied(), call.scope():
        return run(call.plan())


def _require_reference(reference: object) -> None:
    if not callable(reference):
        raise TypeError(f"reference must be a function, a module or an Op, not {reference!r}")
