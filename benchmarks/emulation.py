"""The arithmetic of a fused GPU kernel, on the CPU: load, compute in float32, and round once on the store."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Variants that mean the same in every family.
PLAIN, TF32, TRUNCATED = "float32 inside", "TF32 products", "truncated stores"
# TF32 keeps 10 of float32's 23 fraction bits.
TF32_DROPPED_BITS = 13
# How many terms a kernel takes at a time.
TILE = 16


def to_tf32(x):
    unit = 1 << TF32_DROPPED_BITS
    return ((x.contiguous().view(torch.int32) + unit // 2) & -unit).view(torch.float32)


@dataclass(frozen=True)
class Variant:
    """One way to write a family's kernel, in one dtype. Its methods take float32."""

    name: str
    dtype: torch.dtype

    def has(self, name):
        return self.name == name

    def round(self, x):
        return x.to(self.dtype).float()

    def store(self, x):
        stored = x.to(self.dtype, copy=True)
        if self.has(TRUNCATED):
            return torch.where(stored.abs() > x.abs(), stored.nextafter(torch.zeros_like(stored)), stored)
        return stored

    def dot(self, a, b):
        """A tensor core's product: narrow operands, and a float32 accumulator."""
        narrow = to_tf32 if self.has(TF32) else self.round
        return narrow(a) @ narrow(b)

    def narrow_sum(self, terms):
        """The sum over the first axis, with an accumulator of the dtype."""
        total = 0
        for term in terms:
            total = self.round(total + term)
        return total


@dataclass(frozen=True)
class Family:
    formula: Callable  # of a variant and the arguments; gives the output and the backward, a function of dout
    reference: Callable
    draw: Callable  # gives the arguments
    right: tuple[str, ...]  # PLAIN first
    wrong: tuple[str, ...]  # each is PLAIN with one fault; from gross to subtle

    @property
    def name(self):
        return self.formula.__name__

    def arguments(self, dtype, seed):
        torch.manual_seed(seed)
        return [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in self.draw()]

    def kernel(self, name):
        """A variant as a function with autograd. Its ``calls`` counts the forwards and the backwards."""
        calls = Counter()

        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *args):
                calls["forward"] += 1
                ctx.variant = Variant(name, args[0].dtype)
                loaded = (x.float() if x.is_floating_point() else x for x in args)
                out, ctx.gradients = self.formula(ctx.variant, *loaded)
                return ctx.variant.store(out)

            @staticmethod
            def backward(ctx, dout):
                calls["backward"] += 1
                return tuple(g if g is None else ctx.variant.store(g) for g in ctx.gradients(dout.float()))

        def kernel(*args):
            return Fused.apply(*args)

        kernel.__name__, kernel.calls = self.name, calls
        return kernel
