import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optest.numerics.forward_noise import forward_noise
from optest.numerics.step_sweep import AGREEMENT, STEPS, best_slopes, sweep_steps
from tests.numerics.helpers import Quiet, data, pointwise, quick, relu, rounded_to


def slopes_of(forward, x):
    at = pointwise(forward, np.ones_like, x)
    return best_slopes(sweep_steps(at, np.ones(len(x)), list(STEPS)), forward_noise(at, 0))


class TestBestSlopes(Quiet):
    @quick
    @given(st.integers(0, 1000), st.sampled_from([1, 10, 100]))
    def test_the_error_estimate_covers_the_true_error(self, seed, frequency):
        x = data(50, seed=seed)
        slopes = slopes_of(lambda x: np.sin(frequency * x), x)
        errors = np.abs(slopes.value - frequency * np.cos(frequency * x))
        self.assertTrue((errors <= AGREEMENT * slopes.error).all())
        self.assertLess(slopes.error.max(), 1e-6 * frequency)

    def test_rounded_outputs_take_larger_steps(self):
        x = data(200)
        exact, rounded = slopes_of(np.exp, x), slopes_of(rounded_to(np.float32, np.exp), x)
        self.assertGreater(np.median(rounded.row), np.median(exact.row))
        np.testing.assert_allclose(rounded.value, np.exp(x), rtol=2e-3)

    def test_only_the_output_on_a_kink_is_kinked(self):
        slopes = slopes_of(relu, [-1, 0, 1e-4, 1])
        self.assertEqual(slopes.kinked.tolist(), [False, True, False, False])
        self.assertEqual(slopes.changed.tolist(), [False, True, True, True])

    def test_a_step_past_a_bend_is_not_taken(self):
        slopes = slopes_of(lambda x: x + np.tanh(1e5 * x) / 1e5, [0.0, 1.0])
        np.testing.assert_allclose(slopes.value, [2, 1], rtol=1e-6)

    def test_a_slope_that_converges_slowly_gets_its_remainder(self):
        slopes = slopes_of(lambda x: x + np.sign(x) * np.abs(x) ** 1.25, [0.0, 1.0])
        self.assertLess(abs(slopes.value[0] - 1), 1.01 * slopes.error[0])

    def test_a_weighted_sum_leaves_out_what_has_no_weight(self):
        slopes = slopes_of(np.sqrt, [4.0, -1.0])
        value, error, size = slopes.project(np.array([-2.0, 0.0]))
        np.testing.assert_allclose([value, size], [-0.5, 0.5])
        self.assertLess(error, 1e-8)
