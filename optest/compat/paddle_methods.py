"""The methods that Paddle's tests call on OpTest besides its two checks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optest.backends import device_of, unavailable
from optest.checks.direct import mean_gradients
from optest.compat.bfloat16 import declared_dtype
from optest.compat.flags import Modes, read_modes
from optest.compat.reading import Declared, op_of
from optest.dtypes import BFLOAT16, FLOAT16, FLOAT64, Array, DType, from_bfloat16_bits, with_precision
from optest.errors import CheckError
from optest.report.signals import without_own_frames
from optest.results import Result
from optest.seeded_case import SeededCase

__unittest = True
__tracebackhide__ = True

OUTPUT_PARAMETERS = ("atol", "rtol", "no_check_set", "equal_nan", "implementations", "only_cpu")
GRAD_PARAMETERS = (
    "inputs_to_check",
    "output_names",
    "no_grad_set",
    "numeric_grad_delta",
    "in_place",
    "max_relative_error",
    "user_defined_grads",
    "user_defined_grad_outputs",
    "exhaustive",
    "ties",
    "implementations",
    "only_cpu",
)
# Below this share of a gradient's largest element, _assert_is_close no longer judges relatively.
SMALL_SHARE = 1e-3


class _Preset:
    """A class attribute that gives way to a mixin's, even one listed after OpTest."""

    def __init__(self, name: str, default: object) -> None:
        self.name, self.default = name, default

    def __get__(self, instance: Any, owner: Any) -> Any:
        later = super(PaddleMethods, owner if instance is None else instance)
        return getattr(later, self.name, self.default)


class PaddleMethods(SeededCase):
    # Paddle presets these, and tests read them without setting them.
    check_prim: Any = _Preset("check_prim", False)
    dtype: Any = _Preset("dtype", None)

    @without_own_frames
    def check_output_with_place(
        self,
        place: Any,
        atol: float | None = None,
        rtol: float | None = None,
        no_check_set: Any = None,
        equal_nan: bool | None = None,
        *modes: Any,
        implementations: Any = None,
        **flags: Any,
    ) -> Result:
        """``check_output`` for the implementations on ``place``."""
        mode, declared = (
            read_modes("check_output_with_place", modes, flags, OUTPUT_PARAMETERS),
            Declared.by(self),
        )
        forms = declared.forms(mode, implementations, device_of(place))
        return declared.check_output(forms, atol, rtol, no_check_set, equal_nan)

    @without_own_frames
    def check_grad_with_place(
        self,
        place: Any,
        inputs_to_check: Any,
        output_names: Any,
        no_grad_set: Any = None,
        numeric_grad_delta: float | None = None,
        in_place: bool | None = None,
        max_relative_error: float | None = None,
        user_defined_grads: Any = None,
        user_defined_grad_outputs: Any = None,
        *modes: Any,
        exhaustive: bool = False,
        ties: str = "any",
        implementations: Any = None,
        **flags: Any,
    ) -> Result:
        """``check_grad`` for the implementations on ``place``."""
        mode, declared = read_modes("check_grad_with_place", modes, flags, GRAD_PARAMETERS), Declared.by(self)
        options = declared.grad_options(
            *(inputs_to_check, output_names, no_grad_set, user_defined_grads, user_defined_grad_outputs),
            delta=numeric_grad_delta,
            in_place=in_place,
            max_relative_error=max_relative_error,
            atol=mode.atol,
            exhaustive=exhaustive,
            ties=ties,
        )
        return declared.check_grad(declared.forms(mode, implementations, device_of(place)), options)

    @without_own_frames
    def check_output_customized(
        self, checker: Callable[[list[Array]], object], custom_place: Any = None, *modes: Any, **flags: Any
    ) -> None:
        """Hand ``checker`` each implementation's outputs, as one list sorted by length."""
        read_modes("check_output_customized", modes, flags, ("checker", "custom_place"))
        if not callable(checker):
            raise TypeError(f"checker must be a function of the list of outputs, not {checker!r}")
        declared = Declared.by(self)
        device = None if custom_place is None else device_of(custom_place)
        forms = declared.forms(Modes(python_api=False), device=device)
        for outputs in declared.outputs_of(forms):
            checker(sorted(map(declared.encode, outputs), key=lambda array: len(array) if array.ndim else 0))

    @without_own_frames
    def check_output_with_place_customized(
        self, checker: Callable[[list[Array]], object], place: Any, *modes: Any, **flags: Any
    ) -> None:
        PaddleMethods.check_output_customized(self, checker, place, *modes, **flags)

    @without_own_frames
    def check_inplace_output_with_place(
        self, place: Any, no_check_set: Any = None, inplace_atol: float | None = None
    ) -> Result:
        """There is no separate in-place pass here, so this checks the output."""
        return PaddleMethods.check_output_with_place(self, place, inplace_atol, no_check_set=no_check_set)

    @staticmethod
    def np_dtype_to_base_dtype(input: Any) -> Any:
        return input

    np_dtype_to_fluid_dtype = np_dtype_to_base_dtype

    def is_bfloat16_op(self) -> bool:
        return _declares(self, BFLOAT16)

    def is_float16_op(self) -> bool:
        return _declares(self, FLOAT16)

    def _get_places(self) -> list[Any]:
        """The CPU, and each device on which the op has an implementation that can run."""
        others = op_of(self).implementations.values()
        devices = dict.fromkeys(
            impl.device for impl in others if impl.device != "cpu" and not unavailable(impl)
        )
        paddle = sys.modules.get("paddle")
        return [paddle.CPUPlace() if paddle else "cpu", *devices]

    @without_own_frames
    def _get_gradient(
        self,
        input_to_check: Any,
        place: Any,
        output_names: Any,
        no_grad_set: Any = None,
        user_defined_grad_outputs: Any = None,
        parallel: bool = False,
        **flags: Any,
    ) -> list[Array]:
        """Backward's gradients of the outputs' mean, or for the given cotangents."""
        read_modes("_get_gradient", (), flags, ())
        declared = Declared.by(self)
        options = declared.grad_options(
            input_to_check, output_names, no_grad_set, None, user_defined_grad_outputs
        )
        kernel = declared.forms(Modes(python_api=False), device=device_of(place)).kernels[0]
        return list(map(declared.encode, mean_gradients(declared.call.subject, kernel, options)))

    @without_own_frames
    def _assert_is_close(
        self,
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


def _values(gradient: Any) -> Array:
    """A gradient in double precision. It is never an integer, so uint16 means bfloat16 bits."""
    array = np.asarray(gradient)
    array = from_bfloat16_bits(array) if array.dtype == np.uint16 else array
    return array.astype(with_precision(array.dtype, FLOAT64))


def _declares(test: PaddleMethods, dtype: DType) -> bool:
    declared = (declared_dtype(getattr(test, name, None)) for name in ("dtype", "output_dtype"))
    return any(found is not None and found == dtype for found in declared)
