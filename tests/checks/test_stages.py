"""Each step of the gradient check, on a bare kernel: no test class, no registry and no diagnosis."""

import itertools
import unittest

import numpy as np
from parameterized import parameterized

from optest.checks.evidence import Mismatch, WrongFormula, WrongShape
from optest.checks.gradient import check_gradient
from optest.checks.gradient_values import Reference
from optest.checks.judgement import WrongValues
from optest.checks.output import check_output
from optest.core.dtypes import FLOAT16, FLOAT32, FLOAT64
from optest.core.kernel import Kernel, Sample
from optest.core.options import GradOptions, OutputOptions

X = np.random.default_rng(0).uniform(0.5, 2, (60, 70))


def kernel_of(backward=None, forward=np.square, **traits):
    """``backward`` takes ``dout`` and ``x``."""
    return Kernel(
        "numpy",
        lambda inputs: {"Out": forward(inputs["X"])},
        lambda douts, outs, inputs: {"X": (backward or right)(douts["Out"], inputs["X"])},
        **traits,
    )


def sample_of(dtype):
    return Sample("square", {"X": X.astype(dtype)}, dtype, 0)


def checked(kernel, dtype=FLOAT64, reference=None):
    return check_gradient(sample_of(dtype), kernel, GradOptions(("X",)), reference)


def right(dout, x):
    return 2 * dout * x


def overwriting(dout, x):
    return np.multiply(dout, 2 * x, out=dout)


def ignoring_strides(dout, x):
    return right(dout, x.ravel("K").reshape(x.shape))


def counting():
    calls = itertools.count(1)
    return lambda dout, x: next(calls) * right(dout, x)


class TestContract(unittest.TestCase):
    @parameterized.expand(
        [
            ("modified its argument dout", overwriting, type(None)),
            ("as strided arrays", ignoring_strides, Mismatch),
            ("between two calls", counting(), Mismatch),
            ("has shape", lambda dout, x: right(dout, x).T, WrongShape),
            ("has dtype", lambda dout, x: right(dout, x).astype(FLOAT32), WrongShape),
        ]
    )
    def test_a_breach(self, text, backward, evidence):
        failure = checked(kernel_of(backward)).failure
        self.assertEqual((failure.kind, type(failure.evidence)), ("contract", evidence))
        self.assertIn(text, failure.summary)

    def test_what_a_kernel_declares_is_no_breach(self):
        self.assertEqual(checked(kernel_of(overwriting, in_place=True)).status, "passed")
        self.assertEqual(checked(kernel_of(ignoring_strides, contiguous=True)).status, "passed")


class TestValues(unittest.TestCase):
    def test_a_narrow_test_is_differenced_in_float64(self):
        result = checked(kernel_of(), FLOAT16)
        self.assertEqual(result.compared, ("differences in float64", "float64 backward"))
        self.assertEqual((result.status, result.dtypes), ("passed", ("float16", "float64")))

    def test_a_wrong_formula_fails_though_the_dtype_would_hide_it(self):
        failure = checked(kernel_of(lambda dout, x: 1.00001 * right(dout, x)), FLOAT16).failure
        self.assertEqual((failure.kind, type(failure.evidence)), ("formula", WrongFormula))
        self.assertAlmostEqual(failure.actual / failure.expected, 1.00001)

    @parameterized.expand([("by_element", 1.02, "too far from"), ("overall", 1.004, "too large overall")])
    def test_a_fault_of_the_narrow_branch_fails_the_precision(self, _, factor, text):
        backward = lambda dout, x: right(dout, x) * (factor if x.dtype == FLOAT16 else 1)
        failure = checked(kernel_of(backward), FLOAT16).failure
        self.assertEqual((failure.kind, type(failure.evidence)), ("precision", WrongValues))
        self.assertIn(text, failure.summary)

    def test_a_fallback_reference_serves_only_a_kernel_that_cannot_be_widened(self):
        cube = Reference(kernel_of(lambda dout, x: 3 * dout * x * x, lambda x: x**3), always=False)
        self.assertEqual(checked(kernel_of(), FLOAT32, cube).status, "passed")
        self.assertEqual(checked(kernel_of(dtypes=(FLOAT32,)), FLOAT32, cube).status, "failed")
        self.assertEqual(checked(kernel_of(), FLOAT32, Reference(cube.kernel, always=True)).status, "failed")


class TestOutput(unittest.TestCase):
    def checked(self, *references):
        return check_output(sample_of(FLOAT32), kernel_of(), OutputOptions(), references, has_peers=False)

    def test_it_needs_something_to_compare_with(self):
        self.assertEqual([self.checked().status, self.checked(kernel_of()).status], ["weak", "passed"])

    def test_the_evidence_marks_the_wrong_elements(self):
        failure = self.checked(kernel_of(forward=lambda x: x * x + (x > 1.5))).failure
        self.assertIsInstance(failure.evidence, WrongValues)
        np.testing.assert_array_equal(failure.evidence.mismatch.wrong, X > 1.5)
