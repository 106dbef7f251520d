import numpy as np
from parameterized import parameterized

from optest.core.allowances import Allowances
from optest.core.precision import BF16, E4M3, FP16, FP32, precision_of
from optest.numerics.jitter import FINE, jittered, response, smooth_change
from optest.numerics.judge import Judge
from optest.numerics.terms import Term, apply, settle
from tests.numerics.helpers import Quiet, data

TRUTH = np.random.default_rng(0).normal(size=(64, 200))
NOISE = np.random.default_rng(1).normal(size=TRUTH.shape)
STEP = np.ldexp(BF16.eps, np.frexp(TRUTH)[1] - 1)
SMALLEST = np.unravel_index(np.abs(TRUTH).argmin(), TRUTH.shape)


def judge_of(actual, truth=TRUTH, dtype=BF16.dtype, precision=None):
    stored = np.asarray(actual, float).astype(dtype).astype(float)
    return Judge(stored, np.array(truth, float), dtype, precision or precision_of(dtype), 0, Allowances())


def kind_of(judge):
    return (finding := judge.finding()) and finding.kind


def changed(index, change):
    values = TRUTH.copy()
    values[index] = change(values[index])
    return values


class TestStatistics(Quiet):
    @parameterized.expand(
        [
            (None, TRUTH),
            (None, TRUTH.astype(BF16.dtype).astype(float) * (1 + BF16.eps / 4 * NOISE)),
            ("element", changed((3, 4), lambda value: value + 0.1)),
            ("element", changed((3, 4), lambda value: np.nan)),
            ("scale", TRUTH * 1.002),
            ("slice", changed(7, lambda row: row * 1.015)),
            ("noise", TRUTH * (1 + 0.9 * BF16.eps * NOISE)),
            ("noisy slice", changed(7, lambda row: row + 0.012 * np.sign(NOISE[7]))),
        ]
    )
    def test_each_finds_its_fault(self, kind, actual):
        self.assertEqual(kind_of(judge_of(actual)), kind)

    def test_truncation_is_told_from_a_rounded_constant(self):
        for actual, kind in ((np.trunc(TRUTH / STEP) * STEP, "truncation"), (TRUTH * 0.9972, None)):
            judge = judge_of(actual)
            judge.add("scale", BF16.eps / 2)
            self.assertEqual(kind_of(judge), kind)

    @parameterized.expand([(1,), (7,), (128,)])
    def test_equal_values_are_rounded_alike(self, distinct):
        truth = np.resize(data(distinct, 1, 2), (500, 400))
        self.assertIsNone(judge_of(truth, truth).finding())

    def test_each_row_may_have_a_rounded_statistic(self):
        self.assertIsNone(judge_of(TRUTH * (1 + BF16.eps / 2 * np.tanh(NOISE[:, :1]))).finding())

    def test_an_error_that_the_samples_share_is_no_fault(self):
        judge = judge_of(TRUTH * 1.002)
        judge.add("run", TRUTH * 0.001)
        self.assertIsNone(judge.finding())

    @parameterized.expand([(1e-30,), (1.0,), (1e30,)])
    def test_the_resolution_is_true(self, scale):
        resolution = judge_of(scale * TRUTH, scale * TRUTH).resolution()
        self.assertLess(resolution, BF16.eps / 4)
        for error, kind in ((resolution / 2, None), (1.2 * resolution, "scale")):
            self.assertEqual(kind_of(judge_of(scale * TRUTH * (1 + error), scale * TRUTH)), kind)

    def test_small_elements_are_judged_beside_the_others_but_not_beside_a_huge_one(self):
        self.assertIsNone(judge_of([1, 1, 1, 1e-3], [1, 1, 1, 0]).finding())
        self.assertEqual(kind_of(judge_of([1e9, *[1] * 99, 1.1], [1e9, *[1] * 100])), "element")

    def test_only_what_the_dtype_cannot_hold_may_overflow(self):
        judge = judge_of([np.inf, np.inf, np.nan], [7e4, 6e4, 1], FP16.dtype)
        self.assertEqual(
            (np.flatnonzero(judge.error).tolist(), judge.allowances.used), ([1, 2], ("overflow",))
        )

    def test_a_float8_result_of_wider_arithmetic_is_the_nearest_value(self):
        nearest = TRUTH.astype(E4M3.dtype).astype(float)
        wrong = changed((3, 4), lambda value: 1.2 * value)
        for truth in (TRUTH, nearest):
            self.assertIsNone(judge_of(nearest, truth, E4M3.dtype, FP32).finding())
            self.assertEqual(kind_of(judge_of(wrong, truth, E4M3.dtype, FP32)), "element")


class TestTerms(Quiet):
    def test_they_are_taken_only_while_needed_and_named_only_if_they_help(self):
        judge, amounts = judge_of([1.5], [1]), {"saturation": 0.001, "saved output": 0.6, "crossed kink": 9}
        terms = (Term(name, "slack", {"Out": amount}) for name, amount in amounts.items())
        self.assertEqual(settle({"Out": judge}, terms, judge.allowances), {})
        self.assertEqual((judge.allowances.used, next(terms).name), (("saved output",), "crossed kink"))

    def test_figures_follow_each_term(self):
        """A judge that is asked between the terms ends as one that is not."""
        terms = [
            ("run", BF16.eps * NOISE),
            ("share", 0.01),
            ("slack", 0.001),
            ("precision", FP16),
            ("run", STEP),
        ]
        asked = judge_of(TRUTH)
        for count, (kind, amount) in enumerate(terms, 1):
            unasked = judge_of(TRUTH)
            asked.add(kind, amount)
            for earlier, size in terms[:count]:
                unasked.add(earlier, size)
            ours, theirs = ((j.finding(), j.resolution(), j.element_resolution()) for j in (asked, unasked))
            self.assertEqual(ours, theirs)
        self.assertEqual(kind_of(asked.against(2 * TRUTH)), "element")
        self.assertIsNone(asked.finding())

    def test_one_run_whose_rows_cancel_by_chance_claims_no_finer_resolution(self):
        def resolution(*row_errors):
            judge = judge_of(TRUTH)
            for errors in row_errors:
                judge.add("run", BF16.eps * errors[:, None] * TRUTH)
            return judge.resolution()

        cancelling, usual = np.resize([1.0, -1.0], 64), np.resize([1.0, -1.0], 64) + 64**-0.5
        self.assertGreater(resolution(cancelling), resolution(usual, -usual))

    def test_samples_of_one_name_are_averaged_and_others_add_up(self):
        for names, spread in ((["conditioning"] * 2, 1), (["conditioning", "saved output"], 2**0.5)):
            judge = judge_of([1], [1], FP32.dtype)
            for name in names:
                apply({"Out": judge}, Term(name, "sample", {"Out": np.ones(1)}), judge.allowances)
            self.assertAlmostEqual(judge.spread[0] / np.hypot(1, 0.4), spread)

    def test_a_jump_concerns_only_its_own_element(self):
        judge = judge_of([2, 1.5], [1, 1])
        judge.add("jump", np.array([1.0, 0]), "crossed kink")
        self.assertEqual((np.abs(judge.error) > judge.limit).tolist(), [False, True])

    @parameterized.expand(
        [
            (None, 0.04, changed(SMALLEST, lambda value: value + 0.03)),
            ("element", 0.02, changed(SMALLEST, lambda value: value + 0.03)),
            ("element", np.inf, changed(SMALLEST, lambda value: value + 0.06)),
            ("noise", np.inf, TRUTH * (1 + 0.9 * BF16.eps * NOISE)),
            ("noisy slice", np.inf, changed(7, lambda row: row + 0.012 * np.sign(NOISE[7]))),
        ]
    )
    def test_a_heavy_tail_excuses_only_single_elements_and_only_so_far(self, kind, tail, actual):
        judge = judge_of(actual)
        self.assertIsNotNone(judge.finding())
        judge.add("tail", tail, "heavy tail")
        self.assertEqual(kind_of(judge), kind)

    def test_the_rounding_of_large_elements_is_no_tail(self):
        judge = judge_of([1, 2, 10], [1, 2, 10])
        judge.add("run", np.array([0.01, -0.02, 0.5]))
        self.assertAlmostEqual(judge.largest_run_error(), 0.02)


class TestJitter(Quiet):
    def test_ties_stay_ties_and_the_argument_stays_as_it_was(self):
        x = np.array([1.0, 2, 1, -2, 0])
        moved = jittered(x, 1e-3, 7)
        self.assertEqual((moved[0], moved[1], moved[4]), (moved[2], -moved[3], 0))
        self.assertTrue((np.abs(moved[:4] / x[:4] - 1) >= 0.49e-3).all())
        self.assertEqual(x.tolist(), [1, 2, 1, -2, 0])

    def test_the_response_splits_the_slope_from_the_rest(self):
        x = data(50, 1, 2)
        slope, rest = response(lambda level, salt: (x * (1 + level)) ** 3, x**3, FINE, 0)
        np.testing.assert_allclose(slope, 3 * x**3, rtol=1e-5)
        self.assertLess(np.abs(rest).max(), 1e-13)

    def test_a_jump_on_one_side_is_left_out(self):
        self.assertEqual(smooth_change(np.array([0.1, 5]), np.array([7, -0.2])).tolist(), [0.1, 0.2])
