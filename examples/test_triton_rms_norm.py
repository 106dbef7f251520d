"""A Triton RMSNorm, forward and backward, against a plain reference. With no GPU it is interpreted."""

import os
import sys
import unittest

import numpy as np
from parameterized import parameterized

import optest

try:
    import torch

    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    if DEVICE == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this as it is imported
    import triton
    import triton.language as tl
except ImportError:
    # Triton has wheels only for Linux, so it cannot be required elsewhere.
    if os.environ.get("OPTEST_REQUIRE_FRAMEWORKS") == "1" and sys.platform == "linux":
        raise
    raise unittest.SkipTest("needs torch and triton") from None

# The interpreter's bfloat16 is faulty: it truncates where it should round, which fails a right kernel.
DTYPES = ["float32", "float16"]
EPSILON = 1e-6
ROWS, WIDTH = 12, 250  # no power of two, so that the masks matter


@triton.jit
def forward_row(X, Weight, Out, Inverse, width, epsilon, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = row * width + columns, columns < width
    x = tl.load(X + at, inside, other=0.0).to(tl.float32)
    weight = tl.load(Weight + columns, inside, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x) / width + epsilon)
    tl.store(Inverse + row, inverse)
    tl.store(Out + at, x * inverse * weight, inside)


@triton.jit
def backward_row(Dout, X, Weight, Inverse, Dx, DweightRows, width, count, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = row * width + columns, columns < width
    inverse = tl.load(Inverse + row)
    dout = tl.load(Dout + at, inside, other=0.0).to(tl.float32)
    normed = tl.load(X + at, inside, other=0.0).to(tl.float32) * inverse
    scaled = dout * tl.load(Weight + columns, inside, other=0.0).to(tl.float32)
    tl.store(Dx + at, inverse * (scaled - normed * tl.sum(scaled * normed) / count), inside)
    tl.store(DweightRows + at, dout * normed, inside)


def launch_backward(ctx, dout, count):
    """``count`` is what the mean of a row divides by."""
    x, weight, inverse = ctx.saved_tensors
    dx, dweight_rows = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
    backward_row[(len(x),)](
        dout.contiguous(), x, weight, inverse, dx, dweight_rows, ctx.width, count, ctx.block
    )
    return dx, dweight_rows.sum(0).to(weight.dtype)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = x.contiguous(), weight.contiguous()
        ctx.width, ctx.block = len(weight), triton.next_power_of_2(len(weight))
        out, inverse = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        forward_row[(len(x),)](x, weight, out, inverse, ctx.width, EPSILON, ctx.block)
        ctx.save_for_backward(x, weight, inverse)
        return out

    @staticmethod
    def backward(ctx, dout):
        return launch_backward(ctx, dout, count=ctx.width)


class RMSNormCountingPadding(RMSNorm):
    """Wrong on purpose: its backward takes a mean over the block. That changes dx by about 0.14%."""

    @staticmethod
    def backward(ctx, dout):
        return launch_backward(ctx, dout, count=ctx.block)


def reference(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON) * weight


def arguments(dtype):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(ROWS, WIDTH, generator=generator), torch.rand(WIDTH, generator=generator) + 0.5
    return [tensor.to(DEVICE, getattr(torch, dtype)).requires_grad_() for tensor in (x, weight)]


class TestAgainstReference(unittest.TestCase):
    @parameterized.expand(DTYPES)
    def test_output_and_gradients(self, dtype):
        result = optest.compare(RMSNorm.apply, reference, arguments(dtype))
        self.assertEqual((result.status, result.inputs), ("passed", ("x", "weight")))

    @parameterized.expand(DTYPES)
    def test_counting_the_padding_is_caught(self, dtype):
        with self.assertRaisesRegex(optest.CheckError, r"gradient of \W?x\b|x@GRAD"):
            optest.compare(RMSNormCountingPadding.apply, reference, arguments(dtype))


# The same kernel as an implementation of an op, whose NumPy code is then the reference.
@optest.register_op("row_rms_norm", inputs=["X", "Weight"])
def row_rms_norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON) * weight


@row_rms_norm.backward
def row_rms_norm_grad(dout, out, x, weight):
    rms = np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON)
    dx = (dout * weight - x / rms * np.mean(dout * out, -1, keepdims=True)) / rms
    return dx, np.sum(dout * x / rms, 0)


@row_rms_norm.implementation("triton", framework="torch", device=DEVICE, dtypes=DTYPES)
def row_rms_norm_triton(x, weight):
    return RMSNorm.apply(x, weight)


class TestAsImplementation(optest.OpTest):
    def setUp(self):
        self.op_type = "row_rms_norm"
        self.inputs = {"X": np.random.randn(ROWS, WIDTH), "Weight": np.random.uniform(0.5, 1.5, WIDTH)}

    @parameterized.expand(DTYPES)
    def test_output_and_gradients(self, dtype):
        self.dtype = dtype
        self.check_output()
        self.check_grad(["X", "Weight"], "Out")
