"""``gradcheck``: the gradient check of one call, in one line."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from optest.backends.arguments import Arguments, Bound
from optest.backends.framework_call import adapter_of, bind_framework
from optest.backends.numpy_call import bind_numpy
from optest.core.dtypes import is_floating
from optest.core.errors import Names, name_list, unknown
from optest.core.kernel import Sample
from optest.core.options import GradOptions, Ties
from optest.core.plan import Origin, Plan
from optest.core.precision import precision_of
from optest.core.result import Result
from optest.core.seeding import base_seed, seed_for, seeded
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
    order: Literal[1, 2] = 1,
    max_relative_error: float | None = None,
    atol: float | None = None,
    exhaustive: bool = False,
    ties: Ties = "any",
    contiguous: bool = False,
    in_place: bool = False,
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
        in_place: ``fn`` may overwrite its arguments behind autograd's back.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")
    if backward is not None and not callable(backward):
        raise TypeError(f"backward must be callable, not {backward!r}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}; args is one tuple of arguments"
        )
    if isinstance(order, bool) or order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, not {order!r}")
    wanted, outputs = _names(inputs_to_check, "inputs_to_check"), _names(output_names, "output_names")

    name = _name(fn)
    seed = seed_for("gradcheck", name)
    arguments = Arguments(fn, args if isinstance(args, tuple | list) else (args,), kwargs or {})
    with seeded(seed):
        bound = _bind(arguments, backward, wanted, seed)
    _validate(bound, order)
    kernel = replace(bound.kernel, contiguous=bound.kernel.contiguous or contiguous, in_place=in_place)
    options = GradOptions(
        bound.checked,
        outputs or bound.outputs,
        max_relative_error=max_relative_error,
        atol=atol,
        exhaustive=exhaustive,
        ties=ties,
    )
    # With mixed precision, the narrowest gradient sets what can be asked of the others.
    dtype = max((bound.inputs[name].dtype for name in bound.checked), key=precision_of)
    sample = Sample(name, bound.inputs, dtype, seed)
    plan = Plan("gradient" if order == 1 else "double gradient", sample, (kernel,), options, _origin())
    with seeded(seed):
        return run(plan)


def _bind(
    arguments: Arguments, backward: Callable[..., Any] | None, wanted: tuple[str, ...] | None, seed: int
) -> Bound:
    adapter = adapter_of(arguments)
    if adapter is not None:
        if backward is not None:
            raise TypeError(f"backward= is for NumPy arrays; these take their gradient from {adapter.name}")
        return bind_framework(arguments, adapter, wanted, seed)
    if backward is None:
        raise TypeError(
            "there is no PyTorch, JAX or Paddle tensor among the arguments; "
            "for NumPy arrays pass backward=, a function of (dout, out, *args)"
        )
    return bind_numpy(arguments, backward, wanted)


def _validate(bound: Bound, order: int) -> None:
    if not bound.checked:
        raise ValueError("there is no floating array among the arguments, so no gradient to check")
    for name in bound.checked:
        if name not in bound.inputs:
            raise ValueError(unknown("input", name, bound.inputs, "in inputs_to_check"))
        if not is_floating(bound.inputs[name].dtype):
            raise ValueError(f"input {name!r} is {bound.inputs[name].dtype}, which has no gradient")
    if order == 2 and bound.kernel.second_order is None:
        raise ValueError(
            "order=2 needs a framework's autograd; check a NumPy backward as a function of its own"
        )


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


def _origin() -> Origin:
    seed = f"OPTEST_SEED={base_seed()}"
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    if test:
        return Origin(test, lambda: f"{seed} python -m pytest {shlex.quote(test)}")
    return Origin("gradcheck", lambda: f"To replay, set {seed} and pass the same arguments.")
