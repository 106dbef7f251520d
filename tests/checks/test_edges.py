"""check_edges passes careful kernels, and names the variation that breaks a careless one."""

import random
import warnings

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from parameterized import parameterized

from optest import CheckError, OpTest, WeakCheckWarning, register_op
from tests.support.markers import slow
from tests.support.properties import seeded_examples

FLOATS = ["float64", "float32", "float16", "bfloat16"]


def op(forward, backward, inputs=("X",), **options):
    made = register_op("edges_trial", list(inputs), replace=True, **options)(forward)
    made.backward(backward)
    return made


def in_float32(function):
    """``function`` as 16-bit kernels are written: it computes in float32, and rounds its result."""

    def kernel(*arrays):
        dtype = arrays[-1].dtype
        return function(*(a.astype(np.float32) if a.itemsize == 2 else a for a in arrays)).astype(dtype)

    return kernel


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softplus(forward=lambda x: np.logaddexp(0, x), slope=sigmoid):
    return op(in_float32(forward), in_float32(lambda dout, out, x: dout * slope(x)))


def product_by_division():
    return op(lambda x: x.prod(-1), lambda dout, out, x: (dout * out)[..., None] / x)


def gelu_in_its_own_dtype():
    def backward(dout, out, x):
        t = np.tanh(0.8 * (x + 0.045 * x**3))
        return dout * ((1 + t) / 2 + x * (1 - t * t) * 0.4 * (1 + 0.135 * (x * x)))

    return op(in_float32(lambda x: x * sigmoid(1.6 * (x + 0.045 * x**3))), backward)


def variance(forward):
    return op(forward, lambda dout, out, x: dout[..., None] * 2 * centred(x) / x.shape[-1])


def centred(x):
    return x - x.mean(-1, keepdims=True)


def deviation_without_a_guard():
    return op(
        lambda x: np.sqrt(x.var(-1) + 1e-5),
        lambda dout, out, x: (dout * x.std(-1) / out)[..., None] * centred(x) / x.std(-1)[..., None] / 8,
    )


def pool_that_starts_from_zero():
    def backward(dout, out, x):
        winners = x == x.max(-1, keepdims=True, initial=0)
        return dout[..., None] * winners / np.maximum(winners.sum(-1, keepdims=True), 1)

    return op(lambda x: x.max(-1), backward)


CARELESS = [
    ("product", product_by_division, "float64", "one zero in X"),
    ("softplus", lambda: softplus(forward=lambda x: np.log1p(np.exp(x))), "float32", "values of 100 in X"),
    (
        "softplus_slope",
        lambda: softplus(slope=lambda x: np.exp(x) / (1 + np.exp(x))),
        "bfloat16",
        "values of 100 in X",
    ),
    ("gelu", gelu_in_its_own_dtype, "float16", "values of 256 in X"),
    (
        "variance",
        lambda: variance(lambda x: (x * x).mean(-1) - x.mean(-1) ** 2),
        "float32",
        "a shifted mean in X",
    ),
    ("deviation", deviation_without_a_guard, "float64", "all zeros in X"),
    ("pool", pool_that_starts_from_zero, "float64", "flipped signs in X"),
]


class EdgeTest(OpTest):
    def setUp(self):
        self.inputs = {"X": np.random.uniform(0.5, 2, (5, 8))}
        context = warnings.catch_warnings()
        context.__enter__()
        self.addCleanup(context.__exit__, None, None, None)
        warnings.simplefilter("error")

    def first_line(self, *arguments, **options):
        with self.assertRaises(CheckError) as caught:
            self.check_edges(*arguments, **options)
        return str(caught.exception).splitlines()[0]


@slow
class TestVerdicts(EdgeTest):
    @parameterized.expand(CARELESS)
    def test_fault_that_only_a_variation_shows(self, _, make, dtype, variation):
        self.op_type, self.dtype = make(), dtype
        self.check_grad(["X"], "Out")
        self.assertIn(f"with {variation},", self.first_line(["X"], "Out"))

    @parameterized.expand(FLOATS)
    def test_careful_softplus(self, dtype):
        self.op_type, self.dtype = softplus(), dtype
        self.reference = lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
        result = self.check_edges(["X"], "Out")
        self.assertEqual((result.check, result.status, result.dtype), ("edges", "passed", dtype))
        self.assertLessEqual({"all zeros in X", "ties in X", "values of -256 in X"}, set(result.compared))

    def test_careful_variance(self):
        self.op_type, self.dtype = variance(lambda x: x.var(-1)), "float32"
        self.assertIn("a shifted mean in X", self.check_edges(["X"], "Out").compared)

    def test_forward_is_compared_with_the_reference(self):
        self.op_type = op(lambda x: np.minimum(x, 50), lambda dout, out, x: dout * (x < 50))
        self.check_edges(["X"], "Out")
        self.reference = lambda x: x
        self.assertIn("with values of 100 in X, Out is wrong", self.first_line(["X"], "Out"))

    def test_outputs_of_the_test_are_not_used(self):
        self.op_type, self.outputs = "tanh", {"Out": np.tanh(self.inputs["X"])}
        self.assertEqual(self.check_edges(["X"], "Out").status, "passed")

    def test_kernel_that_is_wrong_anyway_blames_no_variation(self):
        self.op_type = softplus(slope=lambda x: 2 * sigmoid(x))
        self.assertIn("with the test's own inputs,", self.first_line(["X"], "Out"))

    def test_backward_that_raises_inside_the_domain(self):
        def backward(dout, out, x):
            if not x.any():
                raise ZeroDivisionError("no pivot")
            return 2 * dout

        self.op_type = op(lambda x: 2 * x, backward)
        self.assertRegex(self.first_line(["X"], "Out"), "all zeros in X.*ZeroDivisionError.*no pivot")

    def test_an_op_with_no_backward(self):
        self.op_type = register_op("edges_forward", ["X"], replace=True)(lambda x: np.log1p(np.exp(x)))
        self.reference = lambda x: np.logaddexp(0, x)
        self.assertIn("with values of 10000 in X, Out is wrong", self.first_line())
        judged = self.check_edges(
            skip=["values of 10000", "a shifted mean", "values 256 times as large"]
        ).compared
        self.assertIn("values of 256 in X", judged)

    def test_strict_ties(self):
        self.op_type = op(lambda x: x.max(-1), lambda dout, out, x: dout[..., None] * (x == out[..., None]))
        self.check_edges()
        self.assertIn("do not add up", self.first_line(ties="strict"))

    def test_second_order(self):
        self.op_type = "tanh"
        self.assertEqual(
            [part.implementation for part in self.check_edges(order=2).implementations], ["numpy", "rule"]
        )

    def test_each_implementation_has_a_verdict(self):
        self.op_type, self.dtype = softplus(), "float32"
        naive = self.op_type.implementation("naive")(lambda x: np.log1p(np.exp(x)))
        naive.backward(lambda dout, out, x: dout * sigmoid(x))
        self.assertIn("[float32, naive]: with values of 100 in X", self.first_line(["X"], "Out"))
        self.assertEqual(len(self.check_edges(["X"], "Out", implementations=["numpy"]).implementations), 1)

    def test_tolerance_only_loosens_and_warns(self):
        self.op_type = softplus(slope=lambda x: sigmoid(x) * np.where(x > 50, 1.001, 1))
        self.assertIn("values of 100", self.first_line(["X"], "Out"))
        with self.assertWarnsRegex(WeakCheckWarning, "values of 100 in X, .* max_relative_error=0.01"):
            self.check_edges(["X"], "Out", max_relative_error=0.01)
        self.op_type = softplus()
        self.check_edges(["X"], "Out", max_relative_error=1e-30, atol=1e-30)

    def test_wrong_declarations(self):
        self.op_type = "tanh"
        with self.assertRaisesRegex(ValueError, "did you mean 'X'"):
            self.check_edges(["x"], "Out")
        with self.assertRaisesRegex(TypeError, "did you mean 'only_cpu'"):
            self.check_edges(["X"], "Out", cpu_only=True)
        with self.assertRaisesRegex(ValueError, "did you mean 'ties'"):
            self.check_edges(skip="tie")

    @seeded_examples(12)
    @given(array_shapes(min_dims=0, max_dims=4, max_side=4), st.sampled_from([*FLOATS, "complex128"]))
    def test_any_shape(self, shape, dtype):
        self.op_type, self.dtype = "square", dtype
        self.inputs = {"X": np.random.default_rng(0).uniform(0.5, 2, shape)}
        self.assertIn("one zero in X", self.check_edges(["X"], "Out").compared)


class TestDomain(EdgeTest):
    def test_points_where_forward_is_not_finite_are_not_judged(self):
        self.op_type = op(np.log, lambda dout, out, x: dout / x)
        judged = self.check_edges(["X"], "Out").compared
        self.assertIn("values of 100 in X", judged)
        self.assertFalse({"all zeros in X", "flipped signs in X", "values of -100 in X"} & set(judged))

    def test_results_that_the_dtype_cannot_hold_are_not_judged(self):
        self.op_type = op(np.exp, lambda dout, out, x: dout * out)
        self.assertIn("values of 100 in X", self.check_edges(["X"], "Out").compared)
        self.dtype = "float32"
        self.assertNotIn("values of 100 in X", self.check_edges(["X"], "Out").compared)

    def test_gradients_that_the_dtype_cannot_hold_are_not_judged(self):
        self.op_type, self.dtype = op(lambda x: 1 / x, lambda dout, out, x: -dout * out * out), "float16"
        self.assertIn("small values in X", self.check_edges(["X"], "Out").compared)

    def test_elements_that_stay_in_the_domain_are_judged(self):
        self.inputs = {"X": np.array([0.3, 0.7, 1.9, 3.2])}
        self.op_type = op(lambda x: np.log(x + 1), lambda dout, out, x: dout / (abs(x) + 1))
        self.assertIn("with flipped signs in X", self.first_line(["X"], "Out"))

    def test_one_input_is_varied_where_both_leave_the_domain(self):
        self.inputs["Y"] = np.random.uniform(1, 2, (5, 8))
        self.op_type = op(lambda x, y: x / y, lambda dout, out, x, y: (dout * out / x, -dout * out / y), "XY")
        self.assertIn("with one zero in X,", self.first_line(["X", "Y"], "Out"))

    def test_reference_that_raises_narrows_the_domain(self):
        def reference(x):
            if (x < 0).any():
                raise ValueError("negative")
            return x

        self.op_type, self.reference = "relu", reference
        self.assertNotIn("flipped signs in X", self.check_edges(["X"], "Out").compared)

    def test_kernel_that_takes_only_float32(self):
        self.dtype, self.reference = "float32", lambda x: np.logaddexp(0, x)
        backward = lambda dout, out, x: dout * sigmoid(x)
        self.op_type = op(lambda x: np.logaddexp(0, x), backward, dtypes=["float32"])
        self.check_edges(["X"], "Out")
        self.op_type = op(lambda x: np.log1p(np.exp(x)), backward, dtypes=["float32"])
        self.assertIn("with values of 100 in X", self.first_line(["X"], "Out"))

    def test_judging_nothing_warns(self):
        self.op_type, self.inputs = "tanh", {"X": np.zeros((0, 3))}
        with self.assertWarnsRegex(WeakCheckWarning, "no variation was judged"):
            self.assertEqual(self.check_edges(["X"], "Out").status, "weak")

    @parameterized.expand([("float32", None), ("float32", np.square), ("float64", np.square)])
    def test_gradient_that_nothing_checks_warns(self, dtype, reference):
        wrong = op(np.square, lambda dout, out, x: 7 * dout * x, numerically_differentiable=False)
        self.op_type, self.dtype, self.reference = wrong.name, dtype, reference
        self.inputs = {"X": np.random.uniform(0.5, 2, (4, 5))}
        with self.assertWarnsRegex(WeakCheckWarning, "not numerically differentiable"):
            self.check_edges()

    def test_other_inputs_and_the_generators_stay(self):
        seen = set()

        def forward(x, weight, label):
            seen.add((weight.item(), label.item()))
            return x * weight.item() + np.random.rand()

        backward = lambda dout, out, x, weight, label: (dout * weight, None, None)
        self.op_type = op(forward, backward, ["X", "Weight", "Label"], exact=["Weight"])
        self.inputs.update(Weight=np.array(0.75), Label=np.array(3))
        x, states = self.inputs["X"].copy(), (random.getstate(), np.random.get_state()[2])
        self.check_edges(["X"], "Out")
        self.assertEqual(seen, {(0.75, 3)})
        self.assertEqual((random.getstate(), np.random.get_state()[2]), states)
        np.testing.assert_array_equal(self.inputs["X"], x)
