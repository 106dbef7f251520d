"""What the tests of ``compare`` share: seeded data, kernels written as fused ones are, and faults."""

import functools

import numpy as np

from optest import compare
from tests.support.cases import Case
from tests.support.markers import needs

SHIPPED = ["float32", "float16", "bfloat16"]
WRONG_OUT = r"\bout is (wrong|\S+ too (large|small))"


class Compared(Case):
    def passes(self, *arguments, **options):
        result = compare(*arguments, **options)
        self.assertEqual(result.status, "passed", result)
        return result

    def rejects(self, pattern, *arguments, **options):
        with self.fails(pattern) as caught:
            compare(*arguments, **options)
        return str(caught.exception)


def normal(*shape, dtype="float64", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def widened(function, factor=1.0):
    """A NumPy kernel that works in float64 and rounds once, to its last argument's dtype."""

    @functools.wraps(function)
    def kernel(*arrays):
        found = function(*(array.astype("float64") for array in arrays))
        rounded = lambda array: np.asarray(array * factor).astype(arrays[-1].dtype)
        return tuple(map(rounded, found)) if isinstance(found, tuple) else rounded(found)

    return kernel


def chopped(array, bits):
    """float32 values with all but ``bits`` bits of the fraction cleared."""
    mask = np.uint32(2**32 - 2 ** (23 - bits))
    return (np.array(array, "float32").view("uint32") & mask).view("float32")


def running_sum(x, dtype):
    """The sum over the last axis, with an accumulator of ``dtype``."""
    total = np.zeros(x.shape[:-1], dtype)
    for column in np.moveaxis(x, -1, 0):
        total = total + column.astype(dtype)
    return total.astype(x.dtype)


@needs("torch")
class TorchCase(Compared):
    @classmethod
    def setUpClass(cls):
        global torch
        import torch


def tensor(*shape, dtype="float32", seed=0, grad=True):
    return torch.tensor(normal(*shape, seed=seed)).to(getattr(torch, dtype)).requires_grad_(grad)


def custom(forward, backward):
    """A ``torch.autograd.Function``. ``backward`` takes the cotangents, then the arguments."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            ctx.save_for_backward(*arguments)
            return forward(*arguments)

        @staticmethod
        def backward(ctx, *douts):
            return backward(*douts, *ctx.saved_tensors)

    return Fused.apply


def rms_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def norm_arguments(dtype="bfloat16", grad=True):
    return tensor(32, 64, dtype=dtype, grad=grad), tensor(64, dtype=dtype, seed=1, grad=grad)


def fused_rms_norm(out=1.0, dx=1.0, dw=1.0):
    """RMSNorm that works in float32 and rounds once. It is right if all three factors are 1."""

    def forward(x, w):
        return (rms_norm(x.float(), w.float()) * out).to(x.dtype)

    def backward(dout, x, w):
        inverse = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        unit, weighted = x.float() * inverse, dout.float() * w.float()
        of_x = inverse * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return (of_x * dx).to(x.dtype), ((dout.float() * unit).sum(0) * dw).to(w.dtype)

    apply = custom(forward, backward)
    return lambda x, w: apply(x, w)
