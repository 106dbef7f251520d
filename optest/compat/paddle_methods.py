"""The methods that Paddle's tests call on ``OpTest`` besides its checks. ``self`` is the test."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import TestCase

import numpy as np

from optest.backends import device_of
from optest.compat.adapting import adapted
from optest.compat.direct import mean_gradients, run_forward
from optest.compat.flags import read_flags
from optest.core.dtypes import BFLOAT16, FLOAT16, Array, DType, as_dtype, doubled, from_bfloat16_bits
from optest.core.errors import CheckError, Names
from optest.core.op import Function
from optest.core.options import OutputOptions, Ties, UserArrays
from optest.core.precision import PrecisionLike
from optest.core.result import Result
from optest.declare.bits import declared_dtype
from optest.declare.declaration import Declaration
from optest.declare.updated import with_updated_arguments
from optest.report.signals import without_own_frames
from optest.run import run, verdict, with_able_kernels

__unittest = True

# Paddle's own: below this share of a gradient's largest element, errors are no longer relative.
SMALL_SHARE = 1e-3


@without_own_frames
def check_output_with_place(
    self: TestCase,
    place: object,
    atol: float | None = None,
    rtol: float | None = None,
    no_check_set: Names | None = None,
    equal_nan: bool | None = None,
    *by_position: object,
    in_place: bool | Names | None = None,
    implementations: Names | None = None,
    precision: PrecisionLike | None = None,
    max_calls: int | None = None,
    **flags: object,
) -> Result:
    """``check_output`` for the implementations on ``place``."""
    declared = _declaration(self, check_output_with_place, by_position, flags)
    options = declared.output_options(atol, rtol, no_check_set, equal_nan)
    plan = declared.plan("output", options, implementations, device_of(place), precision, max_calls, in_place)
    return run(with_updated_arguments(plan))


@without_own_frames
def check_grad_with_place(
    self: TestCase,
    place: object,
    inputs_to_check: Names,
    output_names: Names | None,
    no_grad_set: Names | None = None,
    numeric_grad_delta: float | None = None,
    in_place: bool | Names | None = None,
    max_relative_error: float | None = None,
    user_defined_grads: UserArrays | None = None,
    user_defined_grad_outputs: UserArrays | None = None,
    *by_position: object,
    exhaustive: bool = False,
    ties: Ties = "any",
    implementations: Names | None = None,
    precision: PrecisionLike | None = None,
    max_calls: int | None = None,
    **flags: object,
) -> Result:
    """``check_grad`` for the implementations on ``place``."""
    declared = _declaration(self, check_grad_with_place, by_position, flags)
    options = declared.grad_options(
        *(inputs_to_check, output_names, no_grad_set, user_defined_grads, user_defined_grad_outputs),
        delta=numeric_grad_delta,
        in_place=in_place,
        max_relative_error=max_relative_error,
        exhaustive=exhaustive,
        ties=ties,
    )
    return run(declared.plan("gradient", options, implementations, device_of(place), precision, max_calls))


@without_own_frames
def check_output_customized(
    self: TestCase,
    checker: Callable[[list[Array]], object],
    custom_place: object = None,
    *by_position: object,
    **flags: object,
) -> None:
    """Hand ``checker`` each implementation's outputs, as one list sorted by length."""
    read_flags(check_output_customized, by_position, flags)
    if not callable(checker):
        raise TypeError(f"checker must be a function of the list of outputs, not {checker!r}")
    for arrays in _outputs(self, custom_place):
        checker(sorted(arrays, key=lambda array: len(array) if array.ndim else 0))


@without_own_frames
def check_output_with_place_customized(
    self: TestCase,
    checker: Callable[[list[Array]], object],
    place: object,
    *by_position: object,
    **flags: object,
) -> None:
    check_output_customized(self, checker, place, *by_position, **flags)


@without_own_frames
def check_inplace_output_with_place(
    self: TestCase,
    place: object,
    no_check_set: Names | None = None,
    inplace_atol: float | None = None,
    *,
    precision: PrecisionLike | None = None,
) -> Result:
    """There is no separate in-place pass here, so this checks the output."""
    return check_output_with_place(self, place, inplace_atol, no_check_set=no_check_set, precision=precision)


def np_dtype_to_base_dtype(input: Any) -> Any:
    return input


def is_bfloat16_op(self: TestCase) -> bool:
    return _declares(self, BFLOAT16)


def is_float16_op(self: TestCase) -> bool:
    return _declares(self, FLOAT16)


@without_own_frames
def _get_gradient(
    self: TestCase,
    input_to_check: Names,
    place: object,
    output_names: Names | None,
    no_grad_set: Names | None = None,
    user_defined_grad_outputs: UserArrays | None = None,
    parallel: bool = False,
    **flags: object,
) -> list[Array]:
    """Backward's gradients of the outputs' mean, or for the given cotangents."""
    read_flags(_get_gradient, (), flags)
    declared = _kernels_only(self)
    options = declared.grad_options(
        input_to_check, output_names, no_grad_set, None, user_defined_grad_outputs
    )
    plan = declared.plan("gradient", options, device=device_of(place))
    _, gradients = with_able_kernels(plan, lambda able: mean_gradients(able.sample, able.kernels[0], options))
    return [_encoded(self, gradient) for gradient in gradients]


@without_own_frames
def _assert_is_close(
    self: TestCase,
    numeric_grads: Sequence[Any],
    analytic_grads: Sequence[Any],
    names: Sequence[str],
    max_relative_error: float,
    msg_prefix: str = "",
    atol: float | None = None,
) -> None:
    """Each error is relative to its element, or to a thousandth of the largest if that is more."""
    for numeric, analytic, name in zip(numeric_grads, analytic_grads, names, strict=True):
        due, got = _values(numeric), _values(analytic)
        if due.shape != got.shape:
            raise CheckError(
                f"{msg_prefix} the gradient of {name} has shape {got.shape}, not {due.shape}".strip()
            )
        size = np.maximum(np.abs(due), SMALL_SHARE * np.abs(due).max(initial=0))
        allowed = max_relative_error * size + (atol or 0)
        if (wrong := np.argwhere(~(np.abs(got - due) <= allowed))).shape[0]:
            index = tuple(int(i) for i in wrong[0])
            raise CheckError(
                f"{msg_prefix} the gradient of {name} is {got[index]:.8g} at {list(index)}, "
                f"expected {due[index]:.8g}, allowed error {allowed[index]:.3g}".strip()
            )


def _outputs(test: TestCase, place: object) -> list[list[Array]]:
    """For each implementation, the outputs that the test lists."""
    declared = _kernels_only(test)
    plan = declared.plan("output", OutputOptions(), device=None if place is None else device_of(place))
    plan, runs = with_able_kernels(plan, lambda able: [run_forward(able.sample, k) for k in able.kernels])
    verdict(plan, [result for result, _ in runs])
    slots = [declared.op.aliases.get(slot, slot) for slot in declared.outputs or ()]
    listed = (([n for slot in slots for n in declared.call.members(slot, outs)], outs) for _, outs in runs)
    return [[_encoded(test, outs[name]) for name in names or outs] for names, outs in listed]


def _values(gradient: Any) -> Array:
    """A gradient in double precision. It is never an integer, so uint16 means bfloat16 bits."""
    array = np.asarray(gradient)
    return doubled(from_bfloat16_bits(array) if array.dtype == np.uint16 else array)


def _declaration(
    test: TestCase, check: Function, by_position: Sequence[object], flags: Mapping[str, object]
) -> Declaration:
    return adapted(test, read_flags(check, by_position, flags))


def _kernels_only(test: TestCase) -> Declaration:
    """For a test that judges the results by itself."""
    return replace(adapted(test, {"check_eager": False}), reference=None)


def _dtype_specs(test: TestCase) -> list[Any]:
    return [spec for name in ("dtype", "output_dtype") if (spec := getattr(test, name, None)) is not None]


def _declares(test: TestCase, dtype: DType) -> bool:
    return dtype in map(declared_dtype, _dtype_specs(test))


def _encoded(test: TestCase, array: Array) -> Array:
    """bfloat16 as bits again, for a test that spells it that way."""
    as_bits = array.dtype == BFLOAT16 and any(as_dtype(spec) == np.uint16 for spec in _dtype_specs(test))
    return array.view(np.uint16) if as_bits else array
