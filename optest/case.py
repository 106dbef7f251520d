"""``OpTest``: a unittest shell that reads the declaration and calls a check."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from optest.compat.flags import read_modes
from optest.compat.paddle_methods import GRAD_PARAMETERS, OUTPUT_PARAMETERS, PaddleMethods
from optest.compat.reading import Declared
from optest.declaration import differentiable_inputs
from optest.report.signals import without_own_frames
from optest.results import Result
from optest.seeded_case import origin_of
from optest.verdict import comparison_verdict, edges_verdict

__unittest = True
__tracebackhide__ = True


class OpTest(PaddleMethods):
    """Declare ``op_type``, ``inputs`` and optionally ``attrs``, ``dtype``, ``outputs`` or ``reference``.

    Each check covers every implementation of the op that can run; ``implementations`` narrows that
    to the named ones. ``*modes`` and ``**flags`` are Paddle's, such as ``check_prim``.
    """

    @without_own_frames
    def check_output(
        self,
        atol: float | None = None,
        rtol: float | None = None,
        no_check_set: Any = None,
        equal_nan: bool | None = None,
        *modes: Any,
        implementations: Any = None,
        only_cpu: bool = False,
        **flags: Any,
    ) -> Result:
        """Compare forward with ``outputs``, ``reference`` and the op's other forms.

        The tolerance follows the dtype and the output's scale; ``atol`` and ``rtol`` each replace one term.
        """
        mode, declared = read_modes("check_output", modes, flags, OUTPUT_PARAMETERS), Declared.by(self)
        forms = declared.forms(mode, implementations, "cpu" if only_cpu else None)
        return declared.check_output(forms, atol, rtol, no_check_set, equal_nan)

    @without_own_frames
    def check_grad(
        self,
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
        only_cpu: bool = False,
        **flags: Any,
    ) -> Result:
        """Check backward's contract, formula and precision. It needs no step and no tolerance.

        Args:
            numeric_grad_delta: only the first step tried.
            in_place: the kernels may overwrite their arguments.
            max_relative_error: only loosens, as does the keyword ``atol``. A pass that needs them warns.
            user_defined_grads: also compare with these, the gradients of the outputs' mean.
            user_defined_grad_outputs: also use these cotangents; ``user_defined_grads`` then goes with them.
            exhaustive: also difference each element by itself.
            ties: with "strict", the gradients of tied elements must add up to their common slope.
        """
        mode, declared = read_modes("check_grad", modes, flags, GRAD_PARAMETERS), Declared.by(self)
        options = declared.grad_options(
            *(inputs_to_check, output_names, no_grad_set, user_defined_grads, user_defined_grad_outputs),
            delta=numeric_grad_delta,
            in_place=in_place,
            max_relative_error=max_relative_error,
            atol=mode.atol,
            exhaustive=exhaustive,
            ties=ties,
        )
        return declared.check_grad(
            declared.forms(mode, implementations, "cpu" if only_cpu else None), options
        )

    @without_own_frames
    def check_double_grad(
        self,
        inputs_to_check: Any,
        output_names: Any,
        no_grad_set: Any = None,
        *,
        max_relative_error: float | None = None,
        atol: float | None = None,
        exhaustive: bool = False,
        implementations: Any = None,
        only_cpu: bool = False,
        **flags: Any,
    ) -> Result:
        """Check the gradient of the backward, in each composite rule and framework kernel of the op."""
        parameters = (
            "no_grad_set",
            "max_relative_error",
            "atol",
            "exhaustive",
            "implementations",
            "only_cpu",
        )
        mode, declared = read_modes("check_double_grad", (), flags, parameters), Declared.by(self)
        mode = replace(mode, rule="if any") if mode.rule == "off" else mode
        options = declared.grad_options(
            inputs_to_check,
            output_names,
            no_grad_set,
            max_relative_error=max_relative_error,
            atol=atol,
            exhaustive=exhaustive,
        )
        forms = declared.forms(mode, implementations, "cpu" if only_cpu else None)
        return declared.check_grad(forms, options, order=2)

    @without_own_frames
    def check_edges(
        self,
        inputs_to_check: Any,
        output_names: Any,
        no_grad_set: Any = None,
        *,
        implementations: Any = None,
        only_cpu: bool = False,
        max_relative_error: float | None = None,
        atol: float | None = None,
        **flags: Any,
    ) -> Result:
        """Check outputs and gradients at hard variations of the inputs: zeros, ties, large and tiny values.

        It judges only points where the float64 forward is finite and the dtype can hold the result.
        The result's ``compared`` names the variations that were judged.
        """
        parameters = ("no_grad_set", "implementations", "only_cpu", "max_relative_error", "atol")
        mode, declared = read_modes("check_edges", (), flags, parameters), Declared.by(self)
        options = declared.grad_options(
            inputs_to_check, output_names, no_grad_set, max_relative_error=max_relative_error, atol=atol
        )
        forms = declared.forms(mode, implementations, "cpu" if only_cpu else None)
        return edges_verdict(declared.call.subject, forms, options, origin_of(self), declared.reference)

    @without_own_frames
    def compare_grad(
        self,
        inputs_to_check: Any = None,
        output_names: Any = None,
        no_grad_set: Any = None,
        *,
        implementations: Any = None,
        **flags: Any,
    ) -> Result:
        """Compare the implementations' gradients pairwise: by default of all floating inputs and outputs."""
        parameters = ("inputs_to_check", "output_names", "no_grad_set", "implementations")
        mode, declared = read_modes("compare_grad", (), flags, parameters), Declared.by(self)
        if inputs_to_check is None:
            inputs_to_check = differentiable_inputs(declared.call, no_grad_set)
        options = declared.grad_options(inputs_to_check, output_names, no_grad_set)
        forms = declared.forms(mode, implementations)
        return comparison_verdict(declared.call.subject, forms, options, origin_of(self))
