"""``compare`` on NumPy kernels."""

import warnings

import numpy as np
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st
from parameterized import parameterized

from optest import WeakCheckWarning, compare, get_op
from tests.compare.helpers import SHIPPED, WRONG_OUT, Compared, chopped, normal, running_sum, widened
from tests.support.cases import FLOATS
from tests.support.properties import seeded_examples

shapes = st.lists(st.integers(1, 9), max_size=3).map(tuple)
floats, seeds = st.sampled_from(FLOATS), st.integers(0, 2**16)


def silu(x):
    return x / (1 + np.exp(-x))


def silu_grad(dout, out, x):
    gate = 1 / (1 + np.exp(-x))
    return dout * gate * (1 + x * (1 - gate))


def asinh(x):
    return np.arcsinh(x)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def softmax_grad(dout, x, axis):
    p = softmax(x, axis)
    return p * (dout - (dout * p).sum(axis, keepdims=True))


class TestFunctionAsReference(Compared):
    @parameterized.expand(FLOATS)
    def test_outputs_only(self, dtype):
        x = normal(32, 48, dtype=dtype)
        result = self.passes(widened(silu), silu, x)
        self.assertEqual((result.dtype, result.inputs, list(result.errors)), (dtype, (), ["out"]))
        self.rejects(WRONG_OUT, widened(silu, 1.02), silu, x)

    @parameterized.expand(FLOATS)
    def test_gradient_from_differences(self, dtype):
        x = normal(32, 48, dtype=dtype)
        result = self.passes(widened(silu), silu, x, backward=widened(silu_grad))
        self.assertEqual(result.inputs, ("x",))
        self.rejects("gradient of x", widened(silu), silu, x, backward=widened(silu_grad, 1.02))

    @parameterized.expand([("int", 5, 7), ("bool", True, False), ("numpy_int", 5, np.int64(7))])
    def test_python_numbers_are_outputs(self, _, right, wrong):
        x, returning = normal(4, 5), lambda number: lambda x: (silu(x), number)
        backward = lambda dout, out, x: silu_grad(dout[0], out[0], x)
        self.passes(returning(right), returning(right), x, backward=backward)
        self.rejects(r"out\[1\] is wrong", returning(right), returning(wrong), x)

    def test_truncated_gradient(self):
        backward = lambda *arrays: chopped(silu_grad(*(a.astype("float32") for a in arrays)), 7).astype(
            x.dtype
        )
        x = normal(32, 48, dtype="bfloat16")
        for reference in (get_op("silu"), silu):
            self.rejects("gradient of x", widened(silu), reference, x, backward=backward)

    @parameterized.expand(SHIPPED)
    def test_kernel_that_rounds_at_every_step(self, dtype):
        self.passes(silu, silu, normal(32, 48, dtype=dtype), backward=silu_grad)

    @parameterized.expand(["float16", "bfloat16"])
    def test_narrow_accumulator(self, dtype):
        x, total = normal(64, 512, dtype=dtype), lambda x: x.sum(-1)
        self.passes(lambda x: running_sum(x, "float32"), total, x)
        self.rejects(WRONG_OUT, lambda x: running_sum(x, dtype), total, x)

    def test_inputs_to_check_and_modes(self):
        pair = normal(9, 7, dtype="float32"), normal(9, 7, dtype="float32", seed=1)
        product, half_right = lambda x, y: x * y, lambda dout, out, x, y: (dout * y, dout * y)
        self.rejects("gradient of y", product, product, pair, backward=half_right)
        self.passes(product, product, pair, backward=half_right, inputs_to_check=["x"])
        self.assertEqual(self.passes(product, product, pair, backward=half_right, modes=[]).inputs, ())

    def test_named_mode_needs_a_backward(self):
        with self.assertRaisesRegex(TypeError, "backward="):
            compare(silu, silu, normal(5), modes=["reverse"])

    def test_integers_are_exact(self):
        x = np.random.default_rng(0).integers(0, 1000, (8, 50))
        self.passes(lambda x: x.cumsum(1)[:, -1], lambda x: x.sum(1), x)
        self.rejects(WRONG_OUT, lambda x: x.sum(1) + (np.arange(8) == 3), lambda x: x.sum(1), x)

    def test_dtype_that_cannot_hold_exact_values(self):
        x, cast = normal(8, 3000, dtype="float32"), lambda dtype: lambda x: x.astype(dtype)
        best = lambda dtype: lambda x: x.argmax(1).astype(dtype)
        self.passes(best("float32"), best("int64"), x)
        self.rejects("bfloat16, which cannot hold the int64", best("bfloat16"), best("int64"), x)
        self.passes(cast("float8_e4m3fn"), cast("float8_e4m3fn"), x)
        self.rejects("float8_e5m2, which cannot hold", cast("float8_e5m2"), cast("float8_e4m3fn"), x)

    def test_nesting_and_kwargs(self):
        def layer(x, params, *, gain, skew):
            return {"y": gain * x @ params["w"] + params["b"], "stats": (x.max(1), x.argmax(1))}

        def backward(dout, out, x, params, *, gain, skew):
            dx = gain * dout["y"] @ params["w"].T + dout["stats"][0][:, None] * (x == x.max(1)[:, None])
            return dx, {"w": (gain + skew) * x.T @ dout["y"], "b": dout["y"].sum(0)}

        x, w, b = (normal(*s, dtype="float32", seed=i) for i, s in enumerate([(6, 5), (5, 4), (4,)]))
        arguments = layer, layer, (x, {"w": w, "b": b})
        result = self.passes(*arguments, {"gain": 2.0, "skew": 0.0}, backward=backward)
        self.assertEqual(result.inputs, ("x", "params['w']", "params['b']"))
        self.assertLessEqual({"out['y']", "out['stats'][0]"}, set(result.errors))
        self.rejects(r"params\['w'\]", *arguments, {"gain": 2.0, "skew": 0.001}, backward=backward)

    def test_output_narrower_than_the_references(self):
        x = normal(9, 7, dtype="float32")
        with self.weak("out is float16"):
            compare(lambda x: silu(x).astype("float16"), silu, x)

    def test_overwritten_argument(self):
        x = normal(9, 7, dtype="float32")
        self.rejects("modifie|overwr|changed", lambda x: np.exp(x, out=x), np.exp, x)
        self.passes(lambda x: np.exp(x, out=x), np.exp, x, in_place=True)
        np.testing.assert_array_equal(x, normal(9, 7, dtype="float32"))


class TestMasks(Compared):
    """A fill must not set the scale on which the other values are judged."""

    @parameterized.expand([(dtype, share) for dtype in SHIPPED for share in (0.1, 0.5, 0.9, 0.995)])
    def test_any_share(self, dtype, share):
        x, draws = normal(64, 256, dtype=dtype), np.random.default_rng(1).random((2, 64, 256))
        fill = np.where(draws[0] < share, -1e4, 0)
        replacing = lambda gain: lambda x: np.where(fill, fill, np.sin(x) * gain)
        adding = lambda gain: lambda x: np.sin(x) * gain + fill * np.where(draws[1] < 0.5, 1, 1 / 32)
        for scores in (replacing, adding):
            self.passes(widened(scores(1)), scores(1), x)
            self.rejects(WRONG_OUT, widened(scores(1.02)), scores(1), x)
        self.rejects(WRONG_OUT, widened(lambda x: np.where(fill, fill / 2, np.sin(x))), replacing(1), x)

    @parameterized.expand([(dtype, large) for dtype in ("float64", "float32") for large in (1, 3)])
    def test_saturated_values_beside_vanished_ones(self, dtype, large):
        x, exact = np.array([-60, -50, -40] + [64] * large, dtype), lambda x: np.logaddexp(0, x)
        self.passes(lambda x: np.log(1 + np.exp(x)), exact, x)
        self.rejects(WRONG_OUT, lambda x: exact(x) + 30 * np.finfo(dtype).eps, exact, x)

    @parameterized.expand(SHIPPED)
    def test_small_scores(self, dtype):
        x, mask = normal(32, 64, dtype=dtype), normal(32, 64, seed=1) < 0
        scores = lambda gain: lambda x: np.where(mask, -1e4, np.sin(x) * gain / 1000)
        self.passes(widened(scores(1)), scores(1), x)
        self.rejects(WRONG_OUT, widened(scores(1.02)), scores(1), x)

    @parameterized.expand(SHIPPED)
    def test_one_masked_element_excuses_no_other(self, dtype):
        x, mask = normal(2, 2, dtype=dtype), np.triu(np.ones((2, 2), bool), 1)
        scores = lambda gain: lambda x: np.where(mask, -1e4, np.sin(x) * gain)
        self.passes(widened(scores(1)), scores(1), x)
        self.rejects(WRONG_OUT, widened(scores(1.1)), scores(1), x)

    def test_given_outputs(self):
        x, mask = normal(32, 64, dtype="float32"), normal(32, 64, seed=1) < 1
        scores = lambda gain: lambda x: np.where(mask, x.dtype.type(-1e9), x * gain)
        self.inputs, self.outputs = {"X": x}, {"Out": scores(1)(x)}
        self.use(scores(1))
        self.check_output()
        self.use(scores(1.001))
        with self.fails("Out"):
            self.check_output()


class TestOpAsReference(Compared):
    @parameterized.expand(SHIPPED)
    def test_both_ways(self, dtype):
        x, op = normal(32, 48, dtype=dtype), get_op("silu")
        self.passes(widened(silu), op, x, backward=widened(silu_grad))
        self.rejects(WRONG_OUT, widened(silu, 1.02), op, x)
        self.rejects("gradient of x", widened(silu), op, x, backward=widened(silu_grad, 1.02))

    def test_attrs(self):
        x, op = normal(12, 12, dtype="float32"), get_op("softmax")
        backward = lambda dout, out, x, axis: softmax_grad(dout, x, axis)
        self.passes(softmax, op, x, {"axis": 0}, backward=backward)
        self.rejects(WRONG_OUT, lambda x, axis: softmax(x), op, x, {"axis": 0})
        with self.assertRaisesRegex(ValueError, "attr 'axes'.*did you mean 'axis'"):
            compare(lambda x, axes: softmax(x, axes), op, x, {"axes": 0})

    def test_optional_slots_and_more_outputs(self):
        def kernel(x, scale=None, bias=None, *, epsilon):
            unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon)
            return unit * (1 if scale is None else scale) + (0 if bias is None else bias)

        x, row, op = normal(8, 24, dtype="float32"), normal(24, dtype="float32"), get_op("layer_norm")
        for arguments in [(x,), (x, row), (x, None, row)]:
            self.assertEqual(self.passes(kernel, op, arguments, {"epsilon": 1e-3}).outputs, ("out",))
        self.rejects(WRONG_OUT, lambda x, epsilon: kernel(x, epsilon=2 * epsilon), op, x, {"epsilon": 1e-3})

    def test_gradient_of_the_first_of_two_outputs(self):
        def kernel(x, epsilon):
            return x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon)

        def backward(dout, out, x):
            return (dout - out * (dout * out).mean(1, keepdims=True)) * out / x

        arguments = kernel, get_op("rms_norm"), normal(8, 24, dtype="float32"), {"epsilon": 1e-3}
        self.passes(*arguments, backward=backward)
        self.rejects("gradient of x", *arguments, backward=lambda dout, out, x: dout * out / x)

    def test_list_slot(self):
        parts, op = [normal(3, 4, dtype="float16"), normal(3, 4, dtype="float16", seed=1)], get_op("concat")
        arguments = lambda xs, axis: np.concatenate(xs, axis), op, (parts,), {"axis": 1}
        self.passes(*arguments, backward=lambda dout, out, xs: ([dout[:, :4], dout[:, 4:]],))
        self.rejects("xs", *arguments, backward=lambda dout, out, xs: ([dout[:, 4:], dout[:, :4]],))


class TestResult(Compared):
    def test_errors(self):
        x = normal(64, 64, dtype="bfloat16")
        result, truth = self.passes(widened(silu), silu, x), silu(x.astype("float64"))
        measured = np.linalg.norm(widened(silu)(x).astype("float64") - truth) / np.linalg.norm(truth)
        kernel, reference, resolution = result.errors["out"]
        self.assertAlmostEqual(kernel / measured, 1, 2)
        self.assertTrue(kernel / 2 < reference < kernel * 5, result)
        self.assertTrue(0 < resolution < 2**-6, result)

    @parameterized.expand(["float64", "float16"])
    def test_errors_of_a_gradient_from_differences(self, dtype):
        result = self.passes(widened(silu), silu, normal(9, 7, dtype=dtype), backward=widened(silu_grad))
        self.assertEqual(list(result.errors), ["out", "x@GRAD"])

    def test_print(self):
        x = normal(9, 7, dtype="float16")
        result = self.passes(widened(silu), get_op("silu"), x, backward=widened(silu_grad))
        head, titles, *rows, caught = str(result).splitlines()
        self.assertRegex(head, "float16.*passed")
        self.assertRegex(caught, f"{result.uniform_resolution:.1e} in all.*{result.resolution:.1e} in one")
        self.assertRegex(titles, "error.*reference")
        self.assertEqual([row.split()[0] for row in rows], ["out", "x@GRAD"])
        for name, *figures in map(str.split, rows):
            np.testing.assert_allclose(list(map(float, figures)), result.errors[name], rtol=0.06)


class TestCalls(Compared):
    def watched(self, function):
        def kernel(*arrays):
            self.seen.append({array.dtype.name for array in arrays})
            return function(*arrays)

        return kernel

    def setUp(self):
        self.seen = []

    @parameterized.expand(SHIPPED)
    def test_only_its_own_dtype(self, dtype):
        x = normal(16, 24, dtype=dtype)
        forward, backward = self.watched(widened(silu)), self.watched(widened(silu_grad))
        result = self.passes(forward, silu, x, backward=backward)
        self.assertEqual((result.dtypes, result.calls), ((dtype,), len(self.seen)))
        self.rejects(WRONG_OUT, self.watched(widened(silu, 1.05)), silu, x, backward=backward)
        self.rejects("gradient", forward, silu, x, backward=self.watched(widened(silu_grad, 1.05)))
        self.rejects(WRONG_OUT, self.watched(widened(lambda x: silu(x) + 0.05 * np.sin(99 * x))), silu, x)
        self.assertEqual(set().union(*self.seen), {dtype})

    @parameterized.expand([("function", silu), ("op", get_op("silu"))])
    def test_about_four_calls(self, _, reference):
        x = normal(16, 24, dtype="float16")
        self.assertLessEqual(self.passes(widened(silu), reference, x, backward=widened(silu_grad)).calls, 6)

    def test_max_calls(self):
        x, forward = normal(16, 24, dtype="float16"), self.watched(widened(silu))
        with self.weak("max_calls"):
            compare(forward, silu, x, backward=self.watched(widened(silu_grad)), max_calls=1)
        self.assertEqual(len(self.seen), 1)
        self.passes(forward, get_op("silu"), x, backward=widened(silu_grad), max_calls=10)

    def test_max_calls_bounds_a_failure_too(self):
        kernel = self.watched(widened(lambda x: silu(x) + 0.05 * np.sin(99 * x)))
        self.rejects(WRONG_OUT, kernel, silu, normal(16, 24, dtype="float16"), max_calls=2)
        self.assertLessEqual(len(self.seen), 2)

    @parameterized.expand([("max_relative_error", 0.01), ("atol", 0.05)])
    def test_tolerance_only_loosens(self, option, value):
        x, loose = normal(16, 24, dtype="float32"), {option: value}
        self.passes(silu, silu, x, backward=silu_grad, **loose)
        self.passes(silu, silu, x, backward=silu_grad, **{option: 1e-30})
        with self.weak(option):
            self.assertEqual(compare(widened(silu, 1.003), silu, x, **loose).status, "weak")
        with self.weak(option):
            compare(silu, silu, x, backward=widened(silu_grad, 1.003), **loose)
        self.rejects(WRONG_OUT, widened(silu, 1.2), silu, x, **loose)


class TestProperties(Compared):
    @seeded_examples(40)
    @given(shapes, floats, seeds, st.sampled_from([-3, 3]))
    def test_three_times_the_resolution_fails(self, shape, dtype, seed, times):
        x, op = normal(*shape, dtype=dtype, seed=seed), get_op("silu")
        errors = self.passes(widened(silu), op, x, backward=widened(silu_grad)).errors
        of_out, of_gradient = (1 + times * errors[name].resolution for name in ("out", "x@GRAD"))
        self.rejects(WRONG_OUT, widened(silu, of_out), op, x)
        self.rejects("gradient", widened(silu), op, x, backward=widened(silu_grad, of_gradient))

    @settings(seeded_examples(20), phases=[Phase.generate])  # shrinking through differences is slow
    @given(shapes, floats, seeds, st.sampled_from([-3, 3]))
    @example((2, 4, 4), "float16", 0, -3)
    def test_the_same_with_a_gradient_from_differences(self, shape, dtype, seed, times):
        x, slope = normal(*shape, dtype=dtype, seed=seed), lambda dout, out, x: dout / np.sqrt(1 + x * x)
        factor = 1 + times * self.passes(widened(asinh), asinh, x, backward=widened(slope)).resolution
        self.rejects(WRONG_OUT, widened(asinh, factor), asinh, x)
        self.rejects("gradient", widened(asinh), asinh, x, backward=widened(slope, factor))

    @seeded_examples(20)
    @given(shapes.filter(len), floats, seeds, st.data())
    def test_any_axis(self, shape, dtype, seed, data):
        axis = data.draw(st.integers(-len(shape), len(shape) - 1))
        assume(shape[axis] > 1)
        x, reference = normal(*shape, dtype=dtype, seed=seed), lambda x: softmax(x, axis)
        slope = lambda dout, out, x: softmax_grad(dout, x, axis)
        self.passes(widened(reference), reference, x, backward=widened(slope))
        self.rejects("gradient", widened(reference), reference, x, backward=widened(slope, -1))

    @seeded_examples(20)
    @given(shapes, floats, seeds, st.data())
    def test_one_wrong_element_is_named(self, shape, dtype, seed, data):
        x = normal(*shape, dtype=dtype, seed=seed)
        index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
        offset = np.zeros(shape)
        offset[index] = 0.5
        message = self.rejects(WRONG_OUT, widened(lambda x: np.sin(x) + offset), np.sin, x)
        self.assertIn(f"out[{', '.join(map(str, index)) or '()'}]", message)

    @seeded_examples(15)
    @given(shapes, floats, st.data())
    def test_empty(self, shape, dtype, data):
        axis = data.draw(st.integers(0, len(shape)))
        x = np.zeros((*shape[:axis], 0, *shape[axis:]), dtype)
        total = lambda x: x.astype("float64").sum(axis).astype(x.dtype)
        backward = lambda dout, out, x: np.zeros_like(x)
        self.assertNotEqual(self.quietly(silu, silu, x, backward=silu_grad).status, "failed")
        self.assertNotEqual(self.quietly(total, total, x, backward=backward).status, "failed")
        self.rejects(WRONG_OUT, lambda x: total(x) + x.dtype.type(1), total, x)

    def quietly(self, *arguments, **options):
        """An empty tensor may well give a weak check."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WeakCheckWarning)
            return compare(*arguments, **options)
