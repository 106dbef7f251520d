"""Each kind of variation finds a planted fault, and passes the kernel that lacks it."""

import contextlib
import os
import random
import re
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest import get_op, sweep
from optest.core import progress
from tests.core.test_progress import Terminal
from tests.support.cases import FLOATS, Project, gaussian
from tests.support.markers import slow
from tests.support.properties import seeded_examples
from tests.sweeping.helpers import ONLY_SIZES, Swept, matrix, recording, row_sum, softmax, tiled_row_sum


def wrong_where(condition):
    return lambda x: row_sum(x) + np.float32(condition(*x.shape))


def scaled(x, *, gain=1.0, flip=False, shift=0):
    return (x * gain + shift)[..., :: -1 if flip else 1].astype(x.dtype)


class TestSizes(Swept):
    def test_a_right_kernel_meets_the_boundaries(self):
        seen = []
        result = self.passes(recording(row_sum, seen), row_sum, matrix)
        shapes = {x.shape for (x,) in seen}
        due = {
            (0, 32),
            (4, 0),
            (1, 32),
            (4, 31),
            (4, 33),
            (3, 2047),
            (2, 2048),
            (2049, 3),
            (17, 17),
            (2, 4, 32),
        }
        self.assertLessEqual(due, shapes)
        self.assertEqual({x.dtype.name for (x,) in seen}, {"float32"})
        self.assertEqual(result.check, "sweep")
        self.assertGreater(result.cases, 100)
        self.assertLessEqual({"sizes", "ties in x", "a leading axis in x"}, set(result.compared))

    def test_the_message(self):
        first, pattern, *_, last = self.failure(tiled_row_sum, row_sum, matrix, **ONLY_SIZES).splitlines()
        self.assertEqual(first, "tiled_row_sum [float32]: with rows=1, width=1, out is wrong")
        self.assertRegex(pattern, r"wrong where width is no multiple of 16 \((\d+) of \1 such cases fail")
        self.assertIn("size.rows=1&size.width=1", last)

    @parameterized.expand(
        [
            (lambda m, n: n > 100, "rows=1, width=101", "width is above 100"),
            (lambda m, n: m == 1, "rows=1, width=1", "rows is 1"),
            (lambda m, n: m == n > 1, "rows=2, width=2", "rows is above 1 and rows equals width"),
            (lambda m, n: n & (n - 1) > 0, "rows=1, width=3", "width is no power of two"),
            (lambda m, n: n == 0, "rows=1, width=0", "width is 0"),
        ]
    )
    def test_the_smallest_case_and_the_pattern(self, condition, case, pattern):
        message = self.failure(wrong_where(condition), row_sum, matrix, **ONLY_SIZES)
        self.assertIn(f"with {case}, ", message)
        self.assertIn(f"wrong where {pattern} (", message)
        self.assertNotIn("Also", message)

    def test_a_fault_that_fades_at_large_sizes_is_one_fault(self):
        padded = lambda x: (
            np.pad(x, ((0, 0), (0, -x.shape[-1] % 16))).astype("float32").mean(-1).astype(x.dtype)
        )
        make = lambda rows=4, width=32: matrix(rows, width)[0].astype("bfloat16")
        message = self.failure(padded, lambda x: x.mean(-1), make, skip=ONLY_SIZES["skip"])
        self.assertIn("wrong where width is no multiple of 16 (", message)
        self.assertNotIn("Also", message)

    def test_distinct_faults_are_reported_together(self):
        kernel = wrong_where(lambda m, n: m == 1 or n > 200)
        message = self.failure(kernel, row_sum, matrix, **ONLY_SIZES)
        self.assertRegex(
            message, r"(?s)where rows is 1 .*\nAlso, .*rows=2, width=201.*where width is above 200"
        )
        self.assertEqual(message.count("OPTEST_CASE="), 2)

    def test_another_shape_is_a_wrong_answer(self):
        message = self.failure(lambda x: row_sum(x).squeeze(), row_sum, matrix, **ONLY_SIZES)
        self.assertRegex(message, r"differ in the shape of out.*\n.*where rows is 1")

    def test_only_listed_sizes_are_made(self):
        seen = []
        self.passes(recording(tiled_row_sum, seen), row_sum, matrix, sizes={"width": [32, 16, 4096]})
        self.assertEqual({x.shape[-1] for (x,) in seen}, {16, 32, 4096})
        self.assertGreater(len({x.shape[0] for (x,) in seen}), 20)

    def test_a_size_may_be_the_length_of_a_list(self):
        make = lambda count=3: ([np.random.randn(5) for _ in range(count)],)
        total = lambda arrays: sum(arrays, np.zeros(5))
        self.passes(total, total, make, max_elements=20_000)
        self.assertIn("count=5", self.failure(lambda a: total(a[:4]), total, make, max_elements=20_000))

    def test_a_size_of_0_may_leave_no_input_or_no_output(self):
        make = lambda count=3: ([np.random.randn(5) for _ in range(count)],)
        self.passes(np.stack, np.stack, make, max_cases=5)
        self.passes(list, list, matrix, max_cases=9)

    def test_an_output_that_is_narrower_at_one_size_warns(self):
        with self.weak("with rows=3, width=32, out is float16, narrower than the inputs"):
            sweep(
                lambda x: np.sin(x).astype("float16" if len(x) == 3 else x.dtype),
                np.sin,
                matrix,
                max_cases=20,
            )

    def test_a_fault_that_depends_on_the_data_is_said_to(self):
        def padded_max(x):
            return np.pad(x, ((0, 0), (0, -x.shape[-1] % 8))).max(-1)

        message = self.failure(padded_max, lambda x: x.max(-1), matrix, skip=["rank"])
        self.assertRegex(message, "the data has .*negative values|for some values")
        self.assertNotIn("Also", message)

    @seeded_examples(8)
    @given(
        st.lists(st.integers(2, 9), min_size=1, max_size=3, unique=True), st.sampled_from(FLOATS), st.data()
    )
    def test_arguments_of_any_shape_are_resampled(self, shape, dtype, data):
        axis, x = data.draw(st.integers(0, len(shape) - 1)), gaussian(*shape, dtype=dtype)
        self.quietly(np.tanh, np.tanh, (x,), max_cases=25, **ONLY_SIZES)
        faulty = lambda x: np.tanh(x) * x.dtype.type(1 + (x.shape[axis] == 1))
        message = self.failure(faulty, np.tanh, (x,), max_cases=25, **ONLY_SIZES)
        self.assertIn(f"where x.shape[{axis}] is 1", message)


class TestAttrs(Swept):
    ATTRS = {"gain": [1.0, 2.0, 0.5], "flip": [False, True], "shift": [0, 1, 2, 3, 4]}

    def test_every_pair_is_tried_at_an_ordinary_and_a_ragged_size(self):
        seen = []
        self.passes(recording(scaled, seen), scaled, matrix, attrs=self.ATTRS, **ONLY_SIZES)
        for shape in ((4, 32), (5, 33)):
            pairs = {(gain, shift) for x, gain, _, shift in seen if x.shape == shape}
            self.assertEqual(len(pairs), 15)

    def test_a_fault_that_needs_two(self):
        def kernel(x, *, gain, flip, shift):
            return scaled(x, gain=gain, flip=flip, shift=0 if flip and shift == 3 else shift)

        message = self.failure(kernel, scaled, matrix, attrs=self.ATTRS, **ONLY_SIZES)
        self.assertIn("with rows=1, width=1, gain=1.0, flip=True, shift=3, ", message)
        self.assertIn("wrong where flip is True and shift is 3 (", message)

    def test_an_attr_is_tried_as_a_threshold(self):
        clip = lambda x, *, bound: np.clip(x, -bound, bound)
        gap = lambda x, *, bound: x * (abs(x) < bound) + (np.sign(x) * bound * (abs(x) > bound))
        message = self.failure(gap, clip, matrix, attrs={"bound": [0.375]}, skip="sizes")
        self.assertIn("the attrs' values in x", message)

    def test_a_value_beyond_the_budget_warns(self):
        with self.weak("no case with shift=3 was judged .it is beyond max_cases"):
            sweep(scaled, scaled, matrix, attrs={"shift": range(4)}, max_cases=3)

    def test_a_value_that_is_never_judged_warns(self):
        def reference(x, *, gain):
            if gain < 0:
                raise ValueError("negative gain")
            return x * gain

        with self.weak(r"no case with gain=-1 was judged \(ValueError: negative gain"):
            sweep(scaled, reference, matrix, attrs={"gain": [1, -1]}, **ONLY_SIZES)


class TestRank(Swept):
    def test_rows_counted_by_the_first_axis(self):
        kernel = lambda x: softmax(x.reshape(len(x), -1)).reshape(x.shape)
        self.assertIn(
            "a leading axis in x, out is wrong", self.failure(kernel, softmax, matrix, skip="sizes")
        )
        self.passes(kernel, softmax, matrix, skip=["sizes", "rank"])

    def test_a_reference_that_counts_axes_from_the_front_has_no_other_rank(self):
        result = self.passes(row_sum, lambda x: x.sum(1), matrix, skip="sizes")
        self.assertIn("computes something else at that rank", str(result))

    def test_inputs_of_one_shape_get_the_axis_together(self):
        flat = lambda x, y: (x.ravel() * y.ravel()).reshape(x.shape)
        result = self.passes(
            flat, lambda x, y: x * y, (gaussian(4, 6), gaussian(4, 6)), skip=["sizes", "values"]
        )
        self.assertEqual([name for name in result.compared if "axis" in name], ["a leading axis in x, y"])
        self.assertEqual(result.refusals, ())

    def test_a_broadcast_argument_at_full_shape(self):
        def backward(dout, out, x, b, empty_means_all=True):
            shape = (1,) * (dout.ndim - b.ndim) + b.shape
            axes = tuple(axis for axis, n in enumerate(shape) if n != dout.shape[axis])
            summed = dout.sum(axes or (None if empty_means_all else ()), keepdims=True)
            return dout, np.broadcast_to(summed, shape).reshape(b.shape).copy()

        add, args, skip = lambda x, b: x + b, (gaussian(4, 6), gaussian(6)), ["sizes", "values"]
        self.assertIn("a full shape in b", self.failure(add, add, args, backward=backward, skip=skip))
        self.passes(add, add, args, backward=lambda *a: backward(*a, empty_means_all=False), skip=skip)

    def test_a_kernel_that_never_broadcasts_is_only_warned_of(self):
        first_row = lambda x, b: x + np.resize(b, x.shape[-1])
        with self.weak("only the reference broadcasts"):
            sweep(first_row, np.add, (gaussian(4, 6), gaussian(6)), skip=["sizes", "values"])


class TestValues(Swept):
    def test_nan_where_the_reference_is_finite(self):
        naive = lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        for dtype, variation in (("float32", "values of 100"), ("float64", "values of 10000")):
            message = self.failure(naive, softmax, (gaussian(4, 8, dtype=dtype),), skip="sizes")
            self.assertIn(f"{variation} in x, out is wrong", message)

    def test_an_overflow_that_the_reference_shares_only_warns(self):
        softplus = lambda x: np.log1p(np.exp(x))
        with self.weak("the kernel overflows, as the reference does in that dtype"):
            sweep(softplus, softplus, matrix, skip="sizes")

    def test_a_constant_gets_zeros(self):
        def entropy(q, p, guarded=True):
            return (p * (np.log(np.where(p > 0, p, 1) if guarded else p) - q)).sum(-1)

        backward = lambda dout, out, q, p: (-dout[..., None] * p, None)
        args, options = (
            (gaussian(3, 5), softmax(gaussian(3, 5, seed=1))),
            {"skip": "sizes", "backward": backward},
        )
        self.passes(entropy, entropy, args, **options)
        self.assertIn("zeros in p", self.failure(lambda q, p: entropy(q, p, False), entropy, args, **options))

    def test_probabilities_stay_probabilities(self):
        """The kernel takes the rows' sums for 1."""
        kernel, reference = lambda p: 1 - p[..., 0], lambda p: p[..., 1:].sum(-1)
        result = self.passes(kernel, reference, (softmax(gaussian(4, 6)),), max_elements=500, skip="empty")
        self.assertLessEqual({"sizes", "some zeros in p"}, set(result.compared))

    def test_ties_must_add_up(self):
        largest = lambda x: x.max(-1)
        winners = lambda out, x: x == out[..., None]
        all_get_it = lambda dout, out, x: dout[..., None] * winners(out, x)
        shared = lambda dout, out, x: all_get_it(dout, out, x) / winners(out, x).sum(-1, keepdims=True)
        args = (gaussian(3, 5),)
        self.passes(largest, None, args, backward=shared, skip="sizes")
        self.assertIn("do not add up", self.failure(largest, None, args, backward=all_get_it, skip="sizes"))
        self.passes(largest, None, args, backward=all_get_it, skip="sizes", ties="any")

    def test_indices_of_equal_values(self):
        first, last = lambda x: x.argmax(-1), lambda x: x.shape[-1] - 1 - x[..., ::-1].argmax(-1)
        self.assertIn("all zeros", self.failure(last, first, matrix, skip="sizes"))
        self.passes(last, first, matrix, skip="sizes", ties="any")

    def test_a_threshold_of_the_op_is_no_rounding(self):
        ceiling = lambda x: np.floor(x) + (x != 0)
        self.assertIn("whole numbers", self.failure(ceiling, np.ceil, (gaussian(8, 8),), skip="sizes"))

    def test_a_difference_that_cancels_near_zero(self):
        args = (gaussian(8, 8, dtype="float32") * 3,)
        self.assertIn("tiny values", self.failure(lambda x: np.exp(x) - 1, np.expm1, args, skip="sizes"))

    def test_labels_to_ignore(self):
        def loss(x, labels, ignore_index=-100, divides_by_all=False):
            kept = labels != ignore_index
            picked = np.take_along_axis(x, (labels * kept)[:, None], 1)[:, 0]
            return (picked * kept).sum() / (len(x) if divides_by_all else kept.sum())

        args, careless = (gaussian(6, 5), np.arange(6) % 5), lambda x, labels: loss(x, labels, -100, True)
        self.passes(loss, loss, args, skip="sizes")
        self.assertIn("some ignored labels in labels", self.failure(careless, loss, args, skip="sizes"))


class TestMemoryAndOrder(Swept):
    def test_an_element_that_is_never_written(self):
        def doubled(x, allocate=lambda x: np.empty_like(x)):
            out = allocate(x)
            out[x > 0] = 2 * x[x > 0]
            return out

        reference = lambda x: 2 * np.maximum(x, 0)
        self.assertIn("memory that was never written", self.failure(doubled, reference, matrix, max_cases=5))
        self.passes(lambda x: doubled(x, np.zeros_like), reference, matrix, max_cases=5)

    def test_an_empty_batch_after_a_full_one(self):
        workspace = {}

        def backward(dout, out, x, w):
            if len(x):
                workspace[w.shape] = (dout * x).sum(0)
            return dout * w, workspace.get(w.shape, np.zeros_like(w)).copy()

        message = self.failure(
            np.multiply,
            np.multiply,
            (gaussian(4, 3), gaussian(3)),
            backward=backward,
            max_cases=9,
            **ONLY_SIZES,
        )
        self.assertIn("is not zero, though the outputs are empty", message)


class TestBudget(Swept):
    def test_max_cases(self):
        seen = []
        result = self.passes(recording(row_sum, seen), row_sum, matrix, max_cases=20)
        self.assertEqual(result.cases, 20)
        self.assertLessEqual(max(x.size for (x,) in seen), 5 * 33)
        self.assertRegex(str(result), r"left out: at least \d+ cases beyond max_cases=20 \(.*values \d+")

    def test_what_is_too_large_is_not_even_made(self):
        made = []
        make = lambda n=8: made.append(n) or (np.random.randn(n, n),)
        result = self.passes(row_sum, row_sum, make, max_elements=10_000, skip="values")
        self.assertEqual(max(made), 96)
        self.assertRegex(str(result), r"left out: \d+ cases over max_elements")

    def test_a_large_ordinary_case_runs_once(self):
        seen = []
        self.passes(recording(row_sum, seen), row_sum, lambda m=512, n=1024: matrix(m, n), max_cases=40)
        self.assertEqual({x.shape for (x,) in seen if x.size > 2**15}, {(512, 1024)})

    def test_nothing_but_the_ordinary_case_warns(self):
        with self.weak("no variation was judged"):
            sweep(row_sum, row_sum, matrix, max_cases=1)

    def test_the_seed_decides_everything(self):
        def calls(seed):
            seen = []
            with mock.patch.dict(os.environ, OPTEST_SEED=seed):
                sweep(recording(row_sum, seen), row_sum, matrix, max_cases=30)
            return [x.tobytes() for (x,) in seen]

        states, empty = (random.getstate(), np.random.get_state()[1].tolist()), np.empty
        self.assertEqual(calls("1"), calls("1"))
        self.assertNotEqual(calls("1"), calls("2"))
        self.assertEqual((random.getstate(), np.random.get_state()[1].tolist()), states)
        self.assertIs(np.empty, empty)

    def test_progress_is_shown_on_a_terminal(self):
        at_once = mock.patch.multiple(progress, QUIET_SECONDS=0, REFRESH_SECONDS=0)
        with at_once, contextlib.redirect_stderr(Terminal()) as shown:
            sweep(row_sum, row_sum, matrix, max_cases=9)
        self.assertRegex(shown.getvalue(), r"row_sum: \d+ calls in [^;]*; 1 of \d+ cases")


class TestRefusals(Swept):
    def refusing(self, condition):
        def kernel(x):
            assert not condition(x), "not this shape"
            return row_sum(x)

        return kernel

    def test_some_are_listed_and_warned_of(self):
        with self.weak(
            r"refused \d+ of \d+ cases that the reference takes.*width=129 \(AssertionError: not this"
        ):
            sweep(self.refusing(lambda x: x.shape[1] > 128), row_sum, matrix, **ONLY_SIZES)

    @parameterized.expand([(row_sum,), (None,)])
    def test_most(self, reference):
        backward = lambda dout, out, x: np.broadcast_to(dout[..., None], x.shape).copy()
        with self.weak("refused most cases"):
            sweep(
                self.refusing(lambda x: x.shape != (4, 32)),
                reference,
                matrix,
                backward=backward,
                max_cases=40,
            )

    def test_another_rank_is_only_listed(self):
        result = self.passes(self.refusing(lambda x: x.ndim != 2), row_sum, matrix, skip="sizes")
        self.assertIn("a leading axis", result.refusals[0])

    def test_what_the_reference_refuses_never_reaches_the_kernel(self):
        seen = []
        self.passes(recording(row_sum, seen), self.refusing(lambda x: len(x) % 2), matrix, **ONLY_SIZES)
        self.assertEqual({len(x) % 2 for (x,) in seen}, {0})

    def test_at_the_ordinary_case_it_is_an_error(self):
        with self.assertRaisesRegex(AssertionError, "not this shape"):
            sweep(self.refusing(lambda x: True), row_sum, matrix)

    def test_running_out_of_memory_ends_it(self):
        def kernel(x):
            if len(x) == 1:
                raise MemoryError
            return row_sum(x)

        with self.assertRaises(MemoryError):
            sweep(kernel, row_sum, matrix)


class TestBadInput(Swept):
    @parameterized.expand(
        [
            ({"make": lambda n=3: 1 / 0}, ValueError, r"make\(n=3\) raised ZeroDivisionError"),
            (
                {"make": lambda n=3: matrix()[n - 3 :][0 if n == 3 else 9]},
                ValueError,
                "for each other value of n",
            ),
            ({"make": lambda rows=4, n=3: matrix(rows)}, ValueError, "make ignores the size 'n'"),
            (
                {"make": lambda n=3: np.random.default_rng().random(5)},
                ValueError,
                "make ignores the size 'n'",
            ),
            ({"modes": ["reverse", "vmap"], "backward": np.add}, ValueError, "only PyTorch and JAX have it"),
            ({"make": lambda n: matrix(n)}, TypeError, "make has no default for 'n'"),
            ({"make": lambda n=3: None}, TypeError, "make returned None"),
            ({"make": 3}, TypeError, "make must be a function of the sizes, or a tuple"),
            ({"sizes": {"widht": 8}}, ValueError, "did you mean 'width'"),
            ({"sizes": {"width": []}}, ValueError, r"sizes\['width'\] is empty"),
            ({"sizes": {"width": -1}}, TypeError, "must be a size"),
            ({"sizes": [4]}, TypeError, "sizes must be a dict"),
            ({"make": matrix(), "sizes": {"rows": [4]}}, ValueError, r"unknown size 'rows'.*x.shape\[0\]"),
            ({"attrs": {"gian": [1]}}, ValueError, "which the kernel does not take; did you mean 'gain'"),
            ({"attrs": {"gain": [1]}, "reference": row_sum}, ValueError, "which the reference does not take"),
            ({"attrs": {"gain": []}}, ValueError, r"attrs\['gain'\] is empty"),
            ({"attrs": {"gain": 2.0}}, TypeError, "must be a list of values"),
            ({"attrs": {"gain": [1]}, "kwargs": {"gain": 1}}, ValueError, "both in attrs and in kwargs"),
            ({"skip": ["value"]}, ValueError, "did you mean 'values'"),
            ({"max_cases": 0}, ValueError, "max_cases must be"),
            ({"max_case": 5}, TypeError, "did you mean 'max_cases'"),
            ({"modes": ["forward"]}, ValueError, "only PyTorch and JAX have it"),
            ({"reference": 3}, TypeError, "reference must be a function"),
            ({"dtypes": ["float32"]}, TypeError, "dtypes= is for a sweep without"),
        ]
    )
    def test_error(self, changes, kind, pattern):
        with self.assertRaisesRegex(kind, pattern):
            sweep(**{"kernel": scaled, "reference": scaled, "make": matrix} | changes)

    def test_a_make_that_raises_for_some_sizes_warns(self):
        def make(width=32):
            if width % 2:
                raise ValueError("even only")
            return matrix(4, width)

        with self.weak(r"for which make raised, such as width=1 \(ValueError: even only"):
            sweep(row_sum, row_sum, make, **ONLY_SIZES)

    @parameterized.expand(["nonsense", "sweep={}&size.rows=x", "sweep={}&values=none", "sweep={}&way=up"])
    def test_a_garbled_replay(self, token):
        name = re.search("sweep=(\\w+)", self.failure(tiled_row_sum, row_sum, matrix, max_cases=9))[1]
        os.environ["OPTEST_CASE"] = token.format(name)
        with self.assertRaisesRegex(ValueError, "OPTEST_CASE"):
            sweep(tiled_row_sum, row_sum, matrix)


class TestReferences(Swept):
    def test_a_registered_op(self):
        self.passes(softmax, get_op("softmax"), matrix, max_cases=30, skip="empty")
        self.failure(
            lambda x: softmax(x) * (len(x) > 1), get_op("softmax"), matrix, max_cases=30, skip="empty"
        )


USER = """
    import unittest
    import numpy as np
    import optest

    def tiled(x):
        print("called with", x.shape)
        return x[:, : x.shape[1] // 8 * 8].sum(-1) if len(x) > 2 else x.sum(-1)

    class Test(unittest.TestCase):
        def test(self):
            make = lambda rows=4, width=16: np.random.randn(rows, width)
            optest.sweep(np.tanh, np.tanh, make, max_cases=3)
            optest.sweep(tiled, lambda x: x.sum(-1), make, max_cases=30)
"""


class TestReplay(Swept):
    @slow
    def test_the_last_line_runs_that_case_alone(self):
        project = Project(self, {"test_user.py": USER})
        _, whole = project.python("-m", "unittest")
        line = re.search(r"OPTEST_SEED=0 OPTEST_CASE='(.*)' python (.*)", whole)
        status, again = project.python(*line[2].split(), OPTEST_CASE=line[1])
        self.assertEqual(status, 1)
        self.assertEqual(set(re.findall(r"called with (.*)", again)), {"(4, 16)", "(3, 1)"})
        for said in (r"with rows=.*", r"got .*", r"checksum .*"):
            self.assertEqual(re.search(said, again)[0], re.search(said, whole)[0])

    def test_a_replay_that_passes_goes_on_to_the_whole_sweep(self):
        message = self.failure(tiled_row_sum, row_sum, matrix, max_cases=9)
        os.environ["OPTEST_CASE"] = re.search("OPTEST_CASE='(.*?)'", message)[1]
        mended = lambda x: row_sum(x)
        mended.__name__ = "tiled_row_sum"
        self.assertEqual(self.passes(mended, row_sum, matrix, max_cases=9).cases, 9)
