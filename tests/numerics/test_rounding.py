import numpy as np

from optest.core.allowances import Allowances
from optest.core.precision import FP16, FP32, FP64
from optest.numerics.packing import Packing
from optest.numerics.rounding import FINE, Judge, Term, jittered, response
from tests.numerics.helpers import Quiet, data


def judge_of(actual, truth, precision=FP32, share=1e-3):
    packing = Packing({"Out": np.zeros(len(truth), precision.dtype)}, ["Out"])
    judge = Judge(np.array(actual, float), np.array(truth, float), packing, precision, Allowances())
    judge.tolerate(share, share)
    return judge


class TestJudge(Quiet):
    def test_the_limit_is_a_share_of_the_entry_and_of_the_arrays_scale(self):
        judge = judge_of([1.0015, 1.0025, 0.0005, 0.0015], [1, 1, 0, 0])
        self.assertEqual(judge.wrong().tolist(), [1, 3])

    def test_one_huge_entry_does_not_excuse_the_rest(self):
        self.assertEqual(judge_of([1e9, 1, 1, 1.1], [1e9, 1, 1, 1]).wrong().tolist(), [3])

    def test_only_what_the_dtype_cannot_hold_may_overflow(self):
        judge = judge_of([np.inf, np.inf, np.nan], [7e4, 6e4, 1], FP16)
        self.assertEqual((judge.wrong().tolist(), judge.allowances.used), ([1, 2], ("overflow",)))

    def test_terms_are_taken_only_while_needed_and_named_only_if_they_help(self):
        judge = judge_of([1.1], [1])
        amounts = {"conditioning": 0.01, "saved output": 0.2, "crossed kink": 9}
        terms = (Term(name, np.array([amount])) for name, amount in amounts.items())
        self.assertEqual(judge.settle(terms).size, 0)
        self.assertEqual((judge.allowances.used, next(terms).name), (("saved output",), "crossed kink"))

    def test_measured_terms_do_not_add_up_and_the_others_do(self):
        for measured, left in ((True, 1), (False, 0)):
            terms = iter([Term("conditioning", np.array([0.06]), measured)] * 2)
            self.assertEqual(judge_of([1.1], [1]).settle(terms).size, left)

    def test_conditioning_covers_rounded_arguments_but_not_a_wrong_result(self):
        x, forward = data(200, 1, 2), lambda x: np.sin(1000 * x)
        run = lambda level, salt: forward(jittered(x, level, salt))
        for factor, passes in ((1, True), (1.1, False)):
            judge = judge_of(factor * forward(x.astype(np.float32)), forward(x), share=FP32.output_error)
            self.assertGreater(judge.wrong().size, 100)
            left = judge.settle(judge.conditioning(run, forward(x), FP64, [1], salt) for salt in range(4))
            self.assertEqual(not left.size, passes)

    def test_a_bias_shows_where_no_entry_is_wrong(self):
        truth, size = data(4000), 4 * FP16.eps
        for errors, bias in ((size, size), (size * np.sign(data(4000, seed=1)), 0)):
            judge = judge_of(truth * (1 + errors), truth, FP16, FP16.gradient_error)
            self.assertEqual(judge.wrong().size, 0)
            self.assertAlmostEqual(judge.bias(0, judge.limit), bias)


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
