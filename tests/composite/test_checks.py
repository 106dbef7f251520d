"""The checks of a rule: the flags, the blame for a fault, and second order."""

import numpy as np
from parameterized import parameterized

from optest import CheckError, WeakCheckWarning, prim, register_op
from tests.ops.table import StrictTest

FLOATS = ["float64", "float32", "float16", "bfloat16"]
BLAME = "the composite rule is wrong, not the kernel"


def wide(x):
    return prim.astype(x, "float64")


def exp_op(*, slope=1.0):
    """exp(rate * x), whose backward kernel is too large by the factor ``slope``."""

    @register_op("checks_exp", ["X"], replace=True)
    def op(x, *, rate=0.5):
        return np.exp(rate * x.astype(np.float64)).astype(x.dtype)

    @op.backward
    def grad(dout, out, x, *, rate):
        return (slope * rate * dout.astype(np.float64) * np.exp(rate * x.astype(np.float64))).astype(x.dtype)

    return op


def forward_rule(error=1.0):
    return lambda x, *, rate: prim.astype(error * prim.exp(rate * wide(x)), x.dtype)


def backward_rule(error=1.0):
    return lambda dout, out, x, *, rate: prim.astype(error * rate * wide(dout) * wide(out), x.dtype)


class ExpTest(StrictTest):
    def setUp(self):
        super().setUp()
        self.op_type = exp_op()
        self.inputs = {"X": np.random.uniform(-2, 2, (5, 7))}
        self.reference = lambda x, *, rate: np.exp(x) ** rate

    def attach(self, kind, error=1.0):
        if kind == "comp":
            self.op_type.composite(forward_rule(error))
        else:
            self.op_type.composite_backward(backward_rule(error))


class TestFlags(ExpTest):
    @parameterized.expand(
        (f"{flag}_{kind}", {flag: True}, kind, ran)
        for flag, ran in [
            ("check_prim", "numpy, rule"),
            ("check_prim_pir", "numpy, rule"),
            ("only_check_prim", "rule"),
        ]
        for kind in ("comp", "prim")
    )
    def test_what_runs(self, _, flags, kind, ran):
        self.attach(kind)
        self.prim_op_type = kind
        result = self.check_grad(["X"], "Out", **flags)
        self.assertEqual(result.implementation, ran)
        self.assertIn("differences", result.implementations[-1].compared[0])
        if kind == "comp":
            self.assertEqual(self.check_output(**flags).implementation, ran)

    def test_without_a_flag_a_wrong_rule_is_left_alone(self):
        self.attach("comp", 2.0)
        self.assertEqual(self.check_output().implementation, "numpy")
        self.assertEqual(self.check_grad(["X"], "Out").implementation, "numpy")

    def test_the_rule_alone_leaves_a_wrong_kernel_alone(self):
        self.op_type = exp_op(slope=2.0)
        self.attach("prim")
        self.assertEqual(self.check_grad(["X"], "Out", only_check_prim=True).status, "passed")

    def test_no_rule_warns_and_runs_the_rest(self):
        with self.assertWarnsRegex(WeakCheckWarning, "no composite rule"):
            self.check_grad(["X"], "Out", check_prim=True)
        self.op_type = exp_op(slope=1.01)
        with self.assertRaises(CheckError):
            self.check_grad(["X"], "Out", check_prim=True)

    def test_no_rule_to_check_alone(self):
        with self.assertRaisesRegex(ValueError, "no composite rule"):
            self.check_grad(["X"], "Out", only_check_prim=True)

    @parameterized.expand([("comp", "prim"), ("prim", "comp")])
    def test_the_only_rule_is_checked_whatever_is_declared(self, has, declared):
        self.attach(has, 1.01)
        self.prim_op_type = declared
        with self.assertRaisesRegex(CheckError, BLAME):
            self.check_grad(["X"], "Out", check_prim=True)

    @parameterized.expand([("comp", "prim"), ("prim", "comp")])
    def test_of_two_rules_the_test_must_choose(self, right, wrong):
        self.attach(right)
        self.attach(wrong, 1.01)
        with self.assertRaisesRegex(ValueError, "two composite rules.*set prim_op_type"):
            self.check_grad(["X"], "Out", check_prim=True)
        self.prim_op_type = right
        self.check_grad(["X"], "Out", check_prim=True)
        self.prim_op_type = wrong
        with self.assertRaisesRegex(CheckError, BLAME):
            self.check_grad(["X"], "Out", check_prim=True)


class TestFaults(ExpTest):
    @parameterized.expand(FLOATS)
    def test_in_a_forward_rule(self, dtype):
        self.dtype = dtype
        self.attach("comp")
        self.check_output(check_prim=True)
        self.attach("comp", 1.1)
        with self.assertRaisesRegex(CheckError, BLAME):
            self.check_output(check_prim=True)

    @parameterized.expand((f"{kind}_{dtype}", kind, dtype) for kind in ("comp", "prim") for dtype in FLOATS)
    def test_in_a_gradient(self, _, kind, dtype):
        self.dtype = dtype
        self.attach(kind)
        self.check_grad(["X"], "Out", check_prim=True)
        self.attach(kind, 1.001)
        with self.assertRaisesRegex(CheckError, BLAME):
            self.check_grad(["X"], "Out", check_prim=True)

    def test_the_rule_alone_is_still_differenced(self):
        self.attach("prim", 1.001)
        with self.assertRaisesRegex(CheckError, "the composite rule is wrong"):
            self.check_grad(["X"], "Out", only_check_prim=True)

    def test_the_rule_alone_must_be_the_ops_function(self):
        self.attach("comp", 1.5)
        with self.assertRaisesRegex(CheckError, "the composite rule is wrong"):
            self.check_grad(["X"], "Out", only_check_prim=True)

    @parameterized.expand(["check_prim", "only_check_prim"])
    def test_a_backward_rule_says_nothing_of_the_outputs(self, flag):
        self.attach("prim")
        self.reference = None
        with self.assertWarnsRegex(WeakCheckWarning, "the formula was not checked"):
            self.check_output(**{flag: True})
        self.outputs = {"Out": self.inputs["X"]}
        with self.assertRaises(CheckError) as caught:
            self.check_output(**{flag: True})
        self.assertNotIn("composite rule", str(caught.exception))

    def test_right_values_with_a_lost_gradient(self):
        self.op_type.composite(lambda x, *, rate: prim.exp(rate * prim.constant(x)))
        self.check_output(check_prim=True)
        with self.assertRaisesRegex(CheckError, BLAME):
            self.check_grad(["X"], "Out", check_prim=True)

    def test_a_rule_runs_in_the_tests_dtype(self):
        self.dtype = "float16"
        self.op_type.composite(lambda x, *, rate: prim.exp(rate * ((x + 500) - 500)))
        with self.assertRaisesRegex(CheckError, BLAME):
            self.check_output(check_prim=True)

    def test_a_result_left_wide(self):
        self.dtype = "float32"
        self.op_type.composite_backward(lambda dout, out, x, *, rate: rate * wide(dout) * out)
        with self.assertRaisesRegex(CheckError, f"{BLAME}.*float64"):
            self.check_grad(["X"], "Out", check_prim=True)

    @parameterized.expand(["comp", "prim"])
    def test_a_wrong_kernel_is_not_blamed_on_a_right_rule(self, kind):
        self.op_type = exp_op(slope=1.01)
        self.attach(kind)
        with self.assertRaisesRegex(CheckError, r"rule \(passed\)") as caught:
            self.check_grad(["X"], "Out", check_prim=True)
        self.assertNotIn("rule is wrong", str(caught.exception))


class TestSecondOrder(ExpTest):
    @parameterized.expand((f"{kind}_{dtype}", kind, dtype) for kind in ("comp", "prim") for dtype in FLOATS)
    def test_a_right_rule(self, _, kind, dtype):
        """The backward rule depends on x only through ``out``."""
        self.dtype = dtype
        self.attach(kind)
        result = self.check_double_grad(["X"], "Out")
        self.assertEqual((result.check, result.implementation), ("double gradient", "rule"))

    def assert_wrong_at_second_order_only(self):
        self.check_grad(["X"], "Out", check_prim=True)
        with self.assertRaisesRegex(CheckError, "the composite rule is wrong: at second order"):
            self.check_double_grad(["X"], "Out")

    def test_a_backward_rule_that_holds_out_constant(self):
        self.op_type.composite_backward(lambda dout, out, x, *, rate: rate * dout * prim.constant(out))
        self.assert_wrong_at_second_order_only()

    def test_a_forward_rule_that_is_only_a_tangent(self):
        @self.op_type.composite
        def tangent(x, *, rate):
            here = prim.constant(x)
            return prim.exp(rate * here) * (1 + rate * (x - here))

        self.assert_wrong_at_second_order_only()


class TestSlots(StrictTest):
    """A list input, an absent one, a list output and an output that is not checked."""

    def setUp(self):
        super().setUp()
        slots = ["X[]", "Bias?"], ["Out[]", "Root"]
        self.op_type = register_op("checks_slots", *slots, replace=True)(
            lambda xs, bias: ([xs[0] * xs[1], np.exp(xs[0])], np.sqrt(0 * xs[1]))
        )
        self.inputs = {"X": [(name, np.random.uniform(1, 2, (3, 4))) for name in ("a", "b", "unused")]}

    def test_forward_rule(self):
        self.op_type.composite(lambda xs, bias: ([xs[0] * xs[1], prim.exp(xs[0])], prim.sqrt(0 * xs[1])))
        self.check_output(check_prim=True)
        self.check_double_grad(["a", "b"], "Out")

    def test_backward_rule(self):
        @self.op_type.composite_backward
        def rule(dout, out, xs, bias):
            (dproduct, dexp), _ = dout
            return [dproduct * xs[1] + dexp * out[0][1], dproduct * xs[0], None], None

        self.check_double_grad(["a", "b"], "Out")
