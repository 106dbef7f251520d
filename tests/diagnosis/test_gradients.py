"""Each cause of a wrong gradient is named when it is the fault, and not when it only looks like it."""

import numpy as np
from parameterized import parameterized

from tests.diagnosis.helpers import Diagnosed, changed, rows, sigmoid, sin_grad, softmax

SMALL = (6, 7)


def scatter(g, x, index):
    dx = np.zeros_like(x)
    np.add.at(dx, index, g)
    return dx, None


def assign(g, x, index):
    dx = np.zeros_like(x)
    dx[index] = g
    return dx, None


def leaky(x):
    return np.where(x > 0, x, 0.2 * x)


class TestFactors(Diagnosed):
    @parameterized.expand(
        [
            ("sign", -1, "-1 times the true one: the sign is wrong"),
            ("two", 2, "is 2 times the true one$"),
            ("zero", 0, "a factor of 0: backward returns all zeros"),
            ("one_over_n", 1 / 42, "1/N for N = 42, the size of X"),
            ("n", 7, r"is 7 times the true one \(which equals N for N = 7, the length of axis 1 of X\)"),
            ("bessel", 6 / 5, r"N/\(N-1\) for N = 6, the length of axis 0"),
            ("root", 7**-0.5, r"1/sqrt\(N\) for N = 7"),
            ("count", 5 / 7, "is 0.7142857 times the true one$"),
            ("base", np.log(2), "equals ln 2"),
            ("slight", 1.00001, "a constant factor: the gradient is 1.00001 times the true one$"),
        ]
    )
    def test_factor_is_named(self, _, factor, cause):
        self.explains(cause, np.sin, lambda g, y, x: factor * g * np.cos(x), X=SMALL)

    @parameterized.expand(["float64", "float32", "float16", "bfloat16"])
    def test_any_dtype(self, dtype):
        self.dtype = dtype
        self.explains("is 1.5 times", np.sin, lambda g, y, x: (1.5 * g * np.cos(x)).astype(x.dtype), X=SMALL)

    def test_kernel_that_only_takes_float32(self):
        self.dtype, self.traits = "float32", {"dtypes": ["float32"]}
        self.explains("is 2 times", np.sin, lambda g, y, x: 2 * g * np.cos(x), X=SMALL)

    def test_factor_is_the_size_of_a_broadcast(self):
        backward = lambda g, y, x, b: (g, g.mean((0, 1)))
        self.explains("1/N for N = 21, the size of X over that of B", np.add, backward, X=(3, 7, 5), B=(5,))

    def test_factor_is_the_share_of_unmasked_rows(self):
        forward = lambda x, keep: np.sin(x)[keep == 1].sum() / keep.sum()
        backward = lambda g, y, x, keep: (g * np.cos(x) * keep[:, None] / len(x), None)
        keep = np.array([1, 1, 0, 1, 1, 1, 0, 1, 1, 1])
        self.explains("8/10; 8 of 10 rows get a gradient", forward, backward, X=(10, 5), Keep=keep)

    def test_factor_shows_no_digits_of_noise(self):
        forward, backward = lambda x: np.sqrt(x).sum(), lambda g, y, x: 1.003 * g / 2 / np.sqrt(x)
        self.explains("is 1.003 times", forward, backward, X=np.geomspace(1e-12, 1e4, 150))

    def test_scalar(self):
        self.explains("is 2 times", np.sin, lambda g, y, x: 2 * g * np.cos(x), X=np.array(0.3))

    @parameterized.expand([("scalar", np.array(0.3)), ("constant", np.full(SMALL, 0.3))])
    def test_one_value_shows_no_factor(self, _, x):
        self.explains(None, np.sin, lambda g, y, x: g * np.exp(x), X=x)

    def test_nearly_constant_is_no_factor(self):
        self.explains(None, np.sin, lambda g, y, x: g * np.cos(x) * (2 + 1e-3 * np.sin(9 * x)), X=SMALL)

    def test_factor_that_follows_the_input(self):
        cause = "the factor changes with X|the error is a multiple of X"
        failure = self.explains(cause, np.linalg.norm, lambda g, y, x: g * x, X=(20,))
        self.assertNotIn("constant", failure.cause)

    def test_second_fault_spoils_the_factor(self):
        self.explains(None, np.sin, changed(lambda g, y, x: 2 * sin_grad(g, y, x), (2, 3), 1.5), X=SMALL)

    def test_second_fault_outside_the_sample_spoils_the_factor(self):
        backward = changed(lambda g, y, x: 4 * g * x, (77, 33), 1.5)
        self.explains(None, lambda x: (x * x).sum(), backward, X=self.uniform(1, 2, 100, 100))

    def test_factor_on_a_range(self):
        backward = lambda g, y, x: g * np.where(x > 0, 1, 0.01)
        self.explains("where X < 0, and only there, the gradient is 0.05 times", leaky, backward, X=(200,))

    def test_factor_on_one_element(self):
        self.explains(
            r"in X\[2, 3\], and only there.* 1.01 times", np.sin, changed(sin_grad, (2, 3), 1.01), X=SMALL
        )

    def test_stray_value_is_no_factor(self):
        backward = lambda g, y, x: g * np.where(np.arange(20) == 7, x, np.cos(x))
        self.explains(None, np.sin, backward, X=(20,))

    def test_part_left_zero(self):
        self.explains("leaves the gradient zero in the last row", np.sin, changed(sin_grad, -1, 0), X=SMALL)

    def test_mask_forgotten(self):
        self.explains(
            "true gradient is zero where X < 0", lambda x: np.maximum(x, 0), lambda g, y, x: g, X=(200,)
        )

    def test_mask_forgotten_with_elements_on_its_edge(self):
        x = np.random.permutation(np.r_[self.uniform(0, 4, 90), np.full(10, 2.0)])
        self.explains("true gradient is zero where X > 2", lambda x: np.minimum(x, 2), lambda g, y, x: g, X=x)

    def test_zeros_scattered_in_a_place_do_not_fill_it(self):
        backward = changed(sin_grad, ([2, 3, 4], [11, 15, 12]), 0)
        self.explains(r"zero in some elements in X\[2:5, 11:16\]", np.sin, backward, X=(20, 20))

    def test_step_function(self):
        self.explains("zero throughout.*passes dout through", np.floor, lambda g, y, x: g, X=SMALL)

    def test_factor_for_each_row(self):
        forward = lambda x: np.linalg.norm(x, axis=1)
        self.explains(
            "along each line of axis 1, the error is a multiple of X",
            forward,
            lambda g, y, x: g[:, None] * x,
            X=SMALL,
        )


class TestCotangent(Diagnosed):
    @parameterized.expand(
        [
            ("ignored", np.ones_like, "ignores dout"),
            ("sign_dropped", np.abs, "drops the sign of dout"),
            ("rectified", lambda g: np.maximum(g, 0), "negative elements of dout as 0"),
            ("negatives_halved", lambda g: np.maximum(g, g / 2), None),
            ("squared", np.square, None),
            ("clipped", lambda g: np.clip(g, -0.3, 0.3), "right for a small dout"),
            ("first_only", lambda g: g.flat[0], None),
            ("first_column", lambda g: g[:, :1], "only the first slice of dout along axis 1"),
            ("first_column_and_doubled", lambda g: 2 * g[:, :1], None),
            ("rounded", lambda g: g.astype(np.float16), "rounds to a lower precision inside"),
            ("rounded_and_biased", lambda g: g.astype(np.float16) * np.linspace(1, 1.01, 7) ** 2, None),
            ("averaged", np.mean, None),
            ("plus_one", lambda g: g + 1, None),
            ("ignored_and_doubled", lambda g: 2.0, None),
            ("sign_dropped_and_doubled", lambda g: 2 * np.abs(g), None),
        ]
    )
    def test_use_of_dout(self, _, change, cause):
        self.explains(cause, np.sin, lambda g, y, x: change(g) * np.cos(x), X=SMALL)

    @parameterized.expand([("dropped", 1, "drops the dout of Cos"), ("and_doubled", 2, None)])
    def test_second_output(self, _, factor, cause):
        self.output_slots = ["Sin", "Cos"]
        forward = lambda x: (np.sin(x), np.cos(x))
        self.explains(cause, forward, lambda g, y, x: factor * g[0] * np.cos(x), X=SMALL)

    @parameterized.expand(
        [
            ("last_rows", lambda g: g[:-3].sum(0), r"part of dout, the last 3 rows, dout\[17:, :\]"),
            ("first_row", lambda g: g[1:].sum(0), "part of dout, the first row"),
            ("not_summed", lambda g: g[0], "a broadcast is not summed.*only the first"),
            ("short_and_doubled", lambda g: 2 * g[:-3].sum(0), None),
        ]
    )
    def test_bias(self, _, reduce, cause):
        self.explains(cause, np.add, lambda g, y, x, b: (g, reduce(g)), X=(20, 5), B=(5,))

    @parameterized.expand(
        [
            ("assigned", assign, "repeated indices are overwritten.*only the last"),
            (
                "assigned_backwards",
                lambda g, x, i: assign(g[::-1], x, i[::-1]),
                "overwritten.*only the first",
            ),
            # These two lose the very same rows of dout as those above.
            ("loop_starts_late", lambda g, x, i: scatter(g[1:], x, i[1:]), "part of dout, the first row"),
            ("loop_stops_early", lambda g, x, i: scatter(g[:-1], x, i[:-1]), "part of dout, the last row"),
            ("assigned_and_doubled", lambda g, x, i: assign(2 * g, x, i), None),
        ]
    )
    def test_gather(self, _, backward, cause):
        index = np.array([3, 1, 5, 3])
        self.explains(cause, lambda x, i: x[i], lambda g, y, x, i: backward(g, x, i), X=SMALL, Index=index)


class TestMixups(Diagnosed):
    def test_one_equal_pair_is_no_wrong_order(self):
        a, b = np.random.normal(size=(10, 1, 5)), np.random.normal(size=(10, 5))
        a[5, 0, 3] = b[2, 3]
        backward = lambda g, y, a, b: ((g * (a != b)).sum(1, keepdims=True), g.sum(0))
        failure = self.gradient_failure(np.add, backward, A=a, B=b)
        self.assertNotIn("order", failure.cause or "")

    def test_output_for_input(self):
        forward = lambda x: np.logaddexp(0, x)
        self.explains(
            "uses the output where it needs the input", forward, lambda g, y, x: g * sigmoid(y), X=SMALL
        )

    def test_input_for_output(self):
        self.explains("uses the input where it needs the output", np.exp, lambda g, y, x: g * x, X=SMALL)

    def test_swap_that_does_not_mend(self):
        self.explains(None, np.tanh, lambda g, y, x: g * (1 - x**3), X=SMALL)

    def test_nan_that_the_output_steps_round(self):
        backward = lambda g, y, x: g * (x > 0) + 0 * np.sqrt(x)
        self.explains(None, lambda x: np.maximum(x, 0), backward, X=SMALL)

    @parameterized.expand(
        [
            ("exchanged", lambda g, x, y: (g * x, g * y), "returned in each other's place"),
            ("own_input", lambda g, x, y: (g * x, g * x), None),
            ("chain_rule", lambda g, x, y: (g, g * x), None),
        ]
    )
    def test_product(self, _, backward, cause):
        self.explains(cause, np.multiply, lambda g, out, x, y: backward(g, x, y), X=SMALL, Y=SMALL)

    @parameterized.expand(
        [
            ("result", lambda g, x, y: (g @ y.T, g.T @ x), "the gradient is right once it is transposed$"),
            ("operand", lambda g, x, y: (g @ y, x.T @ g), "reads Y in the wrong order.*transposed"),
            ("result_and_doubled", lambda g, x, y: (g @ y.T, 2 * g.T @ x), None),
        ]
    )
    def test_transpose(self, _, backward, cause):
        self.explains(cause, np.matmul, lambda g, out, x, y: backward(g, x, y), X=(5, 5), Y=(5, 5))

    def test_reshape_for_transpose(self):
        self.explains("transposed", lambda x: x.T.copy(), lambda g, y, x: g.reshape(x.shape), X=SMALL)

    def test_flip(self):
        self.explains("reversed along axis 1", lambda x: x[:, ::-1].copy(), lambda g, y, x: g, X=SMALL)

    def test_dout_in_the_wrong_order(self):
        backward = lambda g, y, x: g.cumsum(1)[:, ::-1]
        self.explains("reads dout in the wrong order.*axis 1", lambda x: x.cumsum(1), backward, X=SMALL)

    def test_scan_in_the_wrong_direction(self):
        self.explains(None, lambda x: x.cumsum(1), lambda g, y, x: g.cumsum(1), X=SMALL)

    def test_wrong_axis(self):
        self.explains("the wrong axis", softmax, lambda g, y, x: y * (g - (g * y).sum(0)), X=SMALL)

    def test_bad_remainder_loop_is_no_wrong_axis(self):
        def backward(g, y, x):
            return g * np.where(np.arange(x.shape[1]) < x.shape[1] // 4 * 4, np.cos(x), np.exp(x))

        self.explains(None, np.sin, backward, X=(8, 11))

    def test_one_sided_clamp_is_no_wrong_sign(self):
        backward = lambda g, y, x: g * np.cosh(np.minimum(x, 2))
        self.explains(None, np.sinh, backward, X=self.uniform(0, 3, 60))

    def test_not_symmetrised(self):
        self.explains("averaged with its transpose", lambda x: (x + x.T) / 2, lambda g, y, x: g, X=(5, 5))

    def test_comparison_turned_round(self):
        self.explains("handed -X", leaky, lambda g, y, x: g * np.where(x < 0, 1, 0.2), X=SMALL)

    @parameterized.expand([("inside", 1e-3, 0, "handed X - 0.001"), ("outside", 0, 1e-2, None)])
    def test_epsilon(self, _, inside, outside, cause):
        backward = lambda g, y, x: g / 2 / (np.sqrt(x + inside) + outside)
        self.explains(cause, np.sqrt, backward, X=self.uniform(0.01, 1, 30))

    @parameterized.expand(
        [
            ("derivative", lambda g, x: 2 * g * x, "a conjugate is missing"),
            ("result", lambda g, x: 2 * g.conj() * x, "is the conjugate of the true one"),
            ("factor", lambda g, x: g * x.conj(), "is 0.5 times"),
        ]
    )
    def test_complex(self, _, backward, cause):
        x = np.random.normal(size=SMALL) + 1j * np.random.normal(size=SMALL)
        self.explains(cause, np.square, lambda g, y, x: backward(g, x), X=x)


class TestTerms(Diagnosed):
    def test_residual_path(self):
        self.explains(None, lambda x: x + np.sin(x), sin_grad, X=SMALL)

    def test_mean_term(self):
        forward = lambda x: x - rows(np.mean, x)
        self.explains(
            "along each line of axis 1, the error is one value", forward, lambda g, y, x: g, X=SMALL
        )

    def test_normaliser_term(self):
        self.explains("the error is a multiple of Out", softmax, lambda g, y, x: g * y, X=SMALL)

    def test_normaliser_term_of_log_probabilities(self):
        self.explains(r"a multiple of exp\(Out\)", lambda x: np.log(softmax(x)), lambda g, y, x: g, X=SMALL)

    def test_rows_too_short_to_tell(self):
        self.explains(None, softmax, lambda g, y, x: g * y, X=(20, 3))


class TestSpecialValues(Diagnosed):
    def with_zeros(self):
        x = self.uniform(0.5, 2, *SMALL)
        x[[0, 2, 5], [3, 1, 4]] = 0
        return x

    def test_nan_at_zero(self):
        self.explains("gives NaN at zero", np.abs, lambda g, y, x: g * x / y, X=self.with_zeros())

    def test_nan_that_merely_lies_on_a_zero(self):
        self.explains(None, np.sin, changed(sin_grad, (0, 3), np.nan), X=self.with_zeros())

    def test_nan_from_ties_among_zeros(self):
        """Moving the zeros apart would clear it, but it is their tie that matters."""

        def backward(g, y, x):
            gaps = np.abs(x[:, :1] - x[:, 1:2])
            return g * np.cos(x) * gaps / gaps

        x = self.uniform(0.5, 2, *SMALL)
        x[2, :2] = 0
        self.assertNotIn("zero", self.gradient_failure(np.sin, backward, X=x).cause or "")

    def test_nan_at_a_point_that_any_move_leaves(self):
        x = self.with_zeros()
        backward = lambda g, y, at: g * np.cos(at) * (np.nan if np.array_equal(at, x) else 1)
        self.explains(None, np.sin, backward, X=x)

    def test_zero_at_the_end_of_a_wrong_range(self):
        x = np.where(np.eye(6), 0, np.random.choice([-1, 1], (6, 6)) * self.uniform(0.7, 2, 6, 6))
        backward = lambda g, y, x: g * np.cos(x) * np.where((x > -0.5) & (x <= 0), 2, 1)
        self.assertNotIn("exact zeros", self.gradient_failure(np.sin, backward, X=x).cause or "")

    def test_zero_in_a_product(self):
        backward = lambda g, y, x: np.nan_to_num((g * y)[:, None] / x)
        failure = self.explains("only at exact zeros", lambda x: x.prod(1), backward, X=self.with_zeros())
        self.assertIn("zero in a product", failure.notes[0])
        self.assertEqual(failure.extent, "3 of 42 elements, all where X is 0")

    def test_nan_at_infinity(self):
        x = np.where(np.tri(6, dtype=bool), np.random.normal(size=(6, 6)), -np.inf)
        backward = lambda g, y, x: y * (g - rows(np.sum, g * y)) + 0 * x
        self.explains("gives NaN at an infinite input", softmax, backward, X=x)

    def test_kink_at_zero(self):
        backward = lambda g, y, x: g * (np.sign(x) + 3 * (x == 0))
        failure = self.explains("only on the kink where X is 0", np.abs, backward, X=self.with_zeros())
        self.assertEqual(failure.extent, "only on kinks (3 of 42 elements are on one)")

    def test_other_kink(self):
        backward = lambda g, y, x: g * (np.sign(x - 1) + 3 * (x == 1))
        self.explains("only on kinks or ties", lambda x: np.abs(x - 1), backward, X=self.with_zeros() + 1)

    def test_fault_on_and_off_the_kinks(self):
        forward = lambda x: np.abs(x - 1)
        self.explains("is 3 times", forward, lambda g, y, x: 3 * g * np.where(x < 1, -1, 1), X=np.ones(SMALL))


class TestContract(Diagnosed):
    @parameterized.expand(
        [
            ("not_summed", lambda g: g, r"a broadcast is not summed.*over axes \(0, 2\)"),
            ("axes_kept", lambda g: g.sum((0, 2), keepdims=True), r"only the shape is wrong"),
            ("narrowed", lambda g: g.sum((0, 2)).astype(np.float32), "only the dtype is wrong"),
            ("not_summed_and_doubled", lambda g: 2 * g, None),
        ]
    )
    def test_shape(self, _, reduce, cause):
        forward = lambda x, b: x + b[:, None]
        self.dtype = "float16" if "dtype" in (cause or "") else "float64"
        backward = lambda g, y, x, b: (g, reduce(g.astype(float)))
        self.explains(cause, forward, backward, X=(3, 3, 3), B=(3,))

    def test_transposed_shape(self):
        self.explains(None, lambda x: x.T.copy(), lambda g, y, x: g, X=SMALL)

    def test_strides(self):
        backward = lambda g, y, x: g.ravel("K").reshape(g.shape) * np.cos(x)
        failure = self.explains("strided", np.sin, backward, X=SMALL)
        self.assertIn("of 42 elements", failure.extent)

    @parameterized.expand([("adds", 1, "each call adds to the last"), ("drifts", 0.3, None)])
    def test_stale_buffer(self, _, kept, cause):
        buffer = np.zeros(SMALL)

        def backward(g, y, x):
            buffer[...] = kept * buffer + g * np.cos(x)
            return buffer

        self.explains(cause, np.sin, backward, X=SMALL)


class TestNarrowDtypes(Diagnosed):
    dtype = "float16"

    def test_overflow(self):
        forward, backward = lambda x: np.logaddexp(0, x), lambda g, y, x: g * np.exp(x) / (1 + np.exp(x))
        self.explains(
            "overflow at large values in float16.*right in float64",
            forward,
            backward,
            X=self.uniform(5, 20, 40),
        )

    @parameterized.expand([("finite_overflow", 200, "overflow"), ("underflow", 1e-5, "underflow")])
    def test_norm(self, _, scale, cause):
        forward = lambda x: np.linalg.norm(x.astype(float)).astype(x.dtype)
        backward = lambda g, y, x: g * x / np.sqrt((x * x).sum())
        self.explains(cause, forward, backward, X=scale * self.uniform(0.5, 1, 40))

    def test_underflow_at_large_values_is_not_called_an_overflow(self):
        forward, backward = (
            lambda x: np.logaddexp(0, -x) + x,
            lambda g, y, x: g / np.exp(-x) / (1 + 1 / np.exp(-x)),
        )
        quiet = np.errstate(all="ignore")(backward)
        self.explains("underflow or saturation at large values", forward, quiet, X=self.uniform(5, 30, 40))

    def test_silent_overflow_in_float32(self):
        self.dtype = "float32"
        forward = lambda x: np.linalg.norm(x.astype(float)).astype(x.dtype)
        quiet = np.errstate(all="ignore")(lambda g, y, x: g * x / np.sqrt((x * x).sum()))
        self.explains("overflow.* in float32", forward, quiet, X=1e22 * self.uniform(1, 2, 40))

    def test_nan_at_any_size_is_no_overflow(self):
        backward = lambda g, y, x: changed(sin_grad, 3, np.nan if x.itemsize == 2 else 1)(g, y, x)
        self.explains(None, np.sin, backward, X=(20,))

    @parameterized.expand(["float16", "bfloat16"])
    def test_running_sum(self, dtype):
        self.dtype = dtype
        backward = lambda g, y, x, b: (g, np.add.accumulate(g, 0, dtype=g.dtype)[-1])
        cause = f"a long sum accumulates rounding in {dtype}"
        failure = self.explains(cause, np.add, backward, X=(4000, 4), B=(4,))
        self.assertRegex(failure.extent, r"^(all|at least \d of) 4 elements$")

    def test_short_sum_is_no_rounding(self):
        def backward(g, y, x, b):
            return g, g[: 3000 if g.itemsize == 2 else None].astype(float).sum(0).astype(g.dtype)

        self.explains(None, np.add, backward, X=(4000, 4), B=(4,))

    def test_factor_in_the_narrow_path(self):
        backward = lambda g, y, x: g * np.cos(x) * x.dtype.type(1.25 if x.itemsize == 2 else 1)
        failure = self.explains("a constant factor: the gradient is 1.25 times", np.sin, backward, X=SMALL)
        self.assertIn("differently in float16 and in float64", failure.notes[0])

    def test_bias_is_no_rounding_in_a_sum(self):
        self.dtype = "bfloat16"
        backward = lambda g, y, x: (g.astype(float) * (2.06 if g.itemsize == 2 else 2)).astype(g.dtype)
        self.assertNotIn("sum", self.gradient_failure(lambda x: x + x, backward, X=(3000,)).cause or "")
