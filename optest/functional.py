"""``gradcheck`` and ``compare``: the checks of one call, in one line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from optest.backends.adapter import Adapter, tidied
from optest.backends.arguments import Arguments, Bound
from optest.backends.framework_call import FrameworkCall, adapter_of
from optest.backends.modules import owner_of
from optest.backends.numpy_call import bind_numpy
from optest.backends.state import contents_restored
from optest.core.dtypes import FLOAT8S, FLOAT64, DType, is_floating
from optest.core.errors import Names, name_list, unknown
from optest.core.kernel import Kernel, Sample, refusal
from optest.core.op import Op, read_dtypes
from optest.core.options import CompareOptions, GradOptions, Ties, read_in_place
from optest.core.plan import Plan
from optest.core.precision import PrecisionLike, precision_of, read_precision
from optest.core.result import CheckName, Result
from optest.core.seeding import seed_for, seeded
from optest.declare.left_out import with_left_out
from optest.declare.pairs import bind_pair, made_by
from optest.report.replay import origin_of_call
from optest.report.signals import without_own_frames
from optest.run import run

__unittest = True

_NOTHING_FLOATING = "there is no floating array among the arguments, so no gradient to check"
_NEEDS_BACKWARD = "for NumPy arrays pass backward=, a function of (dout, out, *args)"


@without_own_frames
def gradcheck(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Callable[..., Any] | None = None,
    inputs_to_check: Names | None = None,
    output_names: Names | None = None,
    order: Literal[1, 2] = 1,
    max_relative_error: float | None = None,
    atol: float | None = None,
    exhaustive: bool = False,
    ties: Ties = "any",
    contiguous: bool = False,
    in_place: bool | Names = False,
    precision: PrecisionLike | None = None,
    dtypes: Iterable[Any] | None = None,
) -> Result:
    """Check the gradient of ``fn(*args, **kwargs)``, as ``OpTest.check_grad`` checks an op's.

    Args:
        fn: a PyTorch, JAX, Paddle or NumPy function, or a module, whose parameters are checked too.
        args: a tuple or list of arguments, or one tensor. They may be nested, and need not all be tensors.
        backward: for NumPy arrays, the gradient as a function of ``(dout, out, *args)``.
        inputs_to_check: names such as ``"x"`` or ``"params['w']"``. By default the floating arguments;
            for PyTorch and Paddle those that require a gradient, if any do.
        output_names: names such as ``"out"`` or ``"out[1]"``. By default the outputs that have a gradient.
        order: 2 checks the gradient of the backward as well.
        max_relative_error, atol, exhaustive, ties: as for ``check_grad``.
        contiguous: only hand ``fn`` C-contiguous arrays.
        in_place: ``fn`` may overwrite its arguments behind autograd's back, or those named, such as "dout".
        precision: the narrowest arithmetic that ``fn`` may use inside, as for ``compare``.
        dtypes: the only dtypes that ``fn`` is handed. By default it also runs in wider ones.
    """
    arguments = _arguments(fn, args, kwargs, backward, order, "fn")
    wanted, outputs = _names(inputs_to_check, "inputs_to_check"), _names(output_names, "output_names")
    name, supported = _name(fn), read_dtypes(dtypes)
    seed = seed_for("gradcheck", name)
    adapter, origin = _adapter(arguments, backward), origin_of_call("gradcheck")
    if not (adapter or backward):
        raise TypeError(f"there is no PyTorch, JAX or Paddle tensor among the arguments; {_NEEDS_BACKWARD}")
    arguments = arguments.with_constants(positional=adapter is not None)
    check: CheckName = "gradient" if order == 1 else "double gradient"

    def planner(wanted: Sequence[str] | None) -> tuple[Plan, Bound]:
        with seeded(seed):
            if adapter:
                bound = FrameworkCall(arguments, adapter, seed, wanted, dense=contiguous).bound()
            else:
                bound = bind_numpy(arguments, backward, wanted, dense=contiguous)
        if not (candidates := bound.checked or tuple(bound.left_out())):
            raise ValueError(_NOTHING_FLOATING)
        _validate(bound, order)
        options = GradOptions(
            candidates,
            outputs or bound.outputs,
            max_relative_error=max_relative_error,
            atol=atol,
            exhaustive=exhaustive,
            ties=ties,
            with_outputs=True,
        )
        kernel = replace(_declared(bound.kernel, contiguous, in_place, precision), dtypes=supported)
        return Plan(check, _sample(name, bound, seed), (kernel,), options, origin), bound

    with seeded(seed), tidied(), _restored(arguments, adapter):
        plan, bound = with_left_out(planner, wanted, needs_gradient=True)
        if not bound.checked:
            raise ValueError(_NOTHING_FLOATING)
        if reason := refusal(supported, plan.sample):
            raise ValueError(f"dtypes must include those of the arguments: {reason}")
        return run(plan)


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
    modes: Sequence[Literal["reverse"]] | None = None,
    order: Literal[1, 2] = 1,
    precision: PrecisionLike | None = None,
    contiguous: bool = False,
    in_place: bool | Names = False,
    max_relative_error: float | None = None,
    atol: float | None = None,
    max_calls: int | None = None,
) -> Result:
    """Check that ``kernel(*args, **kwargs)`` is as right as its dtype allows, given a plain ``reference``.

    It checks the contract, the outputs and the gradients, and runs the kernel only in the dtypes of ``args``.

    Args:
        reference: a function or module of the kernel's framework, or a registered ``Op``.
        args, kwargs, backward, order, contiguous, in_place: as for ``gradcheck``.
        inputs_to_check: by default those that require a gradient. If none does, all floating arguments
            for which the kernel gives one.
        output_names: the only outputs to compare.
        modes: ``[]`` compares outputs only. With ``["reverse"]``, a kernel with no gradient is an error.
        precision: the narrowest arithmetic that the kernel may use inside, such as ``"tf32"`` or, under
            autocast, ``"bfloat16"``. By default the dtype's.
        max_relative_error, atol: only loosen. A pass that needs them warns.
        max_calls: the most calls of the kernel. If that leaves something unchecked, it warns.
    """
    arguments = _arguments(kernel, args, kwargs, backward, order, "kernel")
    if not callable(reference):
        raise TypeError(f"reference must be a function, a module or an Op, not {reference!r}")
    wanted, outputs = _names(inputs_to_check, "inputs_to_check"), _names(output_names, "output_names")
    if not _wants_gradients(modes):
        if wanted or order == 2:
            raise ValueError("modes=[] compares outputs only, so it takes no inputs_to_check and no order=2")
        wanted = ()
    is_named, name = bool(wanted or modes or order == 2 or (backward and wanted is None)), _name(kernel)
    seed = seed_for("compare", name)
    options = CompareOptions(
        outputs, None, max_relative_error=max_relative_error, atol=atol, max_calls=max_calls
    )
    adapter, dtype = _adapter(arguments, backward), FLOAT64
    if not (adapter or any(isinstance(value, np.ndarray) for value in arguments.leaves.values())):
        with seeded(seed):
            adapter, dtype = made_by(reference, arguments)
    if not (adapter or backward):
        if is_named:
            raise TypeError(f"a gradient was asked for; {_NEEDS_BACKWARD}")
        wanted = ()
    arguments, origin = arguments.with_constants(positional=adapter is not None), origin_of_call("compare")

    def planner(wanted: Sequence[str] | None) -> tuple[Plan, Bound]:
        with seeded(seed):
            bound, theirs, weaknesses = bind_pair(
                arguments,
                adapter,
                backward,
                reference,
                wanted,
                seed,
                read_in_place(in_place),
                dense=contiguous,
            )
        _validate(bound, order)
        differentiable = None if outputs else bound.outputs  # one that is named must have its gradient
        gradient = bound.checked and GradOptions(bound.checked, differentiable, max_relative_error, atol)
        filled = replace(
            options,
            gradient=gradient or None,
            optional=bound.optional,
            warns_of_omitted=adapter is not None and not adapter.mutable,
            is_named=is_named,
            parameters=bound.held,
            order=order,
        )
        ours = replace(_declared(bound.kernel, contiguous, in_place, precision), dtypes=())
        sample = _sample(name, bound, seed, dtype)
        return Plan("reference", sample, (ours,), filled, origin, theirs, weaknesses=weaknesses), bound

    with seeded(seed), tidied(), _restored(arguments, adapter, reference):
        plan, bound = with_left_out(planner, wanted, needs_gradient=is_named)
        if is_named and not bound.checked:
            raise ValueError(_NOTHING_FLOATING)
        return run(plan)


def _arguments(fn: Any, args: Any, kwargs: Any, backward: Any, order: Any, what: str) -> Arguments:
    if not callable(fn):
        raise TypeError(f"{what} must be callable, not {fn!r}")
    if backward is not None and not callable(backward):
        raise TypeError(f"backward must be callable, not {backward!r}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}; args is one tuple of arguments"
        )
    if isinstance(order, bool) or order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}")
    return Arguments(fn, args if isinstance(args, tuple | list) else (args,), kwargs or {})


def _adapter(arguments: Arguments, backward: Callable[..., Any] | None) -> Adapter | None:
    adapter = adapter_of(arguments, has_backward=backward is not None)
    if adapter and backward:
        raise TypeError(f"backward= is for NumPy arrays; these take their gradient from {adapter.name}")
    return adapter


def _restored(
    arguments: Arguments, adapter: Adapter | None, reference: Any = None
) -> AbstractContextManager[None]:
    if not adapter:
        return nullcontext()
    owners = owner_of(arguments.fn), owner_of(reference), *arguments.leaves.values()
    return contents_restored([owner for owner in owners if isinstance(owner, adapter.module_types)], adapter)


def _wants_gradients(modes: object) -> bool:
    named = ["reverse"] if modes is None else name_list(modes, "modes")
    for mode in named:
        if mode in ("forward", "vmap"):
            raise ValueError(f"the mode {mode!r} cannot be checked; the only one is 'reverse'")
        if mode != "reverse":
            raise ValueError(unknown("mode", mode, ["reverse"]))
    return bool(named)


def _validate(bound: Bound, order: int) -> None:
    for name in bound.checked:
        if name not in bound.inputs:
            raise ValueError(unknown("input", name, bound.inputs, "in inputs_to_check"))
        if not is_floating(bound.inputs[name].dtype):
            raise ValueError(f"input {name!r} is {bound.inputs[name].dtype}, which has no gradient")
    if order == 2 and bound.kernel.second_order is None:
        raise ValueError(
            "order=2 needs a framework's autograd; check a NumPy backward as a function of its own"
        )


def _declared(kernel: Kernel, contiguous: bool, in_place: object, precision: PrecisionLike | None) -> Kernel:
    allowed = read_in_place(in_place)
    if allowed is not True:
        allowed = frozenset[str]().union(
            *(names for names in (allowed, kernel.in_place) if isinstance(names, frozenset))
        )
    contiguous = kernel.contiguous or contiguous
    return replace(kernel, contiguous=contiguous, in_place=allowed, precision=read_precision(precision))


def _sample(name: str, bound: Bound, seed: int, default: DType = FLOAT64) -> Sample:
    dtypes = {name: array.dtype for name, array in bound.inputs.items()}
    floating = [dtypes[name] for name in bound.checked] or list(filter(is_floating, dtypes.values()))
    # With mixed precision, the narrowest gradient sets what can be asked of the others.
    dtype = max(floating, key=precision_of) if floating else next(iter(dtypes.values()), default)
    # Quantised operands are never widened for the kernel.
    exact = frozenset(name for name in dtypes if dtypes[name] in FLOAT8S and name not in bound.checked)
    return Sample(name, bound.inputs, dtype, seed, exact)


def _names(names: Names | None, what: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not (listed := name_list(names, what)):
        raise ValueError(f"{what} is empty; leave it out to check all")
    return tuple(listed)


def _name(fn: Any) -> str:
    """A name that is the same in every run, as the seed is made from it."""
    fn = getattr(fn, "func", fn)
    name = getattr(fn, "__name__", None)
    if name == "apply" and isinstance(getattr(fn, "__self__", None), type):
        return str(fn.__self__.__name__)
    return name if isinstance(name, str) else type(fn).__name__
