"""max_calls bounds every check, and a cut gives neither a plain pass nor a false alarm."""

import itertools
import os
import re
import warnings
from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest import WeakCheckWarning, compare, gradcheck, sweep
from optest.core import budget
from optest.core.budget import UNSETTLED
from optest.report import journal
from tests.support.cases import FLOATS, Case, gaussian, verdict
from tests.support.markers import needs, slow
from tests.support.properties import seeded_examples
from tests.zoo.specimen import probabilities, row_sum, times, working_in

# Each limit below the first is tried, and then they go up by the second.
EACH, STRIDE = 40, 9

usual = working_in(None)
sin, sin_grad = usual(np.sin), usual(lambda g, y, x: g * np.cos(x))
relu, relu_grad = usual(lambda x: np.maximum(x, 0)), usual(lambda g, y, x: g * (x > 0))


def cached():
    """A layer whose backward reads what forward has left."""
    kept = {}
    return lambda x: kept.update(x=x.copy()) or sin(x), lambda g, y, x: sin_grad(
        g, y, kept["x"].astype(x.dtype)
    )


def masked(x):
    """Its last row is masked wholly."""
    return probabilities(x + np.array([[0], [0], [-1e30]], x.dtype))


def with_zeros(dtype):
    return gaussian(3, 4, dtype=dtype) * (np.arange(4) > 0)


KERNELS = {
    "smooth": (sin, sin_grad, gaussian(3, 4)),
    "narrow": (sin, sin_grad, gaussian(3, 4, dtype="bfloat16")),
    "kinked": (relu, relu_grad, with_zeros("float32")),
    "noisy": (working_in(np.float32)(np.sin), sin_grad, gaussian(2, dtype="float32")),
    "cached": (*cached(), gaussian(3, 4, dtype="float32")),
    "masked": (masked, lambda g, y, x: y * (g - row_sum(g * y)), gaussian(3, 4)),
    "wrong": (sin, times(sin_grad, 1.01), gaussian(3, 4)),
    "wrong_when_narrow": (
        sin,
        lambda g, y, x: sin_grad(g, y, x) * x.dtype.type(1 + (x.itemsize < 8) / 8),
        gaussian(3, 4, dtype="float32"),
    ),
    "wrong_shape": (sin, lambda g, y, x: sin_grad(g, y, x).ravel(), gaussian(3, 4)),
}


class Budgeted(Case):
    def counted(self, function):
        def call(*args):
            self.count += 1
            return function(*args)

        return call

    def under(self, limit, check):
        """The status, and the result, which a failure has too."""
        self.count, entries = 0, []
        with journal.listening(entries.append, lambda: None):
            status, _ = verdict(check, max_calls=limit)
        return status, entries[0].result

    def holds(self, limit, check, due, whole):
        """``due`` and ``whole`` are what ``under`` gives with no limit."""
        status, result = self.under(limit, check)
        self.assertLessEqual(result.calls, limit)
        self.assertLessEqual(self.count, result.calls)
        cuts = [text for text in result.weaknesses if f"max_calls={limit} left" in text]
        if status == "failed" or not cuts:
            self.assertEqual(status, due, (limit, result))
        else:
            self.assertLess(limit, whole.calls)
            self.assertEqual((len(cuts), status), (1, "weak"))
            self.assertNotIn("everything", cuts[0])
        if limit >= whole.calls and due != "failed":
            self.assertEqual((result.calls, result.weaknesses), (whole.calls, whole.weaknesses))
        return status, cuts

    def at_each_limit(self, check):
        """The warnings. Once a failure stands, only its diagnosis is cut, so a few more limits do."""
        due, whole = self.under(None, check)
        said = []
        for limit in itertools.chain(range(1, EACH), itertools.count(EACH, STRIDE)):
            status, cuts = self.holds(limit, check, due, whole)
            said += cuts
            if status == "failed" or limit >= whole.calls:
                break
        for more in (1, 7, 30, whole.calls) if due == "failed" else ():
            self.holds(limit + more, check, due, whole)
        return "\n".join(said)


class TestNumPy(Budgeted):
    def door(self, door, name, **options):
        forward, backward, x = KERNELS[name]
        reference, forward, backward = forward, self.counted(forward), self.counted(backward)
        if door == "gradcheck":
            return partial(gradcheck, forward, x, backward=backward, **options)
        if door == "compare":
            reference = sin if name in ("cached", "noisy") else reference
            return partial(compare, forward, reference, x, backward=backward, **options)
        self.use(lambda x: forward(x), lambda dout, out, x: backward(dout, out, x))
        self.inputs, self.reference = {"X": x}, sin if door == "check_output" else None
        return partial(getattr(self, door), **options)

    @parameterized.expand([("gradcheck", name) for name in ("smooth", "narrow", "wrong", "wrong_shape")])
    def test_each_limit(self, door, name):
        self.at_each_limit(self.door(door, name))

    @parameterized.expand(itertools.product(["gradcheck", "check_grad", "compare", "check_output"], KERNELS))
    @slow
    def test_each_limit_of_each_door(self, door, name):
        self.at_each_limit(self.door(door, name))

    @seeded_examples(40)
    @given(
        st.sampled_from(["gradcheck", "check_grad", "compare"]),
        st.sampled_from(sorted(KERNELS)),
        st.sampled_from([None, 0.05]),
        st.integers(1, 40) | st.integers(1, 400),
    )
    def test_any_limit(self, door, name, tolerance, limit):
        check = self.door(door, name, max_relative_error=tolerance)
        self.holds(limit, check, *self.under(None, check))

    @parameterized.expand(["smooth", "cached", "masked", "wrong", "wrong_shape"])
    def test_every_call_is_counted(self, name):
        self.assertEqual(self.under(None, self.door("gradcheck", name))[1].calls, self.count)

    def test_it_says_what_is_left(self):
        said = self.at_each_limit(self.door("check_grad", "narrow"))
        for left in ("the contract, the formula of X and", "the formula of X and", ""):
            text = f"left {left} the precision in bfloat16 unchecked; raise max_calls".replace("  ", " ")
            self.assertIn(text, said)
        self.assertNotIn(UNSETTLED, said)

    def test_it_claims_only_what_was_verified(self):
        check = self.door("gradcheck", "narrow")
        early, late = (self.under(limit, check)[1] for limit in (6, self.under(None, check)[1].calls - 1))
        self.assertEqual((early.inputs, early.verified, early.resolution), ((), {}, None))
        self.assertEqual((list(late.verified.values()), late.resolution), ([12], None))

    @parameterized.expand(
        [("wrong", None), ("wrong_when_narrow", 0.5), ("masked", None), ("wrong_when_narrow", None)]
    )
    def test_a_mismatch_that_is_being_weighed_is_told(self, name, tolerance):
        said = self.at_each_limit(self.door("gradcheck", name, max_relative_error=tolerance))
        self.assertRegex(said, rf"(?m)^{UNSETTLED} \(the gradient of ")

    def test_a_certain_failure_needs_no_further_call(self):
        self.assertEqual(self.under(3, self.door("gradcheck", "wrong_shape"))[0], "failed")
        forward, backward, x = KERNELS["wrong_when_narrow"]
        reference = self.use(np.sin, sin_grad)
        self.assertEqual(verdict(compare, forward, reference, x, backward=backward, max_calls=4)[0], "failed")

    def test_an_overwritten_argument_is_certain(self):
        def forward(x):
            x += 1
            return x

        self.assertEqual(
            verdict(gradcheck, forward, gaussian(3), backward=sin_grad, max_calls=1)[0], "failed"
        )

    def test_a_reductions_third_call_is_not_dropped_in_silence(self):
        self.use(np.sum)
        self.inputs, self.reference = {"X": gaussian(5)}, np.sum
        self.assertIn("max_calls=2 left the contract and the outputs", self.at_each_limit(self.check_output))

    def test_a_number_that_has_a_gradient(self):
        backward = self.counted(lambda g, y, x, s: (g * s, (g * x).sum()))
        check = partial(gradcheck, self.counted(np.multiply), (gaussian(3), 0.7), backward=backward)
        self.assertRegex(self.at_each_limit(check), r"the formula of \S+ and any gradient of")

    def test_each_implementation_has_its_own(self):
        op = self.use_square()
        op.implementation("other")(op.forward).backward(op.backward_kernel)
        calls = [result.calls for result in self.check_grad().implementations]
        self.assertEqual([r.calls for r in self.check_grad(max_calls=max(calls)).implementations], calls)
        with self.weak("max_calls=1 left the gradients unchecked"):
            self.assertEqual(self.compare_grad(max_calls=1).calls, 2)

    def test_second_order(self):
        self.op_type, self.inputs = "silu", {"X": gaussian(3)}
        said = self.at_each_limit(self.check_double_grad)
        self.assertIn("the formula of X and the second order unchecked", said)
        self.assertIn("left the second order unchecked", said)


class TestSettings(Case):
    def setUp(self):
        self.use_square()

    def test_the_variable(self):
        os.environ["OPTEST_MAX_CALLS"] = "5"
        with self.weak("OPTEST_MAX_CALLS=5 left the formula of X unchecked; raise OPTEST_MAX_CALLS"):
            self.assertEqual(self.check_grad().calls, 5)
        self.assertEqual(self.check_grad(max_calls=np.int64(100)).status, "passed")
        for text in ("1e3", "inf", " "):
            os.environ["OPTEST_MAX_CALLS"] = text
            self.assertEqual(self.check_grad().status, "passed")

    def test_the_default(self):
        self.assertEqual(budget.Budget.of(None).limit, 10_000)
        self.addCleanup(setattr, budget, "MAX_CALLS", budget.MAX_CALLS)
        budget.MAX_CALLS = 30
        self.assertGreater(self.check_grad(exhaustive=True).calls, 30)
        budget.MAX_CALLS = 5
        with self.weak("the default limit of 5 calls left .* with max_calls= or OPTEST_MAX_CALLS"):
            self.check_grad()

    def test_exhaustive_is_refused_if_it_cannot_fit(self):
        with self.assertRaisesRegex(ValueError, "over the limit of 20.*max_calls=") as caught:
            self.check_grad(exhaustive=True, max_calls=20)
        enough = int(re.search(r"max_calls=(\d+)", str(caught.exception))[1])
        self.assertEqual(self.check_grad(exhaustive=True, max_calls=enough).status, "passed")

    @parameterized.expand(
        [(0, ValueError), (-1, ValueError), (2.5, TypeError), (True, TypeError), ("9", TypeError)]
    )
    def test_a_bad_value(self, value, error):
        call = partial(gradcheck, sin, gaussian(3), backward=sin_grad)
        for check in (call, self.check_grad, self.check_output, self.check_sweep, self.check_edges):
            with self.assertRaisesRegex(error, "max_calls must be"):
                check(max_calls=value)

    @parameterized.expand(["many", "nan", "-1"])
    def test_a_bad_variable(self, text):
        os.environ["OPTEST_MAX_CALLS"] = text
        with self.assertRaisesRegex(ValueError, "OPTEST_MAX_CALLS must be"):
            self.check_grad()

    def test_zero_only_refuses_the_work_on_each_element(self):
        os.environ["OPTEST_MAX_CALLS"] = "0"
        self.assertEqual(self.check_grad().status, "passed")
        with self.assertRaisesRegex(ValueError, "over the limit of 0"):
            self.check_grad(exhaustive=True)


class TestSweeps(Budgeted):
    def swept(self, reference, backward, limit, dtype="float32"):
        def make(width=4):
            return gaussian(width, dtype=dtype)

        return verdict(sweep, sin, reference, make, backward=backward, max_calls=limit, max_cases=12)

    @parameterized.expand(itertools.product(["float64", "bfloat16"], [None, np.sin]))
    def test_a_right_kernel(self, dtype, reference):
        for limit in (1, 3, 4, 6, 12, 16, 20):
            status, result = self.swept(reference, sin_grad, limit, dtype)
            self.assertNotEqual(status, "failed", result)
            self.assertLessEqual(result.calls, limit * 13)
            self.assertTrue(limit > 4 or f"max_calls={limit} left" in str(result), result)
        self.assertEqual(self.swept(reference, sin_grad, 200, dtype)[0], "passed")

    @slow
    def test_a_mismatch_in_one_case_is_told(self):
        def backward(g, y, x):
            return sin_grad(g, y, x) * x.dtype.type(1 + (x.size == 3))

        found = [self.swept(None, backward, limit) for limit in (20, *range(40, 200, 10), 1000)]
        self.assertNotIn("passed", [status for status, _ in found])
        self.assertRegex("".join(str(result) for _, result in found), f"with width=3.*, {UNSETTLED}")
        self.assertEqual(found[-1][0], "failed")

    @parameterized.expand(itertools.product(["check_sweep", "check_edges"], FLOATS[:2]))
    def test_of_a_test(self, method, dtype):
        self.use_square()
        self.dtype, self.reference = dtype, np.square
        for limit in (1, 5, 9):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", WeakCheckWarning)
                getattr(self, method)(max_calls=limit, **{"max_cases": 8} if method == "check_sweep" else {})
            self.assertIn(f"max_calls={limit} left", str(caught[0].message))


@needs("torch")
class TestTorch(Budgeted):
    def function(self, factor):
        import torch

        class Sin(torch.autograd.Function):
            generate_vmap_rule = True

            @staticmethod
            def forward(x):
                return x.sin()

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(*inputs)
                ctx.save_for_forward(*inputs)

            @staticmethod
            def backward(ctx, dout):
                return dout * ctx.saved_tensors[0].cos() * factor

            jvp = backward

        return self.counted(Sin.apply)

    @parameterized.expand(
        itertools.product(
            ["gradcheck", "compare", "check_grad"],
            [1, 1.1],
            ["reverse", "forward", "reverse forward vmap", "second"],
        )
    )
    @slow
    def test_each_limit(self, door, factor, modes):
        import torch

        function, x = self.function(factor), torch.from_numpy(gaussian(17, dtype="float32"))
        options = {"order": 2} if modes == "second" else {"modes": modes.split()}
        if door == "check_grad":
            self.use(np.sin).implementation("ours", framework="torch")(lambda x: function(x))
            self.inputs = {"X": x}
            check = self.check_double_grad if options.pop("order", None) else self.check_grad
            check = partial(check, implementations="ours", **options)
        else:
            sides = (function,) if door == "gradcheck" else (function, torch.sin)
            check = partial(gradcheck if door == "gradcheck" else compare, *sides, x, **options)
        said = self.at_each_limit(check)
        if factor == 1 and "vmap" in modes:
            self.assertRegex(said, "forward mode and vmap unchecked(?s:.*)left some of vmap unchecked")
