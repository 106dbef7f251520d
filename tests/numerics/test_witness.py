"""The verdict on one element."""

import numpy as np
from parameterized import parameterized

from optest.core.precision import FP32, FP64
from optest.numerics.allowed_error import allowed_error
from optest.numerics.column import measure_column
from optest.numerics.elements import numeric_slope, visit
from optest.numerics.secants import secant_ranges
from optest.numerics.witness import examine
from tests.numerics.helpers import Quiet, data, linearized, pointwise, relu

X = np.r_[0, data(19, 0.5, 2)]


def with_slope_at_zero(value, forward=relu, slope=np.ones_like):
    return pointwise(forward, lambda x: np.where(x == 0, value, slope(x) * (x > 0)), X)


class TestExamine(Quiet):
    @parameterized.expand(
        [(FP64, 1e-7, "agrees"), (FP64, 1e-6, "wrong"), (FP32, 1e-6, "agrees"), (FP32, 5e-6, "wrong")]
    )
    def test_the_threshold_follows_the_tests_dtype(self, precision, error, status):
        at = pointwise(np.exp, lambda x: (1 + error) * np.exp(x), data(20, 1, 1.2), precision=precision)
        self.assertEqual(examine(at, 5).status, status)

    def test_a_wrong_element_has_both_values(self):
        at = pointwise(np.sin, lambda x: 2 * np.cos(x), X)
        finding, truth = examine(at, 3), at.cotangent[3] * np.cos(X[3])
        np.testing.assert_allclose([finding.analytic, finding.numeric, finding.error], [2 * truth, truth, 1])

    @parameterized.expand([(0, "kink"), (0.5, "kink"), (1, "kink"), (1.1, "wrong"), (-0.1, "wrong")])
    def test_on_a_kink_any_slope_between_the_sides_passes(self, value, status):
        self.assertEqual(examine(with_slope_at_zero(value), 0).status, status)

    def test_at_an_infinite_slope_any_value_passes(self):
        self.assertEqual(examine(with_slope_at_zero(-7, np.cbrt), 0).status, "kink")

    def test_where_forward_is_undefined_on_both_sides_nothing_agrees(self):
        forward = lambda x: np.where(x == np.rint(x), x, np.nan)
        self.assertEqual(examine(pointwise(forward, np.ones_like, np.arange(1.0, 9)), 0).status, "unknown")

    def test_nan_is_wrong_where_the_slope_is_finite(self):
        self.assertEqual(examine(with_slope_at_zero(np.nan, np.sin, np.cos), 0).status, "wrong")

    def test_a_slight_kink_does_not_excuse_a_gross_error(self):
        forward = lambda x: x + 1e-6 * np.abs(x)
        self.assertNotEqual(examine(pointwise(forward, np.ones_like, X), 0).status, "wrong")
        self.assertEqual(examine(pointwise(forward, lambda x: 1.0005 + 0 * x, X), 0).status, "wrong")


class TestColumn(Quiet):
    def test_it_has_only_the_outputs_that_the_element_moves(self):
        column = measure_column(linearized(np.cumsum, lambda v, x: v[::-1].cumsum()[::-1], X), 17)
        self.assertEqual(column.outputs.tolist(), [17, 18, 19])
        np.testing.assert_allclose(column.slopes.value, 1)

    def test_at_the_edge_of_the_domain_it_is_one_sided(self):
        column = measure_column(pointwise(lambda x: np.sqrt(x) ** 4 + x, lambda x: 2 * x + 1, X), 0)
        self.assertTrue(column.is_one_sided)
        np.testing.assert_allclose(column.slopes.value, 1)

    def test_secants_span_both_sides_of_a_kink(self):
        at = pointwise(lambda x: np.maximum(2 * x, 5 * x), np.ones_like, X)
        *_, seen = secant_ranges(measure_column(at, 0), np.ones(X.size))
        np.testing.assert_allclose([seen.low, seen.high], [2, 5], rtol=0.01)


class TestElements(Quiet):
    def test_only_elements_that_one_step_does_not_clear_are_examined(self):
        at = pointwise(np.exp, lambda x: np.exp(x) * np.where(x == X[4], 1.001, 1), X)
        self.assertEqual([(f.element, f.status) for f in visit(at, range(X.size))], [(4, "wrong")])

    def test_the_numeric_slope_recovers_from_a_first_step_that_is_too_large(self):
        at = pointwise(np.log, np.reciprocal, np.r_[1e-3, X[1:]])
        self.assertAlmostEqual(numeric_slope(at, 0, 0.005) / at.analytic[0], 1, 7)

    def test_a_tiny_element_is_not_judged_on_the_typical_ones_scale_alone(self):
        at = pointwise(np.exp, np.exp, X)
        self.assertLess(allowed_error(at, 0, 1e-6, 1), 0.011e-6)
        self.assertLess(allowed_error(at, 0, 1e-3, 1), 1e-6)
        self.assertGreater(allowed_error(at, 0, 1e-3, 1), 1e-7)
