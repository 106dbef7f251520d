"""``OpTest``: a ``TestCase`` whose checks read its declaration into a plan, and run that."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from optest.compat import paddle_methods as paddle
from optest.compat import places
from optest.compat.adapting import adapted
from optest.compat.flags import read_flags
from optest.core.errors import Names
from optest.core.op import Framework, Function, Op, RuleKind
from optest.core.options import Loosening, Mode, Ties, UserArrays, read_modes
from optest.core.precision import PrecisionLike
from optest.core.result import Result
from optest.declare.declaration import Declaration
from optest.declare.seeded_case import SeededCase
from optest.declare.updated import with_updated_arguments
from optest.report.signals import without_own_frames
from optest.run import run

__unittest = True

# By slot: an array, or for a list slot its (name, array) pairs.
Slots: TypeAlias = Mapping[str, ArrayLike | Sequence[tuple[str, ArrayLike]] | None]


class _Preset:
    """A class attribute that gives way to a mixin's, even one listed after OpTest."""

    def __init__(self, name: str, default: object) -> None:
        self.name, self.default = name, default

    def __get__(self, instance: Any, owner: Any) -> Any:
        return getattr(super(OpTest, owner if instance is None else instance), self.name, self.default)


class OpTest(SeededCase):
    """Declare ``op_type``, ``inputs`` and optionally ``attrs``, ``dtype``, ``outputs`` or ``reference``.

    Each check covers every implementation of the op that can run; ``implementations`` narrows that
    to the named ones. ``*by_position`` and ``**flags`` are Paddle's, such as ``check_prim``.
    ``max_calls`` is the most calls of each implementation, in a sweep for each case, as for ``gradcheck``.
    """

    op_type: str | Op
    inputs: Slots  # a framework's tensors will do too
    attrs: Mapping[str, Any] | None
    outputs: Slots | None
    reference: Function | None
    output_dtype: DTypeLike | None
    prim_op_type: RuleKind | None
    python_api: Function | None
    public_python_api: Function | None
    python_out_sig: Sequence[str] | None
    python_api_framework: Framework | None
    use_custom_device: bool
    # Paddle's tests read these without setting them.
    dtype: DTypeLike | None = _Preset("dtype", None)  # type: ignore[assignment]
    check_prim: bool = _Preset("check_prim", False)  # type: ignore[assignment]
    check_prim_pir: bool = _Preset("check_prim_pir", False)  # type: ignore[assignment]
    check_pir_onednn: bool = _Preset("check_pir_onednn", False)  # type: ignore[assignment]

    @without_own_frames
    def check_output(
        self,
        atol: float | None = None,
        rtol: float | None = None,
        no_check_set: Names | None = None,
        equal_nan: bool | None = None,
        *by_position: object,
        in_place: bool | Names | None = None,
        implementations: Names | None = None,
        only_cpu: bool = False,
        precision: PrecisionLike | None = None,
        max_calls: int | None = None,
        **flags: object,
    ) -> Result:
        """Compare forward with ``outputs``, ``reference`` and the op's other implementations.

        It needs no tolerance. If ``atol`` or ``rtol`` is given, each element may be off by that much.
        ``precision`` is the narrowest arithmetic that the kernels may use inside, as for ``compare``.
        With ``in_place`` they may overwrite their arguments, or those that it names.
        """
        declared = _declaration(self, "check_output", by_position, flags)
        options = declared.output_options(atol, rtol, no_check_set, equal_nan)
        device = "cpu" if only_cpu else None
        plan = declared.plan("output", options, implementations, device, precision, max_calls, in_place)
        return run(with_updated_arguments(plan))

    @without_own_frames
    def check_grad(
        self,
        inputs_to_check: Names | None = None,
        output_names: Names | None = None,
        no_grad_set: Names | None = None,
        numeric_grad_delta: float | None = None,
        in_place: bool | Names | None = None,
        max_relative_error: float | None = None,
        user_defined_grads: UserArrays | None = None,
        user_defined_grad_outputs: UserArrays | None = None,
        *by_position: object,
        atol: float | None = None,
        exhaustive: bool = False,
        ties: Ties = "any",
        modes: Sequence[Mode] | None = None,
        implementations: Names | None = None,
        only_cpu: bool = False,
        precision: PrecisionLike | None = None,
        max_calls: int | None = None,
        **flags: object,
    ) -> Result:
        """Check backward's contract, formula and precision. It needs no step and no tolerance.

        By default it covers all floating inputs and outputs.

        Args:
            numeric_grad_delta: only the first step tried.
            in_place: the kernels may overwrite their arguments, or those that it names.
            max_relative_error: only loosens, as does ``atol``. A pass that needs them warns.
            user_defined_grads: also compare with these, the gradients of the outputs' mean.
            user_defined_grad_outputs: also use these cotangents; ``user_defined_grads`` then goes with them.
            exhaustive: also difference each element by itself.
            ties: with "strict", the gradients of tied elements must add up to their common slope.
            modes: any of "reverse", "forward" and "vmap". The last two are for PyTorch's and JAX's kernels.
        """
        declared = _declaration(self, "check_grad", by_position, flags)
        options = declared.grad_options(
            *(inputs_to_check, output_names, no_grad_set, user_defined_grads, user_defined_grad_outputs),
            delta=numeric_grad_delta,
            in_place=in_place,
            max_relative_error=max_relative_error,
            atol=atol,
            exhaustive=exhaustive,
            ties=ties,
            modes=read_modes(modes),
        )
        device = "cpu" if only_cpu else None
        return run(declared.plan("gradient", options, implementations, device, precision, max_calls))

    @without_own_frames
    def check_double_grad(
        self,
        inputs_to_check: Names | None = None,
        output_names: Names | None = None,
        no_grad_set: Names | None = None,
        *,
        max_relative_error: float | None = None,
        atol: float | None = None,
        exhaustive: bool = False,
        ties: Ties = "any",
        in_place: bool | Names | None = None,
        implementations: Names | None = None,
        only_cpu: bool = False,
        precision: PrecisionLike | None = None,
        max_calls: int | None = None,
        **flags: object,
    ) -> Result:
        """Check the gradient of the backward, in each composite rule and framework kernel of the op."""
        declared = _declaration(self, "check_double_grad", (), flags)
        options = declared.grad_options(
            *(inputs_to_check, output_names, no_grad_set),
            max_relative_error=max_relative_error,
            atol=atol,
            exhaustive=exhaustive,
            ties=ties,
            in_place=in_place,
        )
        device = "cpu" if only_cpu else None
        return run(declared.plan("double gradient", options, implementations, device, precision, max_calls))

    @without_own_frames
    def check_edges(
        self,
        inputs_to_check: Names | None = None,
        output_names: Names | None = None,
        no_grad_set: Names | None = None,
        *,
        implementations: Names | None = None,
        only_cpu: bool = False,
        max_relative_error: float | None = None,
        atol: float | None = None,
        precision: PrecisionLike | None = None,
        ties: Ties = "any",
        order: Literal[1, 2] = 1,
        in_place: bool | Names | None = None,
        skip: Names = (),
        max_calls: int | None = None,
        **flags: object,
    ) -> Result:
        """Check outputs and gradients at hard variations of the inputs: zeros, ties, large and tiny values.

        It is the part of ``check_sweep`` that varies values. The result's ``compared`` names the variations
        that were judged.
        """
        from optest.sweeping.of_test import DeclaredSweep
        from optest.sweeping.subject import Settings

        names, loosening = (inputs_to_check, output_names, no_grad_set), Loosening(max_relative_error, atol)
        where = implementations, "cpu" if only_cpu else None, precision
        declare = partial(_with_attrs, self, "check_edges", flags)
        settings = Settings.for_edges(skip, ties, max_calls)
        return DeclaredSweep(declare, *names, settings, order, *where, loosening, in_place).run()

    @without_own_frames
    def check_sweep(
        self,
        inputs_to_check: Names | None = None,
        output_names: Names | None = None,
        no_grad_set: Names | None = None,
        *,
        sizes: Mapping[str, Iterable[int]] | None = None,
        attrs: Mapping[str, Sequence[Any]] | None = None,
        skip: Names = (),
        max_cases: int | None = None,
        max_elements: int | None = None,
        modes: Sequence[Mode] | None = None,
        order: Literal[1, 2] = 1,
        ties: Ties = "strict",
        in_place: bool | Names | None = None,
        implementations: Names | None = None,
        only_cpu: bool = False,
        max_relative_error: float | None = None,
        atol: float | None = None,
        precision: PrecisionLike | None = None,
        max_calls: int | None = None,
        **flags: object,
    ) -> Result:
        """Check outputs and gradients at other sizes, ranks, attrs, values and orders of calls.

        Axes of equal length count as one size, which has the name of the first, such as ``"X.shape[1]"``.
        ``attrs`` lists the values of some attrs, and the others stay as the test declares them.
        """
        from optest.sweeping.of_test import DeclaredSweep
        from optest.sweeping.subject import Settings

        settings = Settings.read(skip, max_cases, max_elements, modes, ties, max_calls)
        names, loosening = (inputs_to_check, output_names, no_grad_set), Loosening(max_relative_error, atol)
        where = implementations, "cpu" if only_cpu else None, precision
        declare = partial(_with_attrs, self, "check_sweep", flags)
        return DeclaredSweep(declare, *names, settings, order, *where, loosening, in_place).run(sizes, attrs)

    @without_own_frames
    def compare_grad(
        self,
        inputs_to_check: Names | None = None,
        output_names: Names | None = None,
        no_grad_set: Names | None = None,
        *,
        implementations: Names | None = None,
        precision: PrecisionLike | None = None,
        max_calls: int | None = None,
        **flags: object,
    ) -> Result:
        """Compare the implementations' gradients pairwise: by default of all floating inputs and outputs."""
        declared = _declaration(self, "compare_grad", (), flags)
        options = declared.grad_options(inputs_to_check, output_names, no_grad_set)
        return run(declared.plan("comparison", options, implementations, None, precision, max_calls))

    # Paddle's other methods.
    check_output_with_place = paddle.check_output_with_place
    check_grad_with_place = paddle.check_grad_with_place
    check_output_customized = paddle.check_output_customized
    check_output_with_place_customized = paddle.check_output_with_place_customized
    check_inplace_output_with_place = paddle.check_inplace_output_with_place
    is_bfloat16_op = paddle.is_bfloat16_op
    is_float16_op = paddle.is_float16_op
    np_dtype_to_base_dtype = np_dtype_to_fluid_dtype = staticmethod(paddle.np_dtype_to_base_dtype)
    _get_places = places._get_places
    _get_gradient = paddle._get_gradient
    _assert_is_close = paddle._assert_is_close


# As they are defined here, whatever a user's wrapper puts in their place.
_METHODS = dict(vars(OpTest))


def _declaration(
    test: OpTest, check: str, by_position: Sequence[object], flags: Mapping[str, object]
) -> Declaration:
    """Only a test that uses something of Paddle's goes through ``compat``."""
    has_api = hasattr(test, "python_api") or hasattr(test, "public_python_api")
    has_places = getattr(test._get_places, "__func__", None) is not _METHODS["_get_places"]
    if not (by_position or flags or has_api or has_places):
        declared = Declaration.of(test)
        if not (isinstance(declared.attrs, Mapping) and declared.attrs.keys() - declared.op.parameters.attrs):
            return declared
    return adapted(test, read_flags(_METHODS[check], by_position, flags))


def _with_attrs(
    test: OpTest, check: str, flags: Mapping[str, object], attrs: Mapping[str, Any]
) -> Declaration:
    if attrs:
        test, own = copy.copy(test), getattr(test, "attrs", None)
        test.attrs = {**own, **attrs} if isinstance(own, Mapping) else attrs if own is None else own
    return _declaration(test, check, (), flags)
