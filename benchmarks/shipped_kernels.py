"""Eight families of fused kernels, each with a plain reference, right variants, and variants with one fault.

Which variants are right and which are wrong is model-labelled. benchmarks/labels.py measures in which dtypes
each fault shows. A variant called "narrow" keeps something in the dtype that belongs in float32.
"""

import torch
from torch import rand, randint, randn

from benchmarks.emulation import PLAIN, TF32, TILE, TRUNCATED, Family

EPSILON = 1e-5
ROPE_BASE = 10_000
FAMILIES = []


def family(reference, draw, right, wrong):
    def register(formula):
        FAMILIES.append(Family(formula, reference, draw, (PLAIN, *right), tuple(wrong)))
        return formula

    return register


def row_sum(x):
    return x.sum(-1, keepdim=True)


def row_mean(x):
    return x.mean(-1, keepdim=True)


def padding(length):
    return -length % TILE


def whole_tiles(length):
    return length // TILE * TILE


@family(
    reference=lambda x, w: x * torch.rsqrt(row_mean(x * x) + EPSILON) * w,
    draw=lambda: (randn(256, 250), rand(250) + 0.5),
    right=["rounded before the gain"],
    wrong=["no projection in dx", "mean over the padding", "narrow sum of dw", TRUNCATED],
)
def rms_norm(v, x, w):
    count = len(w) + padding(len(w)) * v.has("mean over the padding")
    inverse = torch.rsqrt(row_sum(x * x) / count + EPSILON)
    unit = v.round(x * inverse) if v.has("rounded before the gain") else x * inverse

    def backward(dout):
        projection = 0 if v.has("no projection in dx") else unit * row_mean(dout * w * unit)
        dw = v.narrow_sum(dout * unit) if v.has("narrow sum of dw") else (dout * unit).sum(0)
        return inverse * (dout * w - projection), dw

    return unit * w, backward


def plain_layer_norm(x, w, b):
    centred = x - row_mean(x)
    return centred / torch.sqrt(row_mean(centred * centred) + EPSILON) * w + b


@family(
    reference=plain_layer_norm,
    draw=lambda: (randn(100, 200) + 0.5, rand(200) + 0.5, randn(200)),
    right=["variance in one pass"],
    wrong=["db misses the last tile", "dx is not centred", "variance over n - 1", "epsilon of 1e-3"],
)
def layer_norm(v, x, w, b):
    mean = row_mean(x)
    if v.has("variance in one pass"):
        variance = row_mean(x * x) - mean * mean
    else:
        variance = x.var(-1, keepdim=True, correction=int(v.has("variance over n - 1")))
    inverse = torch.rsqrt(variance + (1e-3 if v.has("epsilon of 1e-3") else EPSILON))
    unit = (x - mean) * inverse

    def backward(dout):
        dunit = dout * w
        centred = dunit if v.has("dx is not centred") else dunit - row_mean(dunit)
        rows = whole_tiles(len(x)) if v.has("db misses the last tile") else len(x)
        return inverse * (centred - unit * row_mean(dunit * unit)), (dout * unit).sum(0), dout[:rows].sum(0)

    return unit * w + b, backward


@family(
    reference=lambda x: torch.softmax(x, -1),
    draw=lambda: (randn(48, 1000),),
    right=["backward from the stored output"],
    wrong=["padded with zeros", "backward sum one short", "narrow denominator", TRUNCATED],
)
def softmax(v, x):
    top = x.amax(-1, keepdim=True)
    weights = torch.exp(x - top)
    total = v.narrow_sum(weights.T)[:, None] if v.has("narrow denominator") else row_sum(weights)
    out = weights / (total + padding(x.shape[-1]) * torch.exp(-top) * v.has("padded with zeros"))

    def backward(dout):
        p = v.round(out) if v.has("backward from the stored output") else out
        terms = (p * dout)[:, :-1] if v.has("backward sum one short") else p * dout
        return (p * (dout - row_sum(terms)),)

    return out, backward


@family(
    reference=lambda x, labels: -torch.log_softmax(x, -1).gather(-1, labels[:, None])[:, 0],
    draw=lambda: (2 * randn(64, 1003), randint(1003, (64,))),
    right=["split in blocks"],
    wrong=["dout taken for 1", "last tile unread", "small probabilities dropped", "smoothing left in dx"],
)
def cross_entropy(v, x, labels):
    read = x[:, : whole_tiles(x.shape[-1])] if v.has("last tile unread") else x
    if v.has("split in blocks"):
        read = torch.stack([part.logsumexp(-1) for part in x.split(8 * TILE, -1)], -1)
    log_total = read.logsumexp(-1, keepdim=True)
    target = torch.zeros_like(x).scatter(-1, labels[:, None], 1.0)

    def backward(dout):
        p = torch.exp(x - log_total)
        if v.has("small probabilities dropped"):
            p = p * (p > 2**-12)
        smoothing = 1e-3 * v.has("smoothing left in dx")
        dx = p - (1 - smoothing) * target - smoothing / x.shape[-1]
        return dx if v.has("dout taken for 1") else dx * dout[:, None], None

    return (log_total - row_sum(x * target))[:, 0], backward


@family(
    reference=lambda x, w, b: x @ w + b,
    draw=lambda: (randn(72, 1025), randn(1025, 40) / 32, rand(40) + 0.5),
    right=[TF32],
    wrong=["last tile unread", "one column lacks its bias", "narrow accumulator", TRUNCATED],
)
def linear(v, x, w, b):
    depth = whole_tiles(len(w)) if v.has("last tile unread") else len(w)
    if v.has("narrow accumulator"):
        product = v.narrow_sum(map(v.dot, x.split(TILE, 1), w.split(TILE)))
    else:
        product = v.dot(x[:, :depth], w[:depth])
    bias = torch.cat([b[:-1], 0 * b[-1:]]) if v.has("one column lacks its bias") else b
    return product + bias, lambda dout: (v.dot(dout, w.T), v.dot(x.T, dout), dout.sum(0))


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def plain_attention(q, k, values):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return torch.softmax(scores.masked_fill(future(q.shape[-2]), -torch.inf), -1) @ values


@family(
    reference=plain_attention,
    draw=lambda: [randn(4, 70, 40) for _ in range(3)],
    right=[TF32],
    wrong=["dk is not scaled", "last query misses its own key", "one head's dq 1% off", "scale of 0.158"],
)
def attention(v, q, k, values):
    scale = 0.158 if v.has("scale of 0.158") else q.shape[-1] ** -0.5
    hidden = future(q.shape[-2])
    hidden[-1, -1] = v.has("last query misses its own key")
    p = torch.softmax((v.dot(q, k.mT) * scale).masked_fill(hidden, -torch.inf), -1)
    out = v.dot(p, values)

    def backward(dout):
        dscores = p * (v.dot(dout, values.mT) - row_sum(dout * v.round(out)))
        dq = v.dot(dscores, k) * scale
        dq[-1] *= 1.01 if v.has("one head's dq 1% off") else 1
        return dq, v.dot(dscores.mT, q) * (1 if v.has("dk is not scaled") else scale), v.dot(p.mT, dout)

    return out, backward


@family(
    reference=lambda gate, up: torch.nn.functional.silu(gate) * up,
    draw=lambda: (2 * randn(64, 300), randn(64, 300)),
    right=["activation rounded"],
    wrong=["sigmoid taken for a constant", "gate clamped at 7", "exp2 with 1.44", TRUNCATED],
)
def swiglu(v, gate, up):
    if v.has("gate clamped at 7"):
        gate = gate.clamp(max=7)
    sigmoid = 1 / (1 + torch.exp2(-1.44 * gate)) if v.has("exp2 with 1.44") else torch.sigmoid(gate)
    silu = v.round(gate * sigmoid) if v.has("activation rounded") else gate * sigmoid
    slope = sigmoid if v.has("sigmoid taken for a constant") else sigmoid * (1 + gate * (1 - sigmoid))
    return silu * up, lambda dout: (dout * up * slope, dout * silu)


def frequencies(x, dtype):
    half = x.shape[-1] // 2
    return ROPE_BASE ** (-torch.arange(half, dtype=dtype) / half)


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def plain_rope(x):
    angles = torch.arange(x.shape[-2])[:, None] * frequencies(x, torch.float64)
    return rotate(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))


@family(
    reference=plain_rope,
    draw=lambda: (randn(2, 300, 32),),
    right=["tables in the dtype"],
    wrong=["backward turns the same way", "narrow positions", "narrow frequencies", TRUNCATED],
)
def rope(v, x):
    positions, rates = torch.arange(x.shape[-2]), frequencies(x, torch.float64)
    positions = v.round(positions) if v.has("narrow positions") else positions
    angles = positions[:, None] * (v.round(rates).double() if v.has("narrow frequencies") else rates)
    table = v.round if v.has("tables in the dtype") else torch.Tensor.float
    cos, sin = table(angles.cos()), table(angles.sin())
    back = sin if v.has("backward turns the same way") else -sin
    return rotate(x, cos, sin), lambda dout: (rotate(dout, cos, back),)
