"""What the back ends' tests share."""

import unittest
import warnings

import numpy as np

from optest import WeakCheckWarning

FLOATS = ["float64", "float32", "float16", "bfloat16"]


def uniform(*shape, low=-2.0, high=2.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape)


def gapped(array):
    """The same values as a transposed view with gaps."""
    view = np.zeros([2 * size for size in reversed(array.shape)], array.dtype).T
    view = view[(slice(None, None, 2),) * array.ndim]
    view[...] = array
    return view


class Strict(unittest.TestCase):
    """A weak check does not count as a pass."""

    def setUp(self):
        catcher = warnings.catch_warnings()
        catcher.__enter__()
        self.addCleanup(catcher.__exit__, None, None, None)
        warnings.simplefilter("error", WeakCheckWarning)
