"""A plain forward and backward, as the numerics see them."""

import unittest
from dataclasses import dataclass

import numpy as np

from optest.core.precision import FP64
from optest.numerics.coverage import Refuted
from optest.numerics.derivative import check_derivative
from optest.numerics.function import Function
from optest.numerics.jitter import jittered
from optest.numerics.linearization import Tolerance, linearize
from optest.numerics.streams import COTANGENT, Stream
from tests.support.properties import seeded_examples

quick = seeded_examples(25)


class Quiet(unittest.TestCase):
    """A check's runner silences NumPy, and the numerics rely on that."""

    def run(self, result=None):
        with np.errstate(all="ignore"):
            return super().run(result)

    def refuted(self, at):
        with self.assertRaises(Refuted) as raised:
            check_derivative(at)
        return raised.exception.witness


@dataclass(frozen=True)
class Point:
    x: np.ndarray
    y: np.ndarray
    backward: object

    def vjp(self, cotangent):
        return np.array(self.backward(cotangent, self.x), np.float64)

    def jittered_vjp(self, cotangent, level, salt):
        return np.array(self.backward(*(jittered(a, level, salt) for a in (cotangent, self.x))), np.float64)


def linearized(forward, backward, x, precision=FP64, seed=0):
    """``backward`` takes the cotangent and ``x``. ``precision`` is the test's; the arrays are float64."""

    def value(x):
        return np.array(forward(x), np.float64).reshape(-1)

    def at(x):
        return Point(x, value(x), backward)

    point, stream = at(np.array(x, np.float64)), Stream(seed)
    parts = [(slice(0, array.size),) for array in (point.x, point.y)]
    function = Function(
        *parts, value, at, lambda cotangent: cotangent, FP64, FP64, [point.x.shape], [point.y.shape]
    )
    cotangent = COTANGENT * stream.of("cotangent").signed(point.y.size)
    return linearize(function, point, cotangent, point.vjp(cotangent), Tolerance(precision), stream)


def pointwise(forward, slope, x, **options):
    return linearized(forward, lambda cotangent, x: cotangent * slope(x), x, **options)


def rounded_to(dtype, function):
    """``function`` as a kernel that computes in ``dtype``, whatever it is handed."""
    return lambda x: function(x.astype(dtype)).astype(dtype)


def relu(x):
    return np.maximum(x, 0)


def data(size, low=-2, high=2, seed=0):
    return np.random.default_rng(seed).uniform(low, high, size)
