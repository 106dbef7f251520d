"""Causes of a wrong output."""

import numpy as np
from parameterized import parameterized

from tests.diagnosis.helpers import Diagnosed, changed

SQUARE = (6, 6)


class TestPatterns(Diagnosed):
    @parameterized.expand(
        [
            ("factor", lambda y: 2 * y, "a constant factor: Out is 2 times what it should be$"),
            ("sign", np.negative, "the sign is wrong"),
            ("mean_for_sum", lambda y: y / 6, "1/N for N = 6"),
            ("zeros", np.zeros_like, "a factor of 0: Out is zero"),
            ("offset", lambda y: y - 0.25, "a constant offset: Out is 0.25 too small"),
            ("transposed", lambda y: y.T.copy(), "right once it is transposed"),
            ("flipped", lambda y: y[::-1].copy(), "reversed along axis 0"),
            ("shifted", lambda y: np.roll(y, 1, 1), "rolled by -1 along axis 1"),
            ("shuffled", lambda y: y[[2, 0, 1, 5, 3, 4]], None),
            ("rounded", lambda y: y.astype(np.float16).astype(float), "rounding noise.* float16"),
            ("last_row_zero", changed(np.array, -1, 0), "in the last row.* Out is zero"),
            ("column_doubled", changed(np.array, (..., 2), 2), "in column 2.* 2 times"),
            ("factor_and_offset", lambda y: 2 * y + 1, None),
            ("transposed_and_doubled", lambda y: 2 * y.T, None),
            ("one_stray_value", changed(np.array, (2, 3), 1.2345), None),
            ("another_function", np.tanh, None),
        ]
    )
    def test_fault(self, _, fault, cause):
        self.has_cause(self.output_failure(lambda x: fault(np.sin(x)), np.sin, X=SQUARE), cause)

    @parameterized.expand(["float32", "float16", "bfloat16"])
    def test_factor_in_any_dtype(self, dtype):
        self.dtype = dtype
        self.has_cause(self.output_failure(lambda x: np.sin(x) + np.sin(x), np.sin, X=SQUARE), "is 2 times")

    @parameterized.expand(["float64", "bfloat16"])
    def test_like_values_are_no_permutation(self, dtype):
        self.dtype = dtype
        x = self.uniform(0, 1, 100_000)
        self.has_cause(
            self.output_failure(lambda x: (7 * x.astype(float) % 1).astype(x.dtype), np.abs, X=x), None
        )

    def test_equal_values_show_neither_factor_nor_offset(self):
        self.has_cause(self.output_failure(lambda x: x + 0.3, np.abs, X=np.full(SQUARE, 0.7)), None)

    @parameterized.expand([("bessel", 36 / 35, r"N/\(N-1\) for N = 36"), ("anything", 1.0345, None)])
    def test_scalar(self, _, factor, cause):
        self.has_cause(self.output_failure(lambda x: factor * x.var(), np.var, X=SQUARE), cause)

    def test_input_returned(self):
        self.has_cause(self.output_failure(np.array, np.sin, X=SQUARE), None)

    def test_outputs_exchanged(self):
        self.output_slots = ["Sin", "Cos"]
        failure = self.output_failure(
            lambda x: (np.cos(x), np.sin(x)), lambda x: (np.sin(x), np.cos(x)), X=SQUARE
        )
        self.has_cause(failure, None)

    def test_indices_off_by_one(self):
        failure = self.output_failure(lambda x: x.argmax(1) + 1, lambda x: x.argmax(1), X=(40, 9))
        self.has_cause(failure, "Out is 1 too large")

    def test_conjugate(self):
        x = np.random.normal(size=SQUARE) + 1j * np.random.normal(size=SQUARE)
        self.has_cause(self.output_failure(lambda x: (x * x).conj(), np.square, X=x), "conjugate")

    def test_nan_at_zero(self):
        x = np.where(np.eye(6), 0, np.random.normal(size=SQUARE))
        failure = self.output_failure(lambda x: np.sin(x) / x, lambda x: np.sinc(x / np.pi), X=x)
        self.has_cause(failure, "NaN wherever X is 0")
        self.assertEqual(failure.extent, "6 of 36 elements (NaN), all where X is 0")

    def test_nan_in_a_constant_row_is_not_put_down_to_its_zeros(self):
        x = np.random.normal(size=SQUARE)
        x[2] = 0
        scaled = lambda eps: lambda x: (x - x.mean(1)[:, None]) / (x.std(1)[:, None] + eps)
        self.assertNotIn("is 0", self.output_failure(scaled(0), scaled(1e-30), X=x).cause or "")


class TestNarrowDtypes(Diagnosed):
    dtype = "float16"

    def test_overflow(self):
        forward, reference = lambda x: np.log1p(np.exp(x)), lambda x: np.logaddexp(0, x)
        failure = self.output_failure(forward, reference, X=self.uniform(1, 20, 200))
        self.has_cause(failure, "overflow at large values in float16.*right in float64")
        self.assertRegex(failure.extent, r"\(infinite\), all where X > 11")

    def test_a_nan_at_large_values_that_stays_in_float64_is_no_overflow(self):
        self.dtype = "float16"
        forward = np.errstate(all="ignore")(lambda x: np.sin(x) + 0 * np.sqrt(4 - x))
        failure = self.output_failure(forward, np.sin, X=self.uniform(1, 8, 40))
        self.assertNotIn("overflow", failure.cause or "")

    def test_overflow_with_a_wrong_formula(self):
        forward, reference = lambda x: np.log(np.exp(x) + 2), lambda x: np.logaddexp(0, x)
        self.has_cause(self.output_failure(forward, reference, X=self.uniform(1, 20, 200)), None)

    @parameterized.expand(["float16", "bfloat16"])
    def test_running_sum(self, dtype):
        self.dtype = dtype
        forward = lambda x: np.add.accumulate(x, 1, dtype=x.dtype)[:, -1]
        failure = self.output_failure(forward, lambda x: x.sum(1), X=self.uniform(0, 1, 5, 6000))
        self.has_cause(failure, f"a long sum accumulates rounding in {dtype}")

    def test_short_sum_is_no_rounding(self):
        forward = lambda x: x[:, : 40 if x.itemsize == 2 else None].astype(float).sum(1).astype(x.dtype)
        failure = self.output_failure(forward, lambda x: x.sum(1), X=self.uniform(0, 1, 5, 50))
        self.has_cause(failure, None)
        self.assertIn("In float64 forward gives the expected values", self.message)
