"""check_output: what it compares with, and its tolerance."""

import itertools

import numpy as np
from parameterized import parameterized

from tests.support.cases import FLOATS, Case, square, uniform


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


class TestSources(Case):
    def setUp(self):
        self.op = self.use_square()
        self.x = self.inputs["X"]

    def test_outputs_and_reference_are_both_compared(self):
        self.outputs, self.reference = {"Out": self.x**2}, square
        self.assertEqual(self.check_output().compared, ("outputs", "reference"))
        self.reference = np.sqrt
        with self.fails(r"\(reference\)"):
            self.check_output()
        self.outputs, self.reference = {"Out": self.x}, square
        with self.fails(r"\(outputs\)"):
            self.check_output()

    def test_the_reference_gets_the_rounded_inputs_in_float64(self):
        seen = []
        self.dtype, self.reference = "float16", lambda x: seen.append(x.copy()) or x * x
        self.check_output()
        self.assertEqual(seen[0].dtype, np.float64)
        np.testing.assert_array_equal(seen[0], self.x.astype("float16"))

    @parameterized.expand(FLOATS[1:])
    def test_outputs_count_in_every_dtype(self, dtype):
        self.dtype, self.outputs = dtype, {"Out": 1.1 * self.x**2}
        with self.fails("Out is wrong"):
            self.check_output()

    def test_with_neither_the_precision_is_still_checked(self):
        self.use(lambda x: np.cumsum(x, dtype=x.dtype))
        self.dtype, self.inputs = "float32", {"X": uniform(8000)}
        with self.weak("formula was not checked"):
            self.assertEqual(self.check_output().dtypes, ("float32", "float64"))
        self.dtype = "float16"
        with self.fails("float64 forward"):
            self.check_output()

    def test_with_neither_the_contract_is_still_checked(self):
        calls = itertools.count()
        self.use(lambda x: x + next(calls))
        with self.fails("changed between two calls"):
            self.check_output()

    def test_shapes_must_match(self):
        self.use(lambda x: x.sum())
        self.outputs = {"Out": [self.x.sum()]}
        with self.fails(r"shape \(\), but \(1,\)"):
            self.check_output()

    def test_expected_dtypes_are_not_compared(self):
        self.inputs, self.outputs = {"X": np.array([2.0, 3.0])}, {"Out": np.array([4, 9], "int32")}
        self.check_output()
        self.inputs, self.outputs = {"X": np.array([2, 3])}, {"Out": np.array([4, 9], "float32")}
        self.check_output()

    def test_an_output_that_lost_precision_is_reported(self):
        self.use(lambda x: np.float16(x * x))
        self.outputs = {"Out": self.x**2}
        with self.weak("Out is float16, narrower than the inputs"):
            self.check_output()
        self.outputs = {"Out": np.float16(self.x**2)}
        self.check_output()

    def test_an_imaginary_part_is_not_dropped(self):
        self.outputs = {"Out": self.x**2 + 1j}
        with self.fails():
            self.check_output()

    def test_no_check_set(self):
        calls = itertools.count()
        self.use(lambda x: (x * x, np.full(3, next(calls))), outputs=["Out", "Workspace"])
        self.outputs = {"Out": self.x**2, "Workspace": np.zeros(7)}
        with self.fails("Workspace"):
            self.check_output()
        for names in ("Workspace", ["Workspace"], ("Workspace",), {"Workspace"}):
            self.assertEqual(self.check_output(no_check_set=names).outputs, ("Out",))
        with self.weak("no output was compared"):
            self.check_output(no_check_set=["Out", "Workspace"])

    def test_an_expected_output_that_is_absent(self):
        self.use(lambda x: (x * x, None), outputs=["Out", "Mask?"])
        self.outputs = {"Out": self.x**2}
        self.check_output()
        self.outputs["Mask"] = self.x > 0
        with self.fails("returned no Mask"):
            self.check_output()


class TestTolerance(Case):
    def off_by(self, error, x, dtype="float32"):
        self.use(lambda x: (x.astype("float64") * (1 + error)).astype(x.dtype))
        self.dtype, self.inputs, self.reference = dtype, {"X": x}, lambda x: x

    @parameterized.expand(
        [("float64", 1e-12, 1e-8), ("float32", 3e-6, 3e-5), ("float16", 1e-3, 1e-2), ("bfloat16", 8e-3, 8e-2)]
    )
    def test_follows_the_dtype(self, dtype, small, large):
        self.off_by(small, uniform(50), dtype)
        self.check_output()
        self.off_by(large, uniform(50), dtype)
        with self.fails():
            self.check_output()

    @parameterized.expand([(1e-9,), (1e-30,), (1e9,)])
    def test_follows_the_scale(self, scale):
        self.off_by(3e-6, scale * uniform(50))
        self.check_output()
        for error in (-1, 1e-4):
            self.off_by(error, scale * uniform(50))
            with self.fails():
                self.check_output()

    def test_one_huge_value_does_not_excuse_the_rest(self):
        self.use(lambda x: np.where(x < 10, x * 1.01, x))
        self.inputs, self.reference = {"X": np.float32([*uniform(50), 1e9])}, lambda x: x
        with self.fails():
            self.check_output()

    def test_each_given_term_replaces_only_itself(self):
        self.off_by(1e-3, uniform(50))
        self.check_output(atol=3e-3)
        self.check_output(rtol=2e-3)
        for options in ({"atol": 1e-4}, {"rtol": 1e-4}):
            with self.fails():
                self.check_output(**options)
        self.off_by(3e-6, uniform(50))
        self.check_output(atol=0)
        with self.fails():
            self.check_output(0, 0)

    @parameterized.expand(FLOATS)
    def test_rounding_is_always_allowed(self, dtype):
        self.use(softmax)
        self.dtype, self.inputs = dtype, {"X": np.random.uniform(-3, 3, (8, 10))}
        self.outputs = {"Out": softmax(self.inputs["X"])}
        self.check_output(atol=0, rtol=0)

    def test_warns_if_zeros_would_have_passed(self):
        self.off_by(0, 1e-6 * uniform(50))
        with self.weak("zeros would have passed for Out"):
            self.check_output(atol=1e-5)
        self.off_by(0, np.zeros(50))
        self.check_output(atol=1e-5)

    @parameterized.expand(itertools.product(FLOATS[1:], ["sin", "floor", "argmax"]))
    def test_allows_for_the_inputs_that_it_rounded(self, dtype, name):
        x = np.array([2.99999999, 99.1234567, 99.1234568, 50.7654321])
        self.use(getattr(np, name))
        self.dtype, self.inputs, self.outputs = dtype, {"X": x}, {"Out": getattr(np, name)(x)}
        self.assertEqual(self.check_output().compared, ("outputs",))

    @parameterized.expand(["float32", "float16"])
    def test_allows_for_expected_values_in_low_precision(self, dtype):
        x = uniform(500, 6, dtype=dtype)
        self.op_type, self.attrs = "reduce_sum", {"dim": [0]}
        self.inputs, self.outputs = {"X": x}, {"Out": np.cumsum(x, 0)[-1]}
        self.check_output()
        self.outputs = {"Out": x[:400].sum(0)}
        with self.fails():
            self.check_output()

    @parameterized.expand([("float16", 1.02), ("bfloat16", 1.1)])
    def test_their_rounding_does_not_excuse_a_wrong_factor(self, dtype, factor):
        x, y = uniform(16, 512, dtype=dtype), uniform(512, 16, dtype=dtype)
        self.inputs, self.outputs = {"X": x, "Y": y}, {"Out": (np.float32(x) @ np.float32(y)).astype(dtype)}
        self.use(lambda x, y: (factor * np.float32(x) @ np.float32(y)).astype(x.dtype), inputs="XY")
        with self.fails("compute them in float32"):
            self.check_output()

    def test_a_large_excuse_for_their_rounding_is_reported(self):
        x = uniform(10000, dtype="float16")
        self.use(lambda x: (1.03 * x.mean(dtype="float64")).astype(x.dtype))
        self.inputs, self.outputs = {"X": x}, {"Out": x.mean()}
        with self.weak("Out is off by 3.*expected values are in float16"):
            self.check_output()

    def test_inputs_that_the_test_itself_rounded_to_equal_values(self):
        x, y = 10 + uniform(200_000), 10 + uniform(200_000)
        self.use(np.subtract, inputs="XY")
        self.inputs, self.outputs = {"X": x.astype("bfloat16"), "Y": y.astype("bfloat16")}, {"Out": x - y}
        self.assertEqual(self.check_output().status, "passed")
        self.outputs = {"Out": 1.3 * (x - y)}
        with self.fails():
            self.check_output()

    def test_float32_inside_whatever_it_is_given(self):
        self.dtype, self.inputs, self.reference = "float32", {"X": uniform(500)}, lambda x: np.sin(1000 * x)
        self.use(lambda x: np.sin(1000 * np.float32(x)).astype(x.dtype))
        self.check_output()
        self.use(lambda x: np.sin(1000.1 * np.float32(x)).astype(x.dtype))
        with self.fails():
            self.check_output()

    @parameterized.expand(itertools.product(FLOATS, [None, "float32"]))
    def test_a_wrong_rule_right_on_a_jump(self, dtype, inside):
        self.use(lambda x: np.rint(x.astype(inside or x.dtype)).astype(x.dtype))
        self.dtype, self.inputs, self.reference = dtype, {"X": [0.3, 1.5, 2.5, 1.7]}, np.rint
        self.check_output()
        self.reference = lambda x: np.floor(x + 0.5)
        with self.fails(r"Out\[2\]"):
            self.check_output()

    @parameterized.expand(itertools.product(FLOATS[1:], [None, "int32"]))
    def test_rounding_may_cross_a_jump_nearby(self, dtype, result):
        self.use(lambda x: np.rint(x * x.dtype.type(7.3)).astype(result or x.dtype))
        self.dtype, self.inputs, self.reference = dtype, {"X": uniform(20000)}, lambda x: np.rint(x * 7.3)
        self.check_output()
        self.reference = lambda x: np.floor(x * 7.3)
        with self.fails():
            self.check_output()

    def test_a_result_that_is_truly_zero(self):
        self.use(lambda x: (x - x.mean(0)).sum(0))
        self.inputs, self.outputs = {"X": uniform(100, 4, dtype="float32")}, {"Out": np.zeros(4)}
        self.check_output()

    def test_integers_are_exact(self):
        x = np.array([1, 2**62 + 1])
        self.use(lambda x: x.copy())
        self.inputs, self.outputs = {"X": x}, {"Out": x}
        self.check_output()
        for error, index in (([1, 0], 0), ([0, 1], 1)):
            self.outputs = {"Out": x + error}
            with self.fails(rf"Out\[{index}\]") as caught:
                self.check_output()
        self.assertIn(str(2**62 + 2), str(caught.exception))


class TestNotFinite(Case):
    def compare(self, actual, expected, **options):
        self.use(lambda x: np.array([1.0, actual]))
        self.inputs, self.outputs = {"X": np.ones(2)}, {"Out": np.array([1.0, expected])}
        return self.check_output(**options)

    def test_nan_needs_equal_nan(self):
        with self.fails("equal_nan=True"):
            self.compare(np.nan, np.nan)
        self.compare(np.nan, np.nan, equal_nan=True)

    def test_like_infinities_agree(self):
        self.assertEqual(self.compare(-np.inf, -np.inf).status, "passed")

    @parameterized.expand(itertools.permutations([1.0, np.nan, np.inf, -np.inf], 2))
    def test_unlike_values_never_do(self, actual, expected):
        with self.fails(r"Out\[1\]"):
            self.compare(actual, expected, equal_nan=True, atol=0.1)

    def test_overflow_inside_a_16_bit_kernel(self):
        self.use(lambda x: np.log1p(np.exp(x)))
        self.dtype, self.inputs, self.reference = "float16", {"X": [1.0, 20.0]}, lambda x: np.logaddexp(0, x)
        with self.fails("got inf"):
            self.check_output()
