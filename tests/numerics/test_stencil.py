import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest.numerics.stencil import CENTRAL, ONE_SIDED, changes, fit, is_curved, plain_change
from tests.numerics.helpers import Quiet, data, pointwise, quick

STENCILS = [("central", CENTRAL), ("one_sided", ONE_SIDED), ("mirrored", ONE_SIDED.mirrored())]


def table(forward, x, step, stencil=CENTRAL):
    at = pointwise(forward, np.ones_like, x)
    return changes(at.function, at.point, np.broadcast_to(step, np.shape(x)).copy(), stencil)


class TestStencil(Quiet):
    @quick
    @given(st.lists(st.integers(-9, 9), min_size=5, max_size=5), st.sampled_from(STENCILS))
    def test_it_is_exact_for_a_quartic(self, coefficients, named):
        quartic, stencil = np.polynomial.Polynomial(coefficients), named[1]
        change, _ = fit(table(quartic, [0.3], 0.5, stencil), stencil)
        self.assertAlmostEqual(change[0], 0.5 * quartic.deriv()(0.3), 10)

    @parameterized.expand(STENCILS)
    def test_a_parabola_has_no_error_and_a_cubic_has(self, _, stencil):
        self.assertLess(fit(table(np.square, [0.3], 0.5, stencil), stencil)[1], 1e-12)
        self.assertGreater(fit(table(lambda x: x**3, [0.3], 0.5, stencil), stencil)[1], 1e-2)

    def test_only_the_output_on_a_kink_has_a_large_error(self):
        _, error = fit(table(np.abs, [-1, 0, 1], 1e-3), CENTRAL)
        self.assertEqual((error > 1e-4).tolist(), [False, True, False])

    def test_under_noise_the_estimate_is_about_the_true_error(self):
        noise, x = np.random.default_rng(0).standard_normal, data(4000)
        change, error = fit(table(lambda x: x + 1e-6 * noise(x.size), x, 1e-3), CENTRAL)
        self.assertTrue(1 < error.mean() / (change - 1e-3).std() < 2)

    def test_an_output_that_does_not_move_gives_exactly_zero(self):
        change, error = fit(table(np.exp, [30.0, 1.0], [0, 1e-3]), CENTRAL)
        self.assertEqual((change[0], error[0]), (0, 0))

    def test_outside_the_domain_the_error_is_not_finite(self):
        _, error = fit(table(np.sqrt, [0.0, 1.0], 1e-3), CENTRAL)
        self.assertEqual(np.isfinite(error).tolist(), [False, True])

    def test_curvature_is_told_from_noise(self):
        self.assertTrue(is_curved(table(np.exp, data(200), 1e-2), CENTRAL))
        self.assertFalse(is_curved(table(np.exp, data(200), 1e-9), CENTRAL))

    def test_the_plain_change_on_a_kink_is_the_mean_of_both_sides(self):
        at = pointwise(lambda x: np.maximum(x, 3 * x), np.ones_like, [0.0])
        self.assertAlmostEqual(plain_change(at.function, at.point, np.array([0.5]))[0], 1)
