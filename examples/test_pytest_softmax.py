"""A kernel tested with plain pytest functions: parametrize, seeded data, and Hypothesis.

Run it with ``pytest examples/test_pytest_softmax.py``. unittest does not collect these tests.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import optest

BLOCK = 16
DTYPES = [np.float32, np.float16, bfloat16]


def softmax(x):
    """The reference: plain, slow and obviously right."""
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def online_softmax(x):
    """The kernel: one pass over blocks of each row, with a running maximum and sum in float32."""
    wide = x.astype(np.float32)
    peak, total = np.full_like(wide[..., :1], -np.inf), np.zeros_like(wide[..., :1])
    for start in range(0, x.shape[-1], BLOCK):
        block = wide[..., start : start + BLOCK]
        higher = np.maximum(peak, block.max(-1, keepdims=True))
        total = total * np.exp(peak - higher) + np.exp(block - higher).sum(-1, keepdims=True)
        peak = higher
    return (np.exp(wide - peak) / total).astype(x.dtype)


def online_softmax_grad(dout, out, x):
    dy, y = dout.astype(np.float32), out.astype(np.float32)
    return (y * (dy - (dy * y).sum(-1, keepdims=True))).astype(x.dtype)


@pytest.mark.parametrize("width", [64, 100])
@pytest.mark.parametrize("dtype", DTYPES)
def test_at_chosen_sizes(optest_seed, dtype, width):
    # The fixture has seeded np.random from this test's name, so a failure's last line replays this data.
    x = np.random.normal(size=(8, width)).astype(dtype)
    optest.compare(online_softmax, softmax, (x,), backward=online_softmax_grad)


# A failing check stops to diagnose, and would miss Hypothesis's deadline.
@settings(deadline=None, max_examples=25)
@given(
    rows=st.integers(1, 8),
    width=st.integers(2, 5 * BLOCK),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 2**32 - 1),
)
def test_at_any_size(rows, width, dtype, seed):
    # Hypothesis draws the seed too, so it can repeat an example and shrink it.
    x = np.random.default_rng(seed).normal(size=(rows, width)).astype(dtype)
    optest.compare(online_softmax, softmax, (x,), backward=online_softmax_grad)
