"""How many elements are wrong and where, the map of the error, and what diagnosis costs."""

import random
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from parameterized import parameterized

from optest.core.plan import Origin
from optest.core.result import Failure, Result
from optest.diagnosis import hypotheses, mixups
from optest.diagnosis.cause import Cause
from optest.diagnosis.inquiry import MOST_CALLS
from optest.report.text import failure_text
from tests.diagnosis.helpers import Diagnosed, changed, rows, sin_grad, softmax
from tests.support.markers import slow
from tests.support.properties import seeded_examples

SHAPE = (8, 8)
BORDER = np.pad(np.zeros((6, 6), bool), 1, constant_values=True)
TAIL = np.arange(64).reshape(SHAPE) >= 53
PLACES = [
    ("all", ..., "all 64 elements"),
    ("one", (2, 5), "1 of 64 elements, in {0}[2, 5]"),
    ("last", (7, 7), "1 of 64 elements, in the last element, {0}[7, 7]"),
    ("row", 3, "8 of 64 elements, all in row 3, {0}[3, :]"),
    ("last_columns", np.s_[:, 6:], "16 of 64 elements, all in the last 2 columns, {0}[:, 6:]"),
    ("block", np.s_[2:4, 1:5], "8 of 64 elements, all in {0}[2:4, 1:5]"),
    ("every_other_row", np.s_[1::2], "32 of 64 elements, all in {0}[1::2, :]"),
    ("some_rows", [0, 1, 5], "24 of 64 elements, all in {0}[[0, 1, 5], :]"),
    ("tail", TAIL, "11 of 64 elements, all in the last 11 elements, {0}.flat[53:]"),
    ("border", BORDER, "28 of 64 elements, all on the border of {0}"),
    ("diagonal", np.eye(8, dtype=bool), "8 of 64 elements, all on the diagonal of {0}"),
    ("scattered", ([0, 1, 2, 3, 4, 6, 7], [5, 2, 7, 0, 3, 6, 1]), "7 of 64 elements"),
]


def sum_of_squares(x):
    return (x * x).sum()


def sum_of_squares_grad(g, y, x):
    return 2 * g * x


def softmax_grad(g, y, x):
    return y * (g - rows(np.sum, g * y))


class TestCounted(Diagnosed):
    @parameterized.expand(PLACES)
    def test_gradient(self, _, where, extent):
        failure = self.gradient_failure(softmax, changed(softmax_grad, where, 2), X=SHAPE)
        self.assertEqual(failure.extent, extent.format("X"))
        self.assertIn(f"  extent: {failure.extent}\n", self.message)

    @parameterized.expand(PLACES)
    def test_output(self, _, where, extent):
        failure = self.output_failure(changed(np.exp, where, 2), np.exp, X=SHAPE)
        self.assertEqual(failure.extent, extent.format("Out"))

    @parameterized.expand(
        [
            ("above", lambda x: x > 1, "X > 1"),
            ("size", lambda x: np.abs(x) < 0.5, "|X| < 0.5"),
            ("between", lambda x: (x > 1) & (x < 2), "1 < X < 2"),
        ]
    )
    def test_range_of_values(self, _, inside, words):
        x = np.random.permutation(np.linspace(-3, 3, 200))
        failure = self.gradient_failure(np.exp, lambda g, y, x: g * y * (1 + inside(x)), X=x)
        self.assertEqual(failure.extent, f"{inside(x).sum()} of 200 elements, all where {words}")

    def test_rows_of_a_label(self):
        label = np.array([2, -1, 0, 1, -1, 3, -1, 0])
        forward = lambda x, label: np.sin(x) * (label >= 0)[:, None]
        failure = self.gradient_failure(
            forward, lambda g, y, x, _: (g * np.cos(x), None), X=SHAPE, Label=label
        )
        self.assertEqual(failure.extent, "24 of 64 elements, all where Label is -1")

    def test_zeros_and_kinks_are_not_counted(self):
        x = np.random.permutation(np.r_[-5:11.0])
        failure = self.gradient_failure(lambda x: np.maximum(x, 0), lambda g, y, x: 2 * g * (x > 0), X=x)
        self.assertRegex(failure.extent, "^10 of 16 elements; 5 are rightly zero; 1 on kinks")

    def test_range_of_outputs(self):
        x = 3 * np.random.normal(size=(12, 20)) + 50 * np.random.normal(size=(12, 1))
        failure = self.gradient_failure(softmax, lambda g, y, x: softmax_grad(g, y, x) * (y > 0.01), X=x)
        self.assertRegex(failure.extent, r"all where Out < 0.01\d*$")

    @parameterized.expand([("tiny", 1e-13, 2), ("tiny_and_zeroed", 1e-13, 0)])
    def test_inputs_far_below_the_scale_of_the_op(self, _, scale, factor):
        x = scale * self.uniform(1, 2, 30)
        failure = self.gradient_failure(np.exp, lambda g, y, x: factor * g * y, X=x)
        self.assertEqual(failure.extent, "all 30 elements")

    def test_count_is_a_bound_where_differences_are_blunt(self):
        forward = lambda x: 1e6 + np.exp(x)
        failure = self.gradient_failure(
            forward, lambda g, y, x: 1.01 * g * np.exp(x), X=np.linspace(-30, 0, 60)
        )
        self.assertRegex(failure.extent, r"^at least \d+ of 60 elements; in \d+ such an error would be too")

    def test_error_that_fades_names_no_range(self):
        backward = lambda g, y, x: g * (np.cos(x) + 1e-2 * x**4)
        failure = self.gradient_failure(np.sin, backward, X=np.random.permutation(np.linspace(-1, 1, 300)))
        self.assertRegex(failure.extent, r"^at least 2\d\d of 300 elements$")

    def test_stride_runs_on_past_elements_that_show_nothing(self):
        x = np.r_[self.uniform(1, 2, 40), -self.uniform(1, 2, 20)]
        backward = changed(lambda g, y, x: g * (x > 0), np.s_[1::4], 2)
        failure = self.gradient_failure(lambda x: np.maximum(x, 0), backward, X=x)
        self.assertEqual(failure.extent, "10 of 60 elements, all in X[1::4]")

    def test_fault_in_dout_names_no_range_of_the_input(self):
        backward = lambda g, y, x: np.clip(g, -3, 3) * np.exp(x)
        failure = self.gradient_failure(np.exp, backward, X=(150,))
        self.assertNotIn("where", failure.extent)

    def test_smooth_minimum_is_not_called_a_kink(self):
        failure = self.gradient_failure(np.square, lambda g, y, x: g * (2 * x + 1), X=np.zeros(20))
        self.assertNotIn("kink", failure.extent)

    def test_outputs_that_mix_neighbours(self):
        forward = lambda x: x + np.roll(x, 1, 1)
        failure = self.gradient_failure(
            forward, changed(lambda g, y, x: g + np.roll(g, -1, 1), 3, 2), X=SHAPE
        )
        self.assertEqual(failure.extent, "8 of 64 elements, all in row 3, X[3, :]")

    @seeded_examples(25)
    @given(array_shapes(min_dims=0, max_dims=4, max_side=4), st.integers(0, 2**16))
    def test_count_and_map_in_any_shape(self, shape, seed):
        rng = np.random.default_rng(seed)
        wrong = np.array(rng.random(shape) < 0.3)
        wrong.flat[0] = True
        backward = lambda g, y, x: g * y * (1 + wrong)
        failure = self.gradient_failure(np.exp, backward, X=np.array(rng.normal(size=shape)))
        np.testing.assert_array_equal(failure.error_map() > 1e-6, wrong)
        self.assertEqual(failure.error_map().shape, shape)
        start = f"{wrong.sum()} of {wrong.size} " if not wrong.all() else ("all", "both", "the only")
        self.assertTrue(failure.extent.startswith(start), failure.extent)


class TestSampled(Diagnosed):
    def failure(self, where):
        self.x = self.uniform(1, 2, 100, 120)
        return self.gradient_failure(sum_of_squares, changed(sum_of_squares_grad, where, 2), X=self.x)

    @parameterized.expand(
        [
            ("all", ..., r"^probably all 12,000 elements \(estimated from a sample of \d+\)$"),
            ("one", (40, 50), r"^1 of 12,000 elements, in X\[40, 50\]$"),
            (
                "block",
                np.s_[16:32, 64:96],
                r"^only in X\[16:32, 64:96\]: probably all its 512 elements \(estimated",
            ),
            ("tail", np.arange(12000).reshape(100, 120) >= 11800, "^only in the last 200 elements"),
            (
                "border",
                np.pad(np.zeros((98, 118), bool), 1, constant_values=True),
                "^only on the border of X",
            ),
            (
                "half",
                np.random.default_rng(0).random((100, 120)) < 0.5,
                r"^about [2-7]\d% of 12,000 .*estimated",
            ),
        ]
    )
    def test_extent(self, _, where, extent):
        self.assertRegex(self.failure(where).extent, extent)

    def test_two_elements_are_not_called_one(self):
        self.assertRegex(
            self.failure(([10, 90], [20, 100])).extent, r"^only in X\[10:91, 20:101\]: at least 1"
        )

    def test_kinks_that_a_probe_leaves_out_are_not_cleared(self):
        x = self.uniform(1, 2, 8, 1000)
        x[0, 0] = 0
        backward = changed(lambda g, y, x: g[:, None] * np.sign(x), (5, 600), 2)
        failure = self.gradient_failure(lambda x: np.abs(x).sum(1), backward, X=x)
        self.assertRegex(failure.extent, r"in X\[5, 600\]; elsewhere, elements on kinks could not")

    def test_blunt_sample_clears_nothing(self):
        self.dtype, self.traits = "float32", {"dtypes": ["float32"]}
        x = np.r_[3000, self.uniform(1, 2, 4999)]  # only the first element's slope stands out of the noise
        failure = self.gradient_failure(sum_of_squares, lambda g, y, x: 2.1 * g * x, X=x)
        self.assertRegex(failure.extent, "^at least 1 of 5,000 .*cannot judge the others one by one")

    def test_map_of_blocks(self):
        blocks = self.failure(np.s_[:10, 110:]).error_map()
        self.assertEqual(np.argwhere(blocks).tolist(), [[0, blocks.shape[1] - 1]])


@slow
class TestCost(Diagnosed):
    def counted(self, kernel):
        def run(*arrays):
            self.count += 1
            return kernel(*arrays)

        self.count = 0
        return run

    @parameterized.expand(
        [("pointwise", np.square, lambda g, y, x: 2 * g * x), ("sum", sum_of_squares, sum_of_squares_grad)]
    )
    def test_one_element_among_a_million(self, _, forward, backward):
        backward = changed(backward, (654, 321), 1.01)
        failure = self.gradient_failure(
            self.counted(forward), self.counted(backward), X=self.uniform(1, 2, 1000, 1000)
        )
        self.assertEqual(failure.extent, "1 of 1,000,000 elements, in X[654, 321]")
        self.has_cause(failure, "1.01 times")
        self.assertEqual(self.result.calls, self.count)
        self.assertLessEqual(self.count, 250)
        blocks = failure.error_map()
        self.assertLessEqual(blocks.size, 2**16)
        self.assertEqual((blocks > 1e-4).sum(), 1)

    def test_calls_are_bounded_where_nothing_explains(self):
        forward = lambda x: np.abs(x - np.round(x)).sum() ** 2
        backward = lambda g, y, x: g * np.cos(x)
        self.has_cause(self.gradient_failure(self.counted(forward), self.counted(backward), X=(15, 16)), None)
        self.assertEqual(self.result.calls, self.count)
        self.assertLess(self.count, MOST_CALLS + 500)

    def test_map_is_bounded_and_leaves_the_generators(self):
        def forward(x):
            return sum_of_squares(x * (np.random.random(x.shape) < 0.5)) + 0 * random.random()

        def backward(g, y, x):
            return 4 * g * x * (np.random.random(x.shape) < 0.5)

        failure = self.gradient_failure(self.counted(forward), self.counted(backward), X=(100, 120))
        self.has_cause(failure, "is 2 times")
        np.random.seed(5)
        before, self.count = (np.random.get_state()[1].tolist(), random.getstate()), 0
        self.assertTrue(failure.error_map().all())
        self.assertEqual((np.random.get_state()[1].tolist(), random.getstate()), before)
        self.assertLessEqual(self.count, 136)

    def test_kernel_that_refuses_an_experiment(self):
        def backward(g, y, x):
            if not np.allclose(y, np.exp(x), rtol=1e-2):
                raise ValueError("out does not belong to x")
            return g * np.exp(x + 1e-3 / x)

        # Handing it X for Out is refused, and the later experiments still run.
        with mock.patch.object(hypotheses, "HYPOTHESES", (mixups.wrong_argument, lambda _: Cause("later"))):
            self.explains("later", np.exp, backward, X=self.uniform(2, 3, *SHAPE))

    def test_inputs_are_left_alone(self):
        def backward(g, y, x):
            x *= 3
            return g * x

        self.traits, x = {"in_place": True}, np.random.normal(size=SHAPE)
        before = x.copy()
        self.explains("1.5 times", np.square, backward, X=x)
        np.testing.assert_array_equal(x, before)


class TestMessage(Diagnosed):
    def test_parts_and_order(self):
        self.gradient_failure(np.sin, changed(sin_grad, (2, 3), 2), X=np.full(SHAPE, 0.5))
        patterns = [
            rf"{self.op_type} \[float64\]: the gradient of X is wrong",
            r"  at X\[2, 3\], where X is 0.5",
            r"  got \S+, expected \S+ \(differences in float64\)",
            r"  error \S+ \(1 relative\), allowed \S+",
            "  extent: .*",
            "  cause: .*",
            r"  seed \d+, checksum .*",
            r"OPTEST_SEED=\d+ python -m .*TestMessage\W+test_parts_and_order'?",
        ]
        self.assertRegex(self.message, "^" + "\n".join(patterns) + "$")

    @parameterized.expand([("1",), ("3",), ("30",)])
    def test_many_failures_fit(self, count):
        failure = Failure(
            "formula", "wrong", "X", (0,), 1, 2, 0.1, extent="all", cause="why", notes=("n",) * 30
        )
        results = [Result("gradient", "f", "float64", f"form{i}", failure=failure) for i in range(int(count))]
        lines = failure_text(results, {}, Origin("test", lambda case: "replay")).splitlines()
        self.assertLessEqual(len(lines), 20)
        self.assertEqual(lines[-1], "replay")
        self.assertEqual(lines.count("  cause: why"), int(count) if int(count) <= 3 else 0)
