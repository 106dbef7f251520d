"""Reads a test's attributes when a check is called, and makes the check's plan from them."""

from __future__ import annotations

import inspect
import os
import re
import unittest
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np

from optest.composite import rule_kernel
from optest.core.call import Call
from optest.core.dtypes import DType
from optest.core.errors import NEAR_SPELLING, Names, name_list, unknown
from optest.core.op import Function, Op, Parameters, RuleKind
from optest.core.options import GradOptions, OutputOptions, read_in_place, require_count, switch
from optest.core.plan import Origin, Plan
from optest.core.precision import PrecisionLike, read_precision
from optest.core.result import CheckName
from optest.declare import arrays, names
from optest.declare.bits import Decode, as_is, declared_dtype, decoder
from optest.declare.implementations import Selection, with_kernels
from optest.declare.misspelt import attributes_of, misspelt
from optest.declare.references import declared_reference
from optest.declare.registry import get_op
from optest.declare.seeded_case import origin_of, seed_of
from optest.ops import is_builtin

__unittest = True


@dataclass(frozen=True)
class Declaration:
    """What a test declares. ``inputs``, ``attrs`` and ``outputs`` are as it wrote them, until ``call``."""

    op: Op
    inputs: Any
    attrs: Any
    seed: int
    origin: Origin
    dtype: DType | None = None
    outputs: Any = None
    reference: Callable[[], Function | None] | None = None  # read only by a check that uses it
    decode: Decode = as_is
    selection: Selection = field(default_factory=Selection)
    atol: float | None = None  # a gradient check's, where it came by position among Paddle's flags
    weaknesses: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)  # all that the test has, meant for us or not

    @classmethod
    def of(cls, test: unittest.TestCase, op: Op | None = None) -> Declaration:
        """``op`` stands in for a registered one."""
        op, dtype = op or op_of(test), declared_dtype(getattr(test, "dtype", None))
        kind = getattr(test, "prim_op_type", None)
        if kind is not None and kind not in get_args(RuleKind):
            raise ValueError(unknown("prim_op_type", kind, get_args(RuleKind)))
        place = os.environ.get("OPTEST_PLACE", "").strip()
        if place not in ("", "reference"):
            raise ValueError(unknown("value of OPTEST_PLACE", place, ["reference"]))
        return cls(
            op,
            _required(test, "inputs") if op.inputs else getattr(test, "inputs", {}),
            getattr(test, "attrs", None),
            seed_of(test),
            origin_of(test),
            dtype,
            getattr(test, "outputs", None),
            partial(function_of, test, "reference"),
            decoder(op, dtype, declared_dtype(getattr(test, "output_dtype", None))),
            Selection(stand_in=bool(place), rule_kind=kind),
            weaknesses=_split_dtype(type(test)),
            attributes=attributes_of(test),
        )

    @cached_property
    def call(self) -> Call:
        return arrays.bind(self.op, self.inputs, self.attrs, self.dtype, self.seed, self.outputs, self.decode)

    def output_options(
        self, atol: float | None, rtol: float | None, no_check_set: Names | None, equal_nan: bool | None
    ) -> OutputOptions:
        skipped = frozenset(names.output_names(self.call, no_check_set or (), "no_check_set"))
        expected = arrays.expected_outputs(self.op, self.outputs, skipped, self.decode)
        is_stable = np.array_equal(self.call.attrs.get("stable", False), True)
        return OutputOptions(atol, rtol, skipped, switch("equal_nan", equal_nan), expected, is_stable)

    def grad_options(
        self,
        inputs_to_check: Names | None,
        output_names: Names | None,
        no_grad_set: Names | None = None,
        user_defined_grads: Any = None,
        user_defined_grad_outputs: Any = None,
        *,
        in_place: bool | Names | None = None,
        atol: float | None = None,
        **options: Any,
    ) -> GradOptions:
        """``options`` are the other fields of ``GradOptions``."""
        if atol is not None and self.atol is not None:
            raise TypeError("check_grad() got two values for 'atol'")
        call, read = self.call, partial(arrays.user_arrays, decode=self.decode)
        if inputs_to_check is None:
            inputs_to_check = names.differentiable_inputs(call, no_grad_set)
        checked = names.checked_inputs(call, inputs_to_check, no_grad_set)
        outputs = None if output_names is None else names.output_names(call, output_names, "output_names")
        return GradOptions(
            checked,
            outputs,
            atol=self.atol if atol is None else atol,
            in_place=call.overwritable(read_in_place(in_place)),
            numeric=self.op.numerically_differentiable,
            cotangents=read(user_defined_grad_outputs, outputs or (), "user_defined_grad_outputs"),
            expected=read(user_defined_grads, checked, "user_defined_grads"),
            **options,
        )

    def plan(
        self,
        check: CheckName,
        options: OutputOptions | GradOptions,
        implementations: Names | None = None,
        device: str | None = None,
        precision: PrecisionLike | None = None,
        max_calls: int | None = None,
        in_place: bool | Names | None = None,
    ) -> Plan:
        require_count("max_calls", max_calls)
        call = self.call
        chosen = None if implementations is None else tuple(name_list(implementations, "implementations"))
        allowed = call.overwritable(read_in_place(in_place))
        selection = replace(
            self.selection, names=chosen, precision=read_precision(precision), in_place=allowed
        )
        if device:
            selection = replace(selection, devices=lambda: [device])
        elif check == "comparison":  # it is across devices
            selection = replace(selection, devices=None)
        if check == "double gradient" and selection.rule == "off":
            selection = replace(selection, rule="if any")
        function = self.reference() if self.reference and check != "comparison" else None
        reference = None if function is None else declared_reference(call, function, arrays.home(self.inputs))
        plan = Plan(
            check,
            call.sample,
            (),
            options,
            self.origin,
            reference=reference,
            forward_rule=partial(rule_kernel, call, "comp") if self.op.forward_rule else None,
            weaknesses=(*self.weaknesses, *misspelt(self.attributes, call, reads_outputs=check == "output")),
            max_calls=max_calls,
            is_builtin=is_builtin(self.op),
        )
        return with_kernels(plan, call, selection)


def function_of(test: unittest.TestCase, name: str) -> Function | None:
    """A function set on the class is read unbound, unless it is written as a method."""
    function: object = getattr(test, name, None)
    if function is None:
        return None
    if inspect.ismethod(function) and function.__self__ is test:
        unbound = function.__func__
        if Parameters.of(unbound, 0).positional[:1] != ("self",):
            return unbound
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    return function


def op_of(test: unittest.TestCase) -> Op:
    op_type = _required(test, "op_type")
    return op_type if isinstance(op_type, Op) else get_op(op_type)


def _split_dtype(cls: type) -> tuple[str, ...]:
    """A warning, where ``parameterized_class("dtype", ["float32"])`` left one letter of the name."""
    dtype = vars(cls).get("dtype")
    if not (isinstance(dtype, str) and len(dtype) == 1 and re.search(r"_\d+_\w$", cls.__name__)):
        return ()
    advice = 'give it tuples, as in [("float32",), ("float64",)]'
    return (f"parameterized_class set dtype to the letter {dtype!r}; {advice}",)


def _required(test: unittest.TestCase, name: str) -> Any:
    value = getattr(test, name, None)
    if value is None:
        from difflib import get_close_matches

        near = get_close_matches(name, [n for n in dir(test) if n != name], n=1, cutoff=NEAR_SPELLING)
        hint = f" (it has {near[0]!r})" if near else ""
        raise ValueError(f"{type(test).__name__} declares no {name}{hint}: set self.{name} in setUp")
    return value
