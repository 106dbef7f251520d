"""Kernels that round to float32 or to 16 bits whatever they are given: their cost, and what is found."""

from contextlib import nullcontext

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest import gradcheck
from optest.core.dtypes import BFLOAT16
from tests.support.cases import Case
from tests.support.markers import slow
from tests.support.properties import seeded_examples
from tests.zoo.specimen import probabilities, row_mean, row_sum, times, working_in

single = working_in(np.float32)


def gaussian(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def tanh_grad(g, y, x):
    return g / np.cosh(x) ** 2


def softmax_grad(g, y, x):
    p = probabilities(x)
    return p * (g - row_sum(g * p))


def rms_norm(x, w):
    return x / np.sqrt(row_mean(x * x)) * w


def rms_norm_grad(g, y, x, w):
    root = np.sqrt(row_mean(x * x))
    return (g * w - x / root * row_mean(g * w * x / root)) / root, (g * x / root).sum(0)


def sines(*arrays):
    return sum(map(np.sin, arrays))


def sines_grad(wrong=None, factor=1.0):
    return lambda g, y, *xs: tuple(g * np.cos(x) * (factor if k == wrong else 1) for k, x in enumerate(xs))


def check(forward, backward, *arrays, **options):
    return gradcheck(single(forward), arrays, backward=single(backward), **options)


class TestCalls(Case):
    @parameterized.expand(
        [
            ("elementwise", np.tanh, tanh_grad, [(30_000,)], 80),
            ("two_inputs", rms_norm, rms_norm_grad, [(256, 250), (250,)], 120),
            (
                "a_loss",
                lambda x: np.log(np.exp(x).sum()),
                lambda g, y, x: g * np.exp(x - y),
                [(90_000,)],
                120,
            ),
        ]
    )
    def test_a_right_kernel(self, _, forward, backward, shapes, most):
        result = check(forward, backward, *(gaussian(*shape) for shape in shapes))
        self.assertLessEqual(result.calls, most)
        self.assertLess(result.uniform_resolution, 1e-2)

    def test_kinks_cost_a_few_times_as_much(self):
        x = gaussian(3000) * (np.arange(3000) % 10 > 0)
        result = check(lambda x: np.maximum(x, 0), lambda g, y, x: g * (x > 0), x)
        self.assertEqual(result.kinks, 300)
        self.assertLessEqual(result.calls, 240)
        with self.fails("on a kink"):
            check(lambda x: np.maximum(x, 0), lambda g, y, x: g * np.heaviside(x, 2), x)

    def test_many_inputs_in_float64(self):
        arrays = tuple(gaussian(200, 8, dtype=np.float64))
        self.assertLessEqual(gradcheck(sines, arrays, backward=sines_grad()).calls, 30)
        with self.fails(r"gradient of arrays\[123\] is wrong"):
            gradcheck(sines, arrays, backward=sines_grad(123, 1 + 1e-5))

    @slow
    def test_many_inputs_in_float32(self):
        arrays = gaussian(100, 8)
        self.assertLessEqual(check(sines, sines_grad(), *arrays).calls, 400)
        with self.fails(r"\[77\] is wrong"):
            check(sines, sines_grad(77, 1.03), *arrays)


class TestBlocks(Case):
    def test_one_element_stands_out_from_the_noise_of_all_others(self):
        x = gaussian(100_000)
        element = int(np.abs(x[50_000:] - 0.5).argmin()) + 50_000
        with self.fails(rf"at \w+\[0\]\[{element}\]"):
            check(np.tanh, times(tanh_grad, 1.001, element), x)

    @seeded_examples(15)
    @given(st.lists(st.integers(2, 9), min_size=2, max_size=4), st.data())
    def test_one_line_along_any_axis(self, shape, data):
        axis, x = data.draw(st.integers(0, len(shape) - 1)), gaussian(*shape)
        forward = lambda x: np.cumsum(np.sin(x), axis)
        backward = lambda g, y, x: np.flip(np.cumsum(np.flip(g, axis), axis), axis) * np.cos(x)
        self.assertEqual(check(forward, backward, x).status, "passed")
        line = np.moveaxis(np.arange(x.size).reshape(shape), axis, -1).reshape(-1, shape[axis])[-1]
        with self.fails():
            check(forward, times(backward, 1.002, line), x)

    def test_a_row_whose_small_elements_are_within_their_allowance(self):
        with self.fails(r"\[16, \d+\]"):
            check(probabilities, times(softmax_grad, 1.03, slice(16_000, 17_000)), 3 * gaussian(32, 1000))

    def test_an_input_that_passes_through_no_rounding_keeps_its_resolution(self):
        forward = lambda x, w: single(np.tanh)(x) + np.sin(w)

        def backward(factor):
            return lambda g, y, x, w: (g / np.cosh(x) ** 2, factor * g * np.cos(w))

        args = gaussian(500, dtype=np.float64), gaussian(500, seed=1, dtype=np.float64)
        self.assertEqual(gradcheck(forward, args, backward=backward(1)).status, "passed")
        with self.fails("gradient of w"):
            gradcheck(forward, args, backward=backward(1 + 2e-6))


class TestSeveralInputs(Case):
    """What one input does must not hide in the sweep of all of them."""

    def test_a_clipped_cotangent_of_one_output(self):
        forward = lambda *xs: tuple(map(np.tanh, xs))

        def backward(gs, ys, *xs):
            return tuple(tanh_grad(g, None, x) for g, x in zip((gs[0].clip(-5, 5), *gs[1:]), xs, strict=True))

        with self.fails(r"\[0\] is wrong"):
            check(forward, backward, *gaussian(3, 20, 30))

    @parameterized.expand([(0.5, "passed"), (3, "failed")])
    def test_a_kink_beside_a_steeper_input(self, at_zero, due):
        a, b = gaussian(2, 20, 30)
        a[3, 4] = 0
        forward = lambda a, b: np.maximum(a, 0) / 10 + np.sin(30 * b)
        backward = lambda g, y, a, b: (g * np.heaviside(a, at_zero) / 10, 30 * g * np.cos(30 * b))
        with self.fails("on a kink") if due == "failed" else nullcontext():
            check(forward, backward, a, b)

    def test_the_small_elements_of_a_wide_range(self):
        a, b = gaussian(2, 20, 30)
        forward = lambda a, b: np.sqrt(a) + np.sin(10 * b)

        def backward(g, y, a, b):
            return g / np.sqrt(4 * a) * np.where(a < 1e-3, 1.03, 1), 10 * g * np.cos(10 * b)

        with self.fails():
            check(forward, backward, np.exp(4 * a), b)

    def test_an_added_mask_sets_no_scale(self):
        x, mask = gaussian(20, 30), np.where(gaussian(20, 30, seed=1) > 1, np.float32(-1e9), 0)
        result = check(
            lambda x, m: probabilities(x + m), lambda g, y, x, m: (softmax_grad(g, y, x + m),) * 2, x, mask
        )
        self.assertLessEqual(result.calls, 150)

    @slow
    def test_each_of_many_inputs_with_a_zero_gradient_is_named(self):
        forward = lambda x, *unused: np.tanh(x)
        backward = lambda g, y, x, *unused: (tanh_grad(g, y, x), *map(np.zeros_like, unused))
        with self.weak(r"do not change with \S+\[15\]"):
            self.assertLess(check(forward, backward, *gaussian(17, 50)).uniform_resolution, 1e-3)


class TestUnresolved(Case):
    def in_bfloat16(self, backward):
        args = gaussian(64, 96, dtype=BFLOAT16), 1 + gaussian(96, dtype=BFLOAT16) / 4
        return check(rms_norm, backward, *args, dtypes=["bfloat16"])

    def test_it_warns_with_the_error_that_could_pass(self):
        with self.weak(r"cannot resolve .* only good to \de-0[23]: an error of [\d.]+% in all .* `compare`"):
            result = self.in_bfloat16(rms_norm_grad)
        self.assertLessEqual(result.calls, 240)
        with self.fails():
            self.in_bfloat16(times(rms_norm_grad, 1 + 3 * result.uniform_resolution))

    def test_a_tail_that_backward_leaves_at_zero_still_fails(self):
        with self.fails(r"\[63, \d+\]"):
            self.in_bfloat16(times(rms_norm_grad, 0, slice(-8, None)))

    def test_a_forward_that_is_right_only_in_its_own_dtype_is_not_failed_for_being_coarse(self):
        forward = lambda x: single(np.tanh)(x) if x.dtype == BFLOAT16 else np.sin(3 * x)
        with self.weak("other values in a wider dtype"):
            gradcheck(forward, gaussian(500, dtype=BFLOAT16), backward=single(tanh_grad))
