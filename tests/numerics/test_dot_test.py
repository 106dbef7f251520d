import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optest.numerics.dot_test import SMALL_GAIN, Differences
from optest.numerics.joint_tests import joint_tests
from optest.numerics.stencil import CENTRAL, changes, fit
from tests.numerics.helpers import Quiet, data, pointwise, quick, relu


def dot_test(at):
    direction = 1e-4 * at.stream.signed(at.point.x.size)
    change, error = fit(changes(at.function, at.point, direction, CENTRAL), CENTRAL)
    differences = Differences(at, direction, change, error + 1e-10 * np.abs(change))
    return differences.weighted_test(at.cotangent, SMALL_GAIN)


def off_in(element, slope, factor=1.01):
    return lambda x: slope(x) * np.where(np.arange(x.size) == element, factor, 1)


class TestDotTest(Quiet):
    def test_a_right_gradient_is_within_the_limit(self):
        test = dot_test(pointwise(np.exp, np.exp, data(500)))
        self.assertLess(test.error_ratio, 1)
        self.assertLess(test.resolution(slice(0, 500)), 1e-6)

    @quick
    @given(st.integers(1, 3000), st.data())
    def test_bisection_finds_the_one_wrong_element(self, size, drawn):
        element = drawn.draw(st.integers(0, size - 1))
        test = dot_test(pointwise(np.exp, off_in(element, np.exp), data(size)))
        self.assertGreater(test.error_ratio, 1)
        self.assertEqual(test.bisect(np.arange(size)), element)

    def test_a_tiny_output_counts_as_much_as_a_huge_one(self):
        scales = np.r_[1e-5, np.full(99, 1e5)]
        slope = off_in(0, lambda x: scales * np.exp(x))
        self.assertGreater(
            dot_test(pointwise(lambda x: scales * np.exp(x), slope, data(100))).error_ratio, 100
        )

    def test_an_output_on_a_kink_hides_no_other(self):
        x, slope = np.r_[0, data(99, 1, 2)], lambda x: 1.0 * (x > 0)
        self.assertLess(dot_test(pointwise(relu, slope, x)).error_ratio, 1)
        self.assertGreater(dot_test(pointwise(relu, off_in(7, slope, 1 + 1e-5), x)).error_ratio, 1)


class TestJointTests(Quiet):
    def test_they_settle_a_smooth_function(self):
        at = pointwise(np.sin, np.cos, data(1000))
        self.assertTrue(joint_tests(at).are_conclusive(at))

    def test_a_wrong_gradient_is_suspect(self):
        self.assertIsNotNone(joint_tests(pointwise(np.sin, off_in(3, np.cos), data(1000))).suspect)

    def test_a_kink_is_left_unresolved(self):
        found = joint_tests(pointwise(relu, lambda x: 1.0 * (x > 0), np.r_[0, data(99)]))
        self.assertEqual(np.flatnonzero(~found.resolved).tolist(), [0])
