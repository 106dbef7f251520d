"""PyTorch's attention, norms, losses, convolution and pooling, with plain references, makes and attrs."""

import math

import torch
from torch.nn import functional

REDUCTIONS = {"reduction": ["mean", "sum", "none"]}


def normal(dtype, *shapes):
    return tuple(torch.randn(shape).to(getattr(torch, dtype)).requires_grad_() for shape in shapes)


def attention(q, k, v, is_causal):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future & is_causal, -math.inf).softmax(-1) @ v


def standardised(x, axes):
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + 1e-5).rsqrt()


def group_norm(x, w, b):
    return standardised(x.unflatten(1, (2, len(w) // 2)), (2, 3)).flatten(1, 2) * w[:, None] + b[:, None]


def reduced(losses, reduction):
    return {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction](losses)


def cross_entropy(x, labels, reduction, label_smoothing):
    logs = x - x.logsumexp(1, keepdim=True)
    picked = logs.gather(1, labels[:, None])[:, 0]
    return reduced(-(1 - label_smoothing) * picked - label_smoothing * logs.mean(1), reduction)


def huber(x, y, delta):
    gap = (x - y).abs()
    return torch.where(gap < delta, gap * gap / 2, delta * (gap - delta / 2)).mean()


def windows(x, stride, padding, fill=0.0):
    return functional.pad(x, (padding,) * 4, value=fill).unfold(-2, 3, stride).unfold(-2, 3, stride)


def convolution(x, w, b, stride, padding):
    return torch.einsum("nchwij,ocij->nohw", windows(x, stride, padding), w) + b[:, None, None]


def pair(rows=16, width=32, *, dtype):
    return normal(dtype, (rows, width), (rows, width))


def with_probabilities(rows=16, width=32, *, dtype):
    (x,) = normal(dtype, (rows, width))
    return x, torch.rand(rows, width).to(x.dtype)


def distributions(rows=16, width=32, *, dtype):
    q, p = (x.detach() for x in pair(rows, width, dtype=dtype))
    return q.log_softmax(-1).requires_grad_(), p.softmax(-1)


def images(n=2, c=4, h=8, w=8, *, dtype):
    return normal(dtype, (n, c, h, w))


LAYERS = {
    "scaled_dot_product_attention": (
        functional.scaled_dot_product_attention,
        attention,
        lambda b=2, h=2, t=16, s=16, d=8, *, dtype: normal(dtype, (b, h, t, d), (b, h, s, d), (b, h, s, d)),
        {"is_causal": [False, True]},
    ),
    "layer_norm": (
        lambda x, w, b: functional.layer_norm(x, w.shape[-1:], w, b),
        lambda x, w, b: standardised(x, -1) * w + b,
        lambda rows=16, width=64, *, dtype: normal(dtype, (rows, width), width, width),
        {},
    ),
    "rms_norm": (
        lambda x, w: functional.rms_norm(x, w.shape[-1:], w, 1e-6),
        lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
        lambda rows=16, width=64, *, dtype: normal(dtype, (rows, width), width),
        {},
    ),
    "group_norm": (
        lambda x, w, b: functional.group_norm(x, 2, w, b),
        group_norm,
        lambda n=4, c=4, length=16, *, dtype: normal(dtype, (n, 2 * c, length), 2 * c, 2 * c),
        {},
    ),
    "batch_norm": (
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: standardised(x, (0, 2)) * w[:, None] + b[:, None],
        lambda n=4, c=8, length=16, *, dtype: normal(dtype, (n, c, length), c, c),
        {},
    ),
    "instance_norm": (
        functional.instance_norm,
        lambda x: standardised(x, tuple(range(2, x.ndim))),
        lambda n=4, c=8, length=16, *, dtype: normal(dtype, (n, c, length)),
        {},
    ),
    "cross_entropy": (
        functional.cross_entropy,
        cross_entropy,
        lambda rows=16, width=32, *, dtype: (*normal(dtype, (rows, width)), torch.randint(width, (rows,))),
        REDUCTIONS | {"label_smoothing": [0.0, 0.1]},
    ),
    "mse_loss": (
        functional.mse_loss,
        lambda x, y, reduction: reduced((x - y) ** 2, reduction),
        pair,
        REDUCTIONS,
    ),
    "l1_loss": (
        functional.l1_loss,
        lambda x, y, reduction: reduced((x - y).abs(), reduction),
        pair,
        REDUCTIONS,
    ),
    "huber_loss": (functional.huber_loss, huber, pair, {"delta": [1.0, 0.3]}),
    "binary_cross_entropy_with_logits": (
        functional.binary_cross_entropy_with_logits,
        lambda x, y, reduction: reduced(torch.logaddexp(x, torch.zeros_like(x)) - x * y, reduction),
        with_probabilities,
        REDUCTIONS,
    ),
    "kl_div": (
        lambda q, p: functional.kl_div(q, p, reduction="batchmean"),
        lambda q, p: (torch.xlogy(p, p) - p * q).sum() / len(q),
        distributions,
        {},
    ),
    "conv2d": (
        functional.conv2d,
        convolution,
        lambda n=2, c=4, o=8, h=8, w=8, *, dtype: normal(dtype, (n, c, h, w), (o, c, 3, 3), o),
        {"stride": [1, 2], "padding": [0, 1]},
    ),
    "max_pool2d": (
        lambda x, stride, padding: functional.max_pool2d(x, 3, stride, padding),
        lambda x, stride, padding: windows(x, stride, padding, -math.inf).amax((-2, -1)),
        images,
        {"stride": [2, 1], "padding": [0, 1]},
    ),
    "avg_pool2d": (
        lambda x, stride, padding: functional.avg_pool2d(x, 3, stride, padding),
        lambda x, stride, padding: windows(x, stride, padding).mean((-2, -1)),
        images,
        {"stride": [2, 1], "padding": [0, 1]},
    ),
}
