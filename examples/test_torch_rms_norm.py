"""A fused PyTorch RMSNorm with a hand-written backward, checked in bfloat16 with no tolerance."""

import os
import unittest

import optest

try:
    import torch
except ImportError:
    if os.environ.get("OPTEST_REQUIRE_FRAMEWORKS") == "1":
        raise
    raise unittest.SkipTest("needs torch") from None


class RMSNorm(torch.autograd.Function):
    """Like most fused kernels, it computes in float32 whatever it is given."""

    @staticmethod
    def forward(ctx, x, weight, epsilon):
        inverse = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
        ctx.save_for_backward(x, weight, inverse)
        return (x.float() * inverse * weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dout):
        x, weight, inverse = ctx.saved_tensors
        normed, scaled = x.float() * inverse, dout.float() * weight.float()
        dx = inverse * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return dx.to(x.dtype), (dout.float() * normed).sum(0).to(weight.dtype), None


class RMSNormWithoutProjection(RMSNorm):
    """Wrong on purpose: it takes the norm for a constant. At this width that changes dx by about 4%."""

    @staticmethod
    def backward(ctx, dout):
        x, weight, inverse = ctx.saved_tensors
        _, dweight, _ = RMSNorm.backward(ctx, dout)
        return (inverse * dout.float() * weight.float()).to(x.dtype), dweight, None


class TestRMSNorm(unittest.TestCase):
    def setUp(self):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(64, 512, generator=generator).bfloat16()
        weight = (torch.rand(512, generator=generator) + 0.5).bfloat16()
        self.args = (x, weight, 1e-6)

    def test_gradient(self):
        result = optest.gradcheck(RMSNorm.apply, self.args)
        self.assertEqual((result.status, result.inputs), ("passed", ("x", "weight")))

    def test_missing_term_is_caught(self):
        with self.assertRaises(optest.CheckError):
            optest.gradcheck(RMSNormWithoutProjection.apply, self.args)
