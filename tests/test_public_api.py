"""Programs written against a released version keep working. The lists here may grow, but never change."""

import dataclasses
import inspect
import sys
import typing
import unittest
from operator import attrgetter

import numpy as np
from parameterized import parameterized

import optest
import optest.compat
from optest.core.result import Failure
from tests.support.cases import Case, square, square_grad

GRAD = (
    "inputs_to_check, output_names, no_grad_set=None, numeric_grad_delta=None, in_place=None, "
    "max_relative_error=None, user_defined_grads=None, user_defined_grad_outputs=None, *modes, "
    "exhaustive=False, ties='any', implementations=None"
)
OUTPUT = "atol=None, rtol=None, no_check_set=None, equal_nan=None, *modes, implementations=None"
LATER = (
    "self, inputs_to_check, output_names, no_grad_set=None, *, max_relative_error=None, atol=None, "
    "implementations=None, only_cpu=False"
)
# Version 0.1.0.
SIGNATURES = {
    "GradientChecker.check_grad": "self, op, inputs, inputs_to_check, output_name, no_grad_set=None, "
    "only_cpu=False, in_place=False, max_relative_error=None",
    "GradientChecker.compare_grad": "self, op, inputs, no_grad_set=None",
    "Op": "name, forward, inputs, outputs, *, dtypes, exact, contiguous, in_place, "
    "numerically_differentiable, ignored_attrs, aliases",
    "Op.backward": "self, kernel",
    "Op.bind_attrs": "self, given",
    "Op.composite": "self, rule",
    "Op.composite_backward": "self, rule",
    "Op.implementation": "self, name=None, *, framework='numpy', device='cpu', dtypes=None, "
    "contiguous=False, in_place=False, replace=False",
    "OpTest._assert_is_close": "self, numeric_grads, analytic_grads, names, max_relative_error, "
    "msg_prefix='', atol=None",
    "OpTest._get_gradient": "self, input_to_check, place, output_names, no_grad_set=None, "
    "user_defined_grad_outputs=None, parallel=False, **flags",
    "OpTest._get_places": "self",
    "OpTest.check_double_grad": f"{LATER}, exhaustive=False, **flags",
    "OpTest.check_edges": f"{LATER}, **flags",
    "OpTest.check_grad": f"self, {GRAD}, only_cpu=False, **flags",
    "OpTest.check_grad_with_place": f"self, place, {GRAD}, **flags",
    "OpTest.check_inplace_output_with_place": "self, place, no_check_set=None, inplace_atol=None",
    "OpTest.check_output": f"self, {OUTPUT}, only_cpu=False, **flags",
    "OpTest.check_output_customized": "self, checker, custom_place=None, *modes, **flags",
    "OpTest.check_output_with_place": f"self, place, {OUTPUT}, **flags",
    "OpTest.check_output_with_place_customized": "self, checker, place, *modes, **flags",
    "OpTest.compare_grad": "self, inputs_to_check=None, output_names=None, no_grad_set=None, *, "
    "implementations=None, **flags",
    "OpTest.is_bfloat16_op": "self",
    "OpTest.is_float16_op": "self",
    "OpTest.np_dtype_to_base_dtype": "input",
    "OpTest.np_dtype_to_fluid_dtype": "input",
    "Result": "check, op, dtype, implementation, inputs=(), outputs=(), compared=(), dtypes=(), "
    "resolution=None, kinks=0, unverified=0, calls=0, weaknesses=(), not_run=None, failure=None, "
    "implementations=()",
    "convert_float_to_uint16": "float_list, data_format='NCHW'",
    "convert_uint16_to_float": "in_list",
    "create_op": "op_type, **attrs",
    "get_numeric_gradient": "op, input_values, output_name, input_to_check, delta=0.005, local_scope=None, "
    "in_place=False",
    "get_op": "name",
    "gradcheck": "fn, args, kwargs=None, *, backward=None, inputs_to_check=None, output_names=None, order=1, "
    "max_relative_error=None, atol=None, exhaustive=False, ties='any', contiguous=False, in_place=False",
    "list_ops": "",
    "register_op": "name, inputs, outputs=('Out',), *, dtypes=None, exact=(), contiguous=False, "
    "in_place=False, numerically_differentiable=True, ignored_attrs=(), aliases=None, replace=False",
    "skip_check_grad_ci": "reason=None",
    "compat._set_use_system_allocator": "value=None",
    "compat.paddle_static_guard": "",
    "compat.randomize_probability": "batch_size, class_num, dtype='float32'",
    "compat.skip_check_inplace_ci": "reason=None",
}
PRIMITIVES = (
    "abs astype cast concat constant cos cumsum elementwise_add elementwise_div elementwise_max "
    "elementwise_min elementwise_mul elementwise_pow elementwise_sub equal exp expand_v2 flip gather "
    "integers log matmul_v2 pad put_along_axis reduce_max reduce_min reduce_sum reshape reshape2 rsqrt "
    "sigmoid sin slice sqrt take_along_axis tanh transpose2 where"
)
FAILURE_FIELDS = "kind summary tensor index actual expected allowed source at extent cause notes error_map"


def broken(released, function):
    """The parameters for which a call that suited ``released`` would fail now, or mean something else."""
    old, new = (
        # No call can name a parameter with one star.
        {
            "*" if p.kind is p.VAR_POSITIONAL else name: p
            for name, p in inspect.signature(f).parameters.items()
        }
        for f in (eval(f"lambda {released}: 0"), function)
    )
    found = [name for name, p in new.items() if name not in old and p.default is p.empty]
    for name, was in old.items():
        now = new.get(name)
        if not now or now.kind != was.kind or was.default not in (was.empty, now.default):
            found.append(name)
        elif was.kind <= was.VAR_POSITIONAL and list(old).index(name) != list(new).index(name):
            found.append(f"the position of {name}")
    return found


class TestReleased(unittest.TestCase):
    def test_names(self):
        top = {name.partition(".")[0] for name in SIGNATURES} - {"compat"}
        self.assertLessEqual(top | {"CheckError", "WeakCheckWarning", "prim"}, set(optest.__all__))
        compat = {name.removeprefix("compat.") for name in SIGNATURES if name.startswith("compat.")}
        self.assertLessEqual(compat, set(optest.compat.__all__))
        self.assertLessEqual(set(PRIMITIVES.split()), set(dir(optest.prim)))

    @parameterized.expand(SIGNATURES.items())
    def test_signature(self, name, released):
        self.assertEqual(broken(released, attrgetter(name)(optest)), [])

    def test_a_change_would_show(self):
        self.assertEqual(broken("a, b=1, *, c=2", lambda a, b=1, new=0, *, other=0, c=2: 0), [])
        for changed in (lambda a: 0, lambda a, b=2: 0, lambda a, new=0, b=1: 0, lambda a, b=1, *, new: 0):
            self.assertNotEqual(broken("a, b=1", changed), [])

    def test_fields(self):
        self.assertLessEqual(set(FAILURE_FIELDS.split()), {f.name for f in dataclasses.fields(Failure)})
        result = optest.Result("output", "relu", "float32", "numpy")
        changes = {}, {"weaknesses": ("why",)}, {"not_run": "why"}, {"failure": Failure("output", "why")}
        statuses = [dataclasses.replace(result, **change).status for change in changes]
        self.assertEqual(statuses, ["passed", "weak", "not run", "failed"])

    def test_base_classes(self):
        self.assertTrue(issubclass(optest.CheckError, AssertionError))
        self.assertTrue(issubclass(optest.WeakCheckWarning, UserWarning))
        self.assertTrue(issubclass(optest.OpTest, unittest.TestCase))
        self.assertTrue(issubclass(optest.GradientChecker, unittest.TestCase))


def modules_called(call):
    seen = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_globals.get("__name__", "")))
    try:
        call()
    finally:
        sys.setprofile(before)
    return {name for name in seen if name.startswith("optest.")}


class TestOnePath(Case):
    def test_every_door_runs_the_same_checks(self):
        op, x = self.use_square(), self.inputs["X"]
        doors = (
            lambda: self.check_grad("X", "Out"),
            lambda: self.check_grad_with_place("cpu", "X", "Out"),
            lambda: optest.gradcheck(square, x, backward=square_grad()),
            lambda: optest.GradientChecker().check_grad(op, self.inputs, "X", "Out"),
        )
        engine = ("optest.run", "optest.checks", "optest.numerics", "optest.core.runner")
        first, *others = (
            {name for name in modules_called(door) if name.startswith(engine)} for door in doors
        )
        self.assertIn("optest.run", first)
        self.assertEqual(others, [first] * 3)

    def test_a_plain_pass_calls_nothing_of_paddles_and_no_hypothesis(self):
        self.op_type, self.inputs, self.reference = "tanh", {"X": np.random.rand(9)}, np.tanh
        called = modules_called(lambda: (self.check_output(), self.check_grad("X", "Out")))
        self.assertEqual(
            [name for name in called if name.startswith(("optest.compat", "optest.diagnosis."))], []
        )

    def test_the_declaration_is_typed(self):
        declared = typing.get_type_hints(optest.OpTest)
        self.assertLessEqual({"op_type", "inputs", "attrs", "outputs", "dtype", "reference"}, set(declared))
        for check in (optest.OpTest.check_output, optest.OpTest.check_grad):
            self.assertNotIn(typing.Any, typing.get_type_hints(check).values())
