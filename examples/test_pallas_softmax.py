"""A JAX Pallas softmax whose backward is a Pallas kernel too, interpreted, against a plain reference."""

import os
import unittest

from parameterized import parameterized

import optest

try:
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas as pl
except ImportError:
    if os.environ.get("OPTEST_REQUIRE_FRAMEWORKS") == "1":
        raise
    raise unittest.SkipTest("needs jax") from None

DTYPES = ["float32", "float16", "bfloat16"]
BLOCK_ROWS = 8


def by_rows(kernel, *arrays):
    """Run ``kernel`` on blocks of whole rows. The result is like the first array."""
    (rows, width), dtype = arrays[0].shape, arrays[0].dtype
    block = pl.BlockSpec((BLOCK_ROWS, width), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, width), dtype),
        grid=(pl.cdiv(rows, BLOCK_ROWS),),
        in_specs=[block] * len(arrays),
        out_specs=block,
        interpret=True,
    )(*arrays)


def forward_kernel(x_ref, out_ref):
    x = x_ref[...].astype(jnp.float32)
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    out_ref[...] = (weights / weights.sum(-1, keepdims=True)).astype(out_ref.dtype)


def backward_kernel(out_ref, dout_ref, dx_ref):
    out, dout = out_ref[...].astype(jnp.float32), dout_ref[...].astype(jnp.float32)
    dx_ref[...] = (out * (dout - (out * dout).sum(-1, keepdims=True))).astype(dx_ref.dtype)


def backward_kernel_one_short(out_ref, dout_ref, dx_ref):
    """Wrong on purpose: its sum leaves out the last column."""
    out, dout = out_ref[...].astype(jnp.float32), dout_ref[...].astype(jnp.float32)
    dx_ref[...] = (out * (dout - (out * dout)[:, :-1].sum(-1, keepdims=True))).astype(dx_ref.dtype)


def softmax_with(backward):
    @jax.custom_vjp
    def softmax(x):
        return by_rows(forward_kernel, x)

    def with_residual(x):
        out = softmax(x)
        return out, out

    softmax.defvjp(with_residual, lambda out, dout: (by_rows(backward, out, dout),))
    return jax.jit(softmax)


def reference(x):
    return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)


class TestSoftmax(unittest.TestCase):
    def setUp(self):
        self.x = jax.random.normal(jax.random.key(0), (20, 75))  # the last block has only 4 rows

    @parameterized.expand(DTYPES)
    def test_output_and_gradient(self, dtype):
        result = optest.compare(softmax_with(backward_kernel), reference, self.x.astype(dtype))
        self.assertEqual((result.status, result.inputs), ("passed", ("x",)))

    @parameterized.expand(DTYPES)
    def test_short_sum_is_caught(self, dtype):
        with self.assertRaisesRegex(optest.CheckError, r"gradient of \W?x\b|x@GRAD"):
            optest.compare(softmax_with(backward_kernel_one_short), reference, self.x.astype(dtype))

    def test_kernel_with_no_backward_has_only_its_output_compared(self):
        result = optest.compare(lambda x: by_rows(forward_kernel, x), reference, self.x)
        self.assertEqual((result.status, result.inputs), ("passed", ()))
