"""What the tests of sweeps share."""

import functools
import warnings

import numpy as np

from optest import CheckError, WeakCheckWarning, sweep
from tests.support.cases import Case

# For tests that are about sizes or attrs alone, and so stay quick.
ONLY_SIZES = {"skip": ["values", "rank", "order", "modes"], "max_elements": 1000}


class Swept(Case):
    def passes(self, *arguments, **options):
        result = sweep(*arguments, **options)
        self.assertEqual(result.status, "passed", result)
        return result

    def failure(self, *arguments, **options):
        """The message."""
        with self.assertRaises(CheckError) as caught:
            sweep(*arguments, **options)
        return str(caught.exception)

    def quietly(self, *arguments, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WeakCheckWarning)
            return sweep(*arguments, **options)


def matrix(rows=4, width=32):
    return (np.random.randn(rows, width).astype("float32"),)


def row_sum(x):
    return x.sum(-1)


def tiled_row_sum(x):
    """It drops what is left after the last whole tile."""
    return x[..., : x.shape[-1] // 16 * 16].sum(-1)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def recording(function, seen):
    """``function``, which notes copies of its arguments in ``seen``."""

    @functools.wraps(function)
    def recorded(*arrays, **attrs):
        seen.append((*(np.array(array) for array in arrays), *attrs.values()))
        return function(*arrays, **attrs)

    return recorded
