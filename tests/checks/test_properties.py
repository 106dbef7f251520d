"""For any shape, axis and dtype, a right kernel passes and a planted fault is found where it is."""

import re
import unittest

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optest import CheckError
from optest.core.dtypes import FLOAT8S, FLOATS
from tests.support.markers import RUNS_SLOW
from tests.support.properties import seeded_examples
from tests.zoo.specimen import check, times, working_in

quick = seeded_examples(40 if RUNS_SLOW else 10)
usual = working_in(None)
shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)
floats, seeds = st.sampled_from([d for d in FLOATS if d not in FLOAT8S]), st.integers(0, 2**16)


def gaussian(seed, shape, dtype):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def summed_to(gradient, shape):
    gradient = np.asarray(gradient).sum(tuple(range(np.ndim(gradient) - len(shape))))
    return gradient.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


class TestProperties(unittest.TestCase):
    @quick
    @given(shapes, floats, seeds, st.data())
    def test_one_wrong_element_is_named(self, shape, dtype, seed, data):
        x, backward = gaussian(seed, shape, dtype), usual(lambda g, y, x: g / np.sqrt(1 + x * x))
        self.assertEqual(check(usual(np.arcsinh), backward, [x]).status, "passed")
        element = data.draw(st.integers(0, x.size - 1))
        index = ", ".join(map(str, np.unravel_index(element, shape))) or "()"
        with self.assertRaisesRegex(CheckError, re.escape(f"X0[{index}]")):
            check(usual(np.arcsinh), times(backward, 1.0001, element), [x])

    @quick
    @given(shapes.filter(len), floats, seeds, st.data())
    def test_any_axis(self, shape, dtype, seed, data):
        axis = data.draw(st.integers(-len(shape), len(shape) - 1))
        forward = usual(lambda x: np.log(np.exp(x).sum(axis)))
        backward = usual(lambda g, y, x: np.expand_dims(g, axis) * np.exp(x - np.expand_dims(y, axis)))
        x = gaussian(seed, shape, dtype)
        self.assertEqual(check(forward, backward, [x]).status, "passed")
        with self.assertRaises(CheckError):
            check(forward, times(backward, 1.00001), [x])

    @quick
    @given(shapes, floats, seeds, st.data())
    def test_any_broadcast(self, shape, dtype, seed, data):
        other = tuple(
            data.draw(st.sampled_from([1, n])) for n in shape[data.draw(st.integers(0, len(shape))) :]
        )
        arrays = [gaussian(seed, other, dtype), gaussian(seed + 1, shape, dtype)]
        backward = usual(lambda g, y, a, b: (summed_to(g * b, a.shape), g * a))
        self.assertEqual(check(usual(np.multiply), backward, arrays).status, "passed")
        with self.assertRaisesRegex(CheckError, "X0"):
            check(usual(np.multiply), times(backward, 0.9999), arrays)

    @quick
    @given(st.integers(1, 6), st.integers(2, 12), floats, seeds)
    def test_any_ties(self, rows, columns, dtype, seed):
        x = np.random.default_rng(seed).integers(0, 3, (rows, columns)).astype(dtype)
        x[0, :2] = 3
        forward = lambda x: x.max(1)
        each = usual(lambda g, y, x: g[:, None] * (x == y[:, None]))
        first = usual(lambda g, y, x: g[:, None] * (np.arange(columns) == x.argmax(1)[:, None]))
        self.assertGreaterEqual(check(forward, each, [x]).kinks, 2)
        self.assertEqual(check(forward, first, [x], ties="strict").status, "passed")
        with self.assertRaisesRegex(CheckError, "tied"):
            check(forward, each, [x], ties="strict")

    @quick
    @given(shapes, st.sampled_from([np.complex128, np.complex64]), seeds)
    def test_complex_gradients_are_conjugate(self, shape, dtype, seed):
        z = np.asarray(gaussian(seed, shape, float) + 1j * gaussian(seed + 1, shape, float)).astype(dtype)
        self.assertEqual(check(np.exp, lambda g, y, z: g * y.conj(), [z]).status, "passed")
        with self.assertRaises(CheckError):
            check(np.exp, lambda g, y, z: g * y, [z])
