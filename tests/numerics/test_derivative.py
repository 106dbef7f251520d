"""The stages together, and the ones that judge kinks and ties."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optest.core.allowances import Allowances
from optest.core.precision import FP32
from optest.numerics.coverage import Coverage
from optest.numerics.derivative import check_derivative
from optest.numerics.dot_test import DotTest
from optest.numerics.linearization import LARGE
from optest.numerics.streams import Stream
from optest.numerics.subgradients import Interval
from optest.numerics.ties import check_ties
from tests.numerics.helpers import Quiet, data, linearized, pointwise, quick, relu, rounded_to


class TestCheckDerivative(Quiet):
    @quick
    @given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 1000))
    def test_a_layer_passes_and_fails_once_scaled(self, inputs, outputs, seed):
        matrix, x = data((outputs, inputs), seed=seed) / inputs, data(inputs, seed=seed + 1)
        forward = lambda x: np.tanh(matrix @ x)
        backward = lambda v, x: (v * (1 - forward(x) ** 2)) @ matrix
        _, covered = check_derivative(linearized(forward, backward, x, seed=seed))
        self.assertLess(covered.resolution[0], 1e-6)
        self.refuted(linearized(forward, lambda v, x: 1.00001 * backward(v, x), x, seed=seed))

    def test_kinks_are_counted_and_judged(self):
        x = np.round(data(200))
        _, covered = check_derivative(pointwise(relu, lambda x: np.heaviside(x, 0.5), x))
        self.assertEqual(covered.kinks.tolist(), np.flatnonzero(x == 0).tolist())
        self.assertEqual(x[self.refuted(pointwise(relu, lambda x: np.heaviside(x, 2), x)).element], 0)

    def test_noise_makes_the_resolution_coarser_and_it_holds(self):
        forward, x = rounded_to(np.float32, np.exp), data(200)
        _, covered = check_derivative(pointwise(forward, np.exp, x, precision=FP32))
        error = covered.resolution[0]
        self.assertTrue(1e-6 < error < 1e-3, error)
        self.refuted(pointwise(forward, lambda x: (1 + 2 * error) * np.exp(x), x, precision=FP32))

    def test_an_error_that_no_element_shows_fails_along_a_direction(self):
        forward, x = rounded_to(np.float32, lambda x: np.exp(x).sum()), data(100_000)
        self.assertIsInstance(self.refuted(pointwise(forward, lambda x: 1.01 * np.exp(x), x)), DotTest)

    def test_a_direction_that_is_only_just_off_leaves_a_doubt_and_does_not_fail(self):
        forward, x = rounded_to(np.float32, lambda x: np.exp(x).sum()), data(100_000)
        # The one output's roundings, and so its resolution, depend on NumPy's version.
        for factor in 1 + np.geomspace(2e-4, 5e-3, 13):
            _, covered = check_derivative(pointwise(forward, lambda x, factor=factor: factor * np.exp(x), x))
            if covered.doubts:
                break
        self.assertIn("no element confirms it", covered.doubts[0][1])

    def test_rounded_outputs_start_no_search_in_a_large_array(self):
        forward = rounded_to(np.float32, lambda x: x + 100)
        with mock.patch.object(DotTest, "bisect", autospec=True, side_effect=DotTest.bisect) as bisect:
            check_derivative(pointwise(forward, np.ones_like, data(LARGE + 1), precision=FP32))
        self.assertEqual(bisect.call_count, 0)

    def test_coverage_joins(self):
        joined = Coverage({0: 1e-3, 1: 1e-7}, np.array([1, 2]), np.array([7]))
        joined |= Coverage({0: 1e-6}, np.array([2, 5]), np.array([7, 8]))
        self.assertEqual(joined.resolution, {0: 1e-6, 1: 1e-7})
        self.assertEqual((sorted(joined.kinks), sorted(joined.unverified)), ([1, 2, 5], [7, 8]))


class TestInterval(Quiet):
    def outside(self, x, analytic, gradient_at):
        interval, stream = Interval(x, analytic, np.full(x.size, 1e-9), gradient_at), Stream(0)
        interval.sample(1e-6 * stream.signed(x.size), stream, Allowances())
        return interval.outside.tolist()

    def test_only_values_beyond_both_sides_stay_outside(self):
        self.assertEqual(self.outside(np.zeros(5), np.array([-1, 0, 1, 1.1, -2]), np.sign), [3, 4])

    def test_any_element_may_win_a_tie(self):
        winner = lambda x: np.eye(30)[x.argmax()]
        for element in range(30):
            self.assertEqual(self.outside(np.ones(30), np.eye(30)[element], winner), [])
        self.assertEqual(self.outside(np.ones(30), 2 * np.eye(30)[4], winner), [4])


class TestStrictTies(Quiet):
    def finding(self, share):
        backward = lambda v, x: v * share(x == x.max())
        return check_ties(linearized(np.max, backward, [1, 3, 2, 3, 3]))

    def test_a_tie_may_be_shared_or_given_to_one(self):
        self.assertIsNone(self.finding(lambda tied: tied / tied.sum()))
        self.assertIsNone(self.finding(lambda tied: tied * (tied.cumsum() == 1)))

    def test_each_may_not_take_it_all(self):
        finding = self.finding(lambda tied: tied)
        self.assertAlmostEqual(finding.analytic / finding.numeric, 3)
