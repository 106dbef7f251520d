"""What a rule may do with a traced value, and what it is refused."""

import math
import operator
import re
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import OpTest, get_op, prim, register_op
from optest.composite.primitives import PRIMITIVES, declare
from optest.composite.traced import values
from optest.declare import registry

X = np.array([[-1.5, 0.0, 2.0], [0.5, 2.0, np.nan]], np.float32)
Y = np.array([0.5, -3.0, 2.0], np.float32)


class TestPrimitives(unittest.TestCase):
    def test_they_are_registered_ops(self):
        for name in ("equal", "where", "pad", "cumsum", "put_along_axis"):
            self.assertIs(getattr(prim, name), registry.BUILTINS[name])
            self.assertIn(name, dir(prim))

    def test_naming_one_twice(self):
        with self.assertRaisesRegex(ValueError, "'exp' is declared twice"):
            declare("exp", "log", "exp")

    def test_naming_no_op(self):
        with self.assertRaisesRegex(ValueError, "'cumsun'.*did you mean 'cumsum'"):
            declare("cumsun")

    def test_reaching_for_another_op(self):
        with self.assertRaisesRegex(ValueError, "unknown primitive 'reduce_mean'; did you mean 'reduce_"):
            prim.reduce_mean(X)
        self.assertFalse(hasattr(prim, "softmax"))

    def test_the_page_lists_them(self):
        page = (Path(__file__).parents[2] / "docs" / "composite.md").read_text("utf-8")
        section = page.split("## Primitives")[1].split("\n## ")[0]
        listed = re.findall(
            r"`(\w+)`", "".join(line for line in section.splitlines() if line.startswith("|"))
        )
        self.assertCountEqual(listed, PRIMITIVES)

    def test_each_gradient_can_be_differentiated_again(self):
        lacking = [name for name, op in PRIMITIVES.items() if op.backward_kernel and not op.backward_rule]
        self.assertEqual(lacking, [])


class TestOperators(unittest.TestCase):
    def assert_same(self, traced, expected):
        self.assertEqual((traced.dtype, traced.shape), (expected.dtype, expected.shape))
        np.testing.assert_allclose(values(traced).astype(complex), expected.astype(complex), rtol=1e-6)

    @parameterized.expand(["add", "sub", "mul", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge"])
    def test_binary(self, name):
        apply, x = getattr(operator, name), prim.constant(X)
        # A constant takes the traced value's dtype, whichever side it is on.
        scalars = [(number, np.float32(number)) for number in (2, 0.5, np.float64(2))]
        for other, plain in [(prim.constant(Y), Y), (Y.astype(np.float64), Y), *scalars]:
            with np.errstate(all="ignore"):
                self.assert_same(apply(x, other), apply(X, plain))
                self.assert_same(apply(other, x), apply(plain, X))

    def test_the_others(self):
        x = prim.constant(X)
        self.assert_same(-x, -X)
        self.assert_same(abs(x), abs(X))
        self.assert_same(x @ Y, X @ Y)
        self.assert_same(Y[:2] @ x, Y[:2] @ X)
        self.assert_same(~(x > 0) & (x > -1) | (x == 2), ~(X > 0) & (X > -1) | (X == 2))

    def test_what_is_known(self):
        x = prim.constant(X)
        self.assertEqual((x.shape, x.ndim, x.size, x.dtype), ((2, 3), 2, 6, np.float32))

    def test_constants_beside_a_mask_take_the_dtype_that_was_compared(self):
        x = prim.constant(Y, "float16")
        self.assert_same(prim.where(x > 0, 1.0, 0.25), np.array([1, 0.25, 1], np.float16))

    def test_integers(self):
        n = prim.constant([3, -7], "int8")
        self.assert_same(n + 1, np.array([4, -6], np.int8))
        self.assert_same(n / 2, np.array([1.5, -3.5]))
        self.assert_same(n == 259, np.array([False, False]))
        self.assertEqual(prim.integers(None, n, 5), [3, -7])
        self.assertEqual(prim.integers(None, 5), [5])

    @parameterized.expand([((2, 0, 3), (0, 0)), ((0, 3), (3, 0)), ((4, 0), (0, 5)), ((1, 1), ())])
    def test_reshape_takes_a_zero_literally(self, before, after):
        self.assertEqual(prim.reshape(prim.constant(np.zeros(before)), after).shape, after)

    @parameterized.expand(
        [
            ("attr", lambda x: prim.reduce_sum(x, keepdim=True), ValueError, "did you mean 'keep_dim'"),
            ("positional", lambda x: prim.reduce_sum(x, 1), TypeError, "attrs by name, but got 2 inputs"),
            ("operand", lambda x: x + "1", TypeError, "numbers and arrays, not '1'"),
            ("mask", lambda x: x & (x > 0), TypeError, "& takes bools, not float32"),
            ("zero", lambda x: prim.reshape(x, (0, 3)), ValueError, "cannot reshape"),
            ("untraced", lambda x: prim.astype(Y, "float16"), TypeError, "takes a traced value"),
        ]
    )
    def test_misuse(self, _, use, error, text):
        with self.assertRaisesRegex(error, text):
            use(prim.constant(X))


def assign(x):
    np.zeros(x.shape)[...] = x


def accumulate(x):
    total = np.zeros(x.shape)
    total += x


ESCAPES = [
    ("op", lambda x: get_op("relu")(x), "op 'relu', which is not a primitive"),
    ("op_with_a_list", lambda x: get_op("sum")([x, x]), "op 'sum', which is not a primitive"),
    ("ufunc", np.exp, "numpy.exp"),
    ("binary_ufunc", lambda x: np.multiply(2, x), "numpy.multiply"),
    ("ufunc_method", np.add.reduce, "numpy.add.reduce"),
    ("function", np.sum, "numpy.sum"),
    ("function_of_a_list", lambda x: np.concatenate([x, x]), "numpy.concatenate"),
    ("submodule", np.linalg.norm, "numpy.linalg.norm"),
    ("asarray", np.asarray, "numpy.asarray"),
    ("array_of_several", lambda x: np.array([x, x]), "numpy.array"),
    ("scalar_type", np.float32, "numpy.asarray|float"),
    ("copied_in", assign, "numpy.asarray"),
    ("added_in", accumulate, "numpy.add"),
    ("bool", lambda x: x if x > 0 else -x, r"bool\(\)"),
    ("float", float, r"float\(\)"),
    ("math", math.exp, r"float\(\)"),
    ("int", int, r"int\(\)"),
    ("method", lambda x: x.sum(), "numpy.ndarray.sum"),
    ("property", lambda x: x.T, "numpy.ndarray.T"),
    ("indexing", lambda x: x[0], "indexing"),
    ("iteration", list, "iteration"),
    ("integers", prim.integers, "prim.integers"),
    ("attr", lambda x: prim.pad(x, paddings=[0, 0], pad_value=x), "numpy.asarray"),
]


class TestRefusals(OpTest):
    def setUp(self):
        self.op_type = register_op("tracing_double", ["X"], replace=True)(lambda x: 2 * x)
        self.inputs = {"X": np.random.uniform(1, 2, 4)}

    @parameterized.expand(ESCAPES)
    def test_in_a_forward_rule(self, _, escape, text):
        self.op_type.composite(lambda x: escape(x))
        with self.assertRaisesRegex(TypeError, f"a composite rule .*({text})"):
            self.check_output(check_prim=True)

    @parameterized.expand(ESCAPES)
    def test_in_a_backward_rule(self, _, escape, text):
        self.op_type.composite_backward(lambda dout, out, x: escape(dout))
        with self.assertRaisesRegex(TypeError, f"a composite rule .*({text})"):
            self.check_grad(["X"], "Out", only_check_prim=True)

    def test_an_untraced_output(self):
        self.op_type.composite(lambda x: 2 * self.inputs["X"])
        with self.assertRaisesRegex(TypeError, "returned an untraced ndarray as Out"):
            self.check_output(check_prim=True)

    def test_an_untraced_gradient(self):
        self.op_type.composite_backward(lambda dout, out, x: 2 * dout._value)
        with self.assertRaisesRegex(TypeError, "untraced ndarray as the gradient of X"):
            self.check_grad(["X"], "Out", only_check_prim=True)

    def test_the_op_itself(self):
        self.op_type.composite(lambda x: self.op_type(x))
        with self.assertRaisesRegex(TypeError, "'tracing_double', which is not a primitive"):
            self.check_output(check_prim=True)


class TestShadowing(OpTest):
    def setUp(self):
        patch = mock.patch.dict(registry._user_ops)
        patch.start()
        self.addCleanup(patch.stop)
        for name in PRIMITIVES:
            register_op(name, ["X"], replace=True)(lambda *inputs, **attrs: self.fail("a shadow ran"))
        self.inputs = {"X": np.random.uniform(-2, 2, (3, 4))}

    @parameterized.expand(["softmax", "gelu", "reduce_max"])
    def test_it_changes_no_rule(self, name):
        self.op_type = registry.BUILTINS[name]
        self.assertEqual(self.check_double_grad(["X"], "Out").implementation, "rule")

    def test_a_shadow_is_no_primitive(self):
        self.op_type = register_op("tracing_exp", ["X"])(np.exp)
        self.op_type.composite(lambda x: get_op("exp")(x))
        with self.assertRaisesRegex(TypeError, "'exp', which is not a primitive; it only shadows"):
            self.check_output(check_prim=True)

    def test_a_shadow_inherits_no_rule(self):
        self.op_type = register_op("silu", ["X"])(np.exp)
        with self.assertRaisesRegex(ValueError, "no composite rule"):
            self.check_output(only_check_prim=True)
