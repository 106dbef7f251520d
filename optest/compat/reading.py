"""Reads a test's attributes, Paddle's spellings included, when a check is called."""

from __future__ import annotations

import inspect
import os
import re
import unittest
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from optest import declaration
from optest.backends import python_api_kernel
from optest.call import Call
from optest.checks.direct import run_forward
from optest.checks.options import GradOptions, OutputOptions, switch
from optest.compat.bfloat16 import declared_dtype, decoder
from optest.compat.flags import Modes, without_hints, without_letters
from optest.declaration import Decode
from optest.dtypes import BFLOAT16, Array, as_dtype
from optest.errors import NEAR_SPELLING, name_list, unknown
from optest.forms import Forms, Selection, for_outputs, rule_of, select
from optest.kernel import Kernel
from optest.registry import OWN_KERNEL, Function, Op, Parameters, get_op
from optest.results import Result
from optest.seeded_case import origin_of, seed_of
from optest.verdict import conclude_forms, gradient_verdict, output_verdict

__unittest = True
__tracebackhide__ = True

RULE_KINDS = ("comp", "prim")


@dataclass(frozen=True)
class Declared:
    """What a test declares, read once for one check."""

    test: unittest.TestCase
    call: Call
    decode: Decode

    @classmethod
    def by(cls, test: unittest.TestCase) -> Declared:
        op, inputs = op_of(test), _required(test, "inputs")
        dtype = declared_dtype(getattr(test, "dtype", None))
        decode = decoder(op, dtype, declared_dtype(getattr(test, "output_dtype", None)))
        attrs = without_hints(op, getattr(test, "attrs", None))
        call = declaration.bind(
            op, inputs, attrs, dtype, seed_of(test), getattr(test, "outputs", None), decode
        )
        return cls(test, call, decode)

    @property
    def reference(self) -> Kernel | None:
        function = self._function("reference")
        return None if function is None else self.call.reference(function)

    def forms(self, modes: Modes, implementations: Any = None, device: str | None = None) -> Forms:
        test, api = self.test, None
        function = self._function("python_api") or self._function("public_python_api")
        if function and modes.python_api and not getattr(test, "use_custom_device", False):
            signature, framework = (
                getattr(test, name, None) for name in ("python_out_sig", "python_api_framework")
            )
            given = [
                name for name, value in (getattr(test, "attrs", None) or {}).items() if value is not None
            ]
            api = partial(python_api_kernel, self.call, function, signature, framework, given)
        kind = getattr(test, "prim_op_type", None)
        if kind is not None and kind not in RULE_KINDS:
            raise ValueError(unknown("prim_op_type", kind, RULE_KINDS))
        place = os.environ.get("OPTEST_PLACE", "").strip()
        if place not in ("", "reference"):
            raise ValueError(unknown("value of OPTEST_PLACE", place, ["reference"]))
        names = None if implementations is None else tuple(name_list(implementations, "implementations"))
        forms = select(self.call, Selection(names, device, bool(place and device), modes.rule, kind, api))
        if letter := _split_dtype(type(test)):
            trap = (
                f"parameterized_class set dtype to the letter {letter!r}; "
                'give it tuples, as in [("float32",), ("float64",)]'
            )
            return replace(forms, weaknesses=(trap, *forms.weaknesses))
        return forms

    def checked(self, inputs_to_check: Any, no_grad_set: Any) -> tuple[str, ...]:
        names = [*self.call.subject.inputs, *(slot.name for slot in self.call.op.inputs)]
        return declaration.checked_inputs(self.call, inputs_to_check, without_letters(no_grad_set, names))

    def grad_options(
        self,
        inputs_to_check: Any,
        output_names: Any,
        no_grad_set: Any = None,
        user_defined_grads: Any = None,
        user_defined_grad_outputs: Any = None,
        in_place: Any = None,
        **options: Any,
    ) -> GradOptions:
        checked = self.checked(inputs_to_check, no_grad_set)
        outputs = (
            None
            if output_names is None
            else declaration.output_names(self.call, output_names, "output_names")
        )
        read = partial(declaration.user_arrays, decode=self.decode)
        return GradOptions(
            checked,
            outputs,
            in_place=switch("in_place", in_place),
            numeric=self.call.op.numerically_differentiable,
            cotangents=read(user_defined_grad_outputs, outputs or (), "user_defined_grad_outputs"),
            expected=read(user_defined_grads, checked, "user_defined_grads"),
            **options,
        )

    def check_output(self, forms: Forms, atol: Any, rtol: Any, no_check_set: Any, equal_nan: Any) -> Result:
        call = self.call
        skipped = frozenset(declaration.output_names(call, no_check_set or (), "no_check_set"))
        options = OutputOptions(atol, rtol, skipped, switch("equal_nan", equal_nan))
        outputs, reference = getattr(self.test, "outputs", None), self.reference
        expected = declaration.expected_outputs(call.op, outputs, skipped, self.decode)
        has_truth = bool(expected or reference)
        forms = for_outputs(forms, call, getattr(self.test, "prim_op_type", None), has_truth)
        if not has_truth and call.op.forward_rule and [k.name for k in forms.kernels] == [OWN_KERNEL]:
            # With nothing else to compare, the decomposed forward vouches for the kernel.
            rule = rule_of(call, "comp")
            reference = rule and replace(rule, name="the composite rule")
        return output_verdict(call.subject, forms, options, origin_of(self.test), expected, reference)

    def check_grad(self, forms: Forms, options: GradOptions, order: int = 1) -> Result:
        origin = origin_of(self.test)
        return gradient_verdict(
            self.call.subject, forms, options, origin, order=order, reference=self.reference
        )

    def outputs_of(self, forms: Forms) -> list[list[Array]]:
        """Each kernel's outputs, for a test that judges them itself: those that it lists, or all."""
        subject, listed = self.call.subject, getattr(self.test, "outputs", None)
        results, outputs = [], []
        for kernel in forms.kernels:
            result, outs = run_forward(subject, kernel)
            slots = [self.call.op.aliases.get(slot, slot) for slot in listed or ()]
            names = [name for slot in slots for name in self.call.members(slot, outs)]
            results.append(result)
            outputs.append([outs[name] for name in names or outs])
        conclude_forms("output", results, subject, forms, origin_of(self.test))
        return outputs

    def encode(self, array: Array) -> Array:
        """bfloat16 as bits again, for a test that spells it that way."""
        spelt = (getattr(self.test, name, None) for name in ("dtype", "output_dtype"))
        as_bits = any(spec is not None and as_dtype(spec) == np.uint16 for spec in spelt)
        return array.view(np.uint16) if as_bits and array.dtype == BFLOAT16 else array

    def _function(self, name: str) -> Function | None:
        """A function set on the class is read unbound, unless it is written as a method."""
        function: object = getattr(self.test, name, None)
        if function is None:
            return None
        if inspect.ismethod(function) and function.__self__ is self.test:
            unbound = function.__func__
            if Parameters.of(unbound, 0).positional[:1] != ("self",):
                return unbound
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        return function


def op_of(test: unittest.TestCase) -> Op:
    op_type = _required(test, "op_type")
    return op_type if isinstance(op_type, Op) else get_op(op_type)


def _split_dtype(cls: type) -> str | None:
    """The letter that ``parameterized_class("dtype", ["float32"])`` leaves of the dtype's name."""
    dtype = vars(cls).get("dtype")
    is_letter = isinstance(dtype, str) and len(dtype) == 1
    return dtype if is_letter and re.search(r"_\d+_\w$", cls.__name__) else None


def _required(test: unittest.TestCase, name: str) -> Any:
    value = getattr(test, name, None)
    if value is None:
        from difflib import get_close_matches

        near = get_close_matches(name, [n for n in dir(test) if n != name], n=1, cutoff=NEAR_SPELLING)
        hint = f" (it has {near[0]!r})" if near else ""
        raise ValueError(f"{type(test).__name__} declares no {name}{hint}: set self.{name} in setUp")
    return value
