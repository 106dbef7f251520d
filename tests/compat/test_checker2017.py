"""The function-style checker."""

import warnings

import numpy as np
from parameterized import parameterized

from optest import CheckError, GradientChecker, WeakCheckWarning, create_op, get_numeric_gradient, register_op
from tests.support.cases import FLOATS, Case, square, square_grad, uniform


@register_op("checker2017_scaled", ["X", "Y"])
def scaled(x, y, *, gain=1.0):
    return gain * x * y


@scaled.backward
def scaled_grad(dout, out, x, y, *, gain):
    return gain * dout * y, 1.01 * gain * dout * x  # wrong for Y


class TestGradientChecker(GradientChecker):
    def setUp(self):
        self.op, self.inputs = create_op("checker2017_scaled", gain=3.0), {"X": uniform(5), "Y": uniform(5)}
        filters = warnings.catch_warnings()
        filters.__enter__()
        self.addCleanup(filters.__exit__, None, None, None)
        warnings.simplefilter("error", WeakCheckWarning)

    def test_both_ways(self):
        self.check_grad(self.op, self.inputs, {"X"}, "Out", no_grad_set={"Y"}, only_cpu=True)
        with self.assertRaisesRegex(CheckError, "gradient of Y"):
            self.check_grad(self.op, self.inputs, {"X", "Y"}, "Out")

    def test_the_tolerance_in_both_of_its_positions(self):
        for arguments in ((False, 0.05), (0.05,)):
            with self.assertRaisesRegex(WeakCheckWarning, "max_relative_error=0.05"):
                self.check_grad(self.op, self.inputs, ["Y"], "Out", None, False, *arguments)

    def test_scatter_adds(self):
        inputs = {"Ref": uniform(3, 10), "Index": np.int32([1, 1]), "Updates": uniform(2, 10)}
        result = self.check_grad(create_op("scatter"), inputs, {"Ref", "Updates"}, "Out", in_place=True)
        self.assertEqual(result.op, "scatter_add")

    def test_compare_grad_with_one_implementation(self):
        with self.assertRaisesRegex(WeakCheckWarning, "only one implementation"):
            self.compare_grad(self.op, self.inputs)

    def test_compare_grad_with_two(self):
        op = register_op("checker2017_pair", ["X"], replace=True)(square)
        op.backward(square_grad())
        other = op.implementation("other", device="npu")(square)
        other.backward(square_grad())
        arguments = create_op(op.name), {"X": uniform(5, dtype="float32")}
        self.compare_grad(*arguments)
        other.backward(square_grad(2.01))
        with self.assertRaisesRegex(CheckError, "other"):
            self.compare_grad(*arguments)
        self.check_grad(*arguments, "X", "Out", only_cpu=True)
        with self.assertRaisesRegex(CheckError, "other"):
            self.check_grad(*arguments, "X", "Out")

    def test_bad_input(self):
        with self.assertRaisesRegex(ValueError, "did you mean 'mul'"):
            create_op("mull")
        with self.assertRaisesRegex(ValueError, "did you mean 'gain'"):
            create_op("checker2017_scaled", gian=1)
        with self.assertRaisesRegex(TypeError, "must come from create_op"):
            self.check_grad("mul", self.inputs, ["X"], "Out")
        with self.assertRaisesRegex(ValueError, "both in"):
            self.check_grad(self.op, self.inputs, ["X"], "Out", {"X"})
        with self.assertRaisesRegex(TypeError, "did you mean 'max_relative_error'"):
            self.check_grad(self.op, self.inputs, ["X"], "Out", max_relative_err=0.1)


class TestNumericGradient(Case):
    def gradient(self, forward, x, *arguments, **options):
        return get_numeric_gradient(
            create_op(self.use(forward).name), {"X": x}, "Out", "X", *arguments, **options
        )

    @parameterized.expand(FLOATS)
    def test_it_is_that_of_the_sum(self, dtype):
        inputs = {"X": uniform(3, 4, dtype=dtype), "Y": uniform(3, 4, dtype=dtype)}
        found = get_numeric_gradient(create_op("checker2017_scaled", gain=3.0), inputs, "Out", "Y")
        self.assertEqual(found.dtype, np.float64)
        np.testing.assert_allclose(found, 3 * inputs["X"].astype("float64"), 1e-9)

    def test_the_step_shrinks_near_a_singularity(self):
        x = np.array([1e-4, 1e-2, 50.0])
        np.testing.assert_allclose(self.gradient(np.log, x), 1 / x, 1e-4)

    def test_an_infinite_slope_at_the_edge_of_the_domain_is_nan(self):
        np.testing.assert_allclose(self.gradient(np.sqrt, [0, 1e-8, 4]), [np.nan, 5000, 0.25])

    def test_a_small_element_beside_a_huge_one(self):
        np.testing.assert_allclose(self.gradient(square, [1e6, 1e-6]), [2e6, 2e-6])

    def test_beside_and_on_a_kink(self):
        found = self.gradient(lambda x: np.maximum(x, 0), [-1e-3, 0.0, 1e-3])
        np.testing.assert_allclose(found, [0, 0.5, 1], atol=1e-6)

    def test_in_place(self):
        x = np.array([1.0, 2.0])
        found = self.gradient(lambda x: np.multiply(x, x, out=x), x, 0.01, None, True)
        np.testing.assert_allclose([found, x], [[2, 4], [1, 2]])

    @parameterized.expand([((),), ((0, 3),)])
    def test_odd_shapes(self, shape):
        found = self.gradient(square, np.ones(shape))
        self.assertEqual(found.shape, shape)
        np.testing.assert_allclose(found, 2)

    def test_bad_input(self):
        with self.assertRaisesRegex(ValueError, "delta must be"):
            self.gradient(square, [1.0], delta=-1)
        with self.assertRaisesRegex(TypeError, "integer"):
            self.gradient(square, [1])
        with self.assertRaisesRegex(TypeError, "did you mean 'delta'"):
            self.gradient(square, [1.0], detla=1)
