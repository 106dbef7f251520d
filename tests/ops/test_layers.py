"""Losses, norms, convolution, pooling and attention, against their definitions one element at a time."""

import math
import statistics

import numpy as np

from optest.ops.dropout import dropout
from tests.ops.table import Case, Random, build, positive, replaced, table_test


def log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def cross_entropy(logits, label, *, soft_label, use_softmax, ignore_index, axis):
    log_p = log_softmax(logits, axis) if use_softmax else np.log(logits)

    def loss(at):
        line = replaced(at, axis, slice(None))
        if soft_label:
            return -np.dot(label[line], log_p[line])
        return 0 if label[at] == ignore_index else -log_p[line][int(label[at])]

    return np.exp(log_p) if use_softmax else logits, build(replaced(logits.shape, axis, 1), loss)


def binary_cross_entropy(x, label, weight, *, normalize, ignore_index):
    positive_weight = label if weight is None else label + weight - 1
    loss = positive_weight * np.logaddexp(0, -x) + (1 - label) * np.logaddexp(0, x)
    counted = label != ignore_index
    return loss * counted / (counted.sum() if normalize else 1)


def huber(x, y, *, delta):
    size = abs(y - x)
    return np.where(size <= delta, size**2 / 2, delta * size - delta**2 / 2), y - x


def moments(rows):
    """The mean and the variance of each row, from exact fractions."""
    return (np.array([f(row) for row in rows.tolist()]) for f in (statistics.mean, statistics.pvariance))


def affine(z, scale, bias):
    return z * (1 if scale is None else scale) + (0 if bias is None else bias)


def layer_norm(x, scale, bias, *, epsilon, begin_norm_axis):
    lead = x.shape[:begin_norm_axis]
    rows = x.reshape(math.prod(lead), -1)
    mean, variance = moments(rows)
    y = affine((rows - mean[:, None]) / np.sqrt(variance[:, None] + epsilon), scale, bias)
    return y.reshape(x.shape), mean.reshape(lead), variance.reshape(lead)


def group_norm(x, scale, bias, *, epsilon, groups, data_layout):
    axis = 1 if data_layout == "NCHW" else -1
    x = np.moveaxis(x, axis, 1)
    z, mean, variance = layer_norm(
        x.reshape(len(x), groups, -1), None, None, epsilon=epsilon, begin_norm_axis=2
    )
    return np.moveaxis(affine(np.moveaxis(z.reshape(x.shape), 1, -1), scale, bias), -1, axis), mean, variance


def batch_norm(x, scale, bias, old_mean, old_variance, tensor, **attrs):
    axis = 1 if attrs["data_layout"] == "NCHW" else -1
    x, keep = np.moveaxis(x, axis, -1), attrs["momentum"] if tensor is None else tensor.item()
    mean, variance = moments(x.reshape(-1, x.shape[-1]).T)
    if attrs["use_global_stats"] or attrs["is_test"] > attrs["trainable_statistics"]:
        mean, variance = old_mean, old_variance
    inverse = (variance + attrs["epsilon"]) ** -0.5
    y = np.moveaxis(affine((x - mean) * inverse, scale, bias), -1, axis)
    return y, old_mean * keep + mean * (1 - keep), old_variance * keep + variance * (1 - keep), mean, inverse


def rms_norm(x, scale, *, epsilon, normalized_shape):
    lead = x.shape[: -max(len(normalized_shape), 1)]
    inverse = build(lead, lambda at: (math.hypot(*x[at].flat) ** 2 / x[at].size + epsilon) ** -0.5)
    return affine(build(x.shape, lambda at: x[at] * inverse[at[: len(lead)]]), scale, None), inverse


def nchw(reference):
    def in_any_layout(x, *others, data_format, **attrs):
        if data_format == "NCHW":
            return reference(x, *others, **attrs)
        return reference(x.transpose(0, 3, 1, 2), *others, **attrs).transpose(0, 2, 3, 1)

    return in_any_layout


def margins(size, k, axis, *, strides, paddings, padding_algorithm, **_):
    if padding_algorithm == "SAME":
        need = max((math.ceil(size / strides[axis]) - 1) * strides[axis] + k - size, 0)
        return math.floor(need / 2), math.ceil(need / 2)
    if padding_algorithm == "VALID":
        return 0, 0
    return (paddings[axis],) * 2 if len(paddings) == 2 else paddings[2 * axis : 2 * axis + 2]


@nchw
def conv2d(x, weight, *, dilations, groups, **attrs):
    gaps, (sh, sw) = (1, 1) if attrs["padding_algorithm"] == "SAME" else dilations, attrs["strides"]
    pads = [margins(x.shape[2 + i], weight.shape[2 + i], i, **attrs) for i in (0, 1)]
    x = np.pad(x, [(0, 0), (0, 0), *pads])
    kh, kw = ((weight.shape[2 + i] - 1) * gaps[i] + 1 for i in (0, 1))

    def element(at):
        n, channel, i, j = at
        group = np.split(x[n], groups)[channel * groups // len(weight)]
        return (
            group[:, i * sh : i * sh + kh : gaps[0], j * sw : j * sw + kw : gaps[1]] * weight[channel]
        ).sum()

    return build((len(x), len(weight), (x.shape[2] - kh) // sh + 1, (x.shape[3] - kw) // sw + 1), element)


@nchw
def pool2d(x, *, ksize, pooling_type, exclusive, ceil_mode, adaptive, global_pooling, **attrs):
    def spans(axis):
        size, k, stride = x.shape[2 + axis], ksize[axis], attrs["strides"][axis]
        if global_pooling:
            return [(0, size)]
        if adaptive:
            return [(math.floor(i * size / k), math.ceil((i + 1) * size / k)) for i in range(k)]
        before, after = margins(size, k, axis, **attrs)
        count = (math.ceil if ceil_mode else math.floor)((size + before + after - k) / stride) + 1
        return [(i * stride - before, min(i * stride - before + k, size + before)) for i in range(count)]

    def element(at):
        (top, bottom), (left, right) = rows[at[2]], columns[at[3]]
        window = x[at[:2]][max(top, 0) : bottom, max(left, 0) : right]
        cells = window.size if exclusive else (bottom - top) * (right - left)
        return window.max() if pooling_type == "max" else window.sum() / cells

    rows, columns = spans(0), spans(1)
    return build((*x.shape[:2], len(rows), len(columns)), element)


def attention(q, k, v, mask, *, is_causal, scale):
    scale, shape = scale or q.shape[-1] ** -0.5, (*q.shape[:-1], k.shape[-2])
    bias = 0.0 if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias, result = np.broadcast_to(bias, shape), np.zeros((*q.shape[:-1], v.shape[-1]))
    for n, head, i in np.ndindex(q.shape[:-1]):
        shared = n, head * k.shape[1] // q.shape[1]
        seen = [j for j in range(shape[-1]) if bias[n, head, i, j] > -np.inf and (j <= i or not is_causal)]
        if seen:
            scores = np.array(
                [scale * np.dot(q[n, head, i], k[shared][j]) + bias[n, head, i, j] for j in seen]
            )
            result[n, head, i] = np.exp(log_softmax(scores, 0)) @ v[shared][seen]
    return result


def rope(x, cos, sin, positions, *, base, interleaved):
    size = x.shape[-1]
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2])
        if interleaved
        else (np.s_[..., : size // 2], np.s_[..., size // 2 :])
    )
    if cos is None:
        places = np.arange(x.shape[-2]) if positions is None else positions
        turns = np.exp(1j * np.multiply.outer(places, [base ** (-2 * i / size) for i in range(size // 2)]))
        turns = turns, turns
    else:
        table = (cos + 1j * sin)[... if positions is None else positions]
        turns = (table[first], table[second]) if cos.shape[-1] == size else (table, table)
    result, pairs = np.empty_like(x), x[first] + 1j * x[second]
    result[first], result[second] = (pairs * turns[0]).real, (pairs * turns[1]).imag
    return result


def dropped(x, tensor, *, dropout_prob, is_test, dropout_implementation, seed):
    upscales = dropout_implementation == "upscale_in_train"
    if is_test:
        return x if upscales else x * (1 - dropout_prob), np.ones(x.shape)
    mask = dropout(
        np.ones(x.shape), dropout_prob=dropout_prob, seed=seed if tensor is None else tensor.item()
    )[1]
    return x * mask / (1 - dropout_prob * upscales), mask


REFERENCES = {
    "softmax_with_cross_entropy": cross_entropy,
    "onehot_cross_entropy": lambda x, label: np.array(
        [-np.log(row[int(i)]) for row, i in zip(x, label, strict=True)]
    ),
    "sigmoid_cross_entropy_with_logits": binary_cross_entropy,
    "huber_loss": huber,
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "batch_norm": batch_norm,
    "rms_norm": rms_norm,
    "conv2d": conv2d,
    "pool2d": pool2d,
    "scaled_dot_product_attention": attention,
    "rope": rope,
    "dropout": dropped,
}

CE, BCE, SDPA = (
    "softmax_with_cross_entropy",
    "sigmoid_cross_entropy_with_logits",
    "scaled_dot_product_attention",
)
HARD = np.array([[[0, 3]], [[2, -100]], [[1, 1]]])
SINGLE = lambda *shape: Random(shape, dtype="float32")
AFFINE = {"Scale": (4,), "Bias": (4,)}
RUNNING = {**AFFINE, "Mean": (4,), "Variance": positive(4)}
IMAGE, LAST = {"X": (2, 2, 7, 6)}, {"data_format": "NHWC"}
QKV = {"Q": (2, 4, 3, 4), "K": (2, 2, 5, 4), "V": (2, 2, 5, 3)}
VISIBLE = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
WHERE = np.array([[[4, 0, 4]], [[1, 2, 3]]])
UPSCALE = {"dropout_implementation": "upscale_in_train"}
POOLS = {
    "": {"ksize": [3, 2], "strides": [2, 1], "paddings": [1, 1]},
    "ceil": {"ksize": [2, 3], "strides": [2, 2], "ceil_mode": True, "exclusive": False},
    "inclusive": {"ksize": [3, 3], "strides": [2, 2], "paddings": [1, 1], "exclusive": False},
    "uneven": {"ksize": [3, 3], "strides": [1, 2], "paddings": [2, 0, 0, 1], "exclusive": False},
    "same": {"ksize": [2, 4], "strides": [3, 1], "padding_algorithm": "SAME"},
    "valid": {"ksize": [2, 2], "paddings": [1, 1], "padding_algorithm": "VALID", **LAST},
    "global": {"ksize": [1, 1], "paddings": [1, 1], "global_pooling": True},
    "adaptive": {"ksize": [3, 4], "adaptive": True},
}

CASES = [
    Case(CE, "", {"Logits": (3, 4, 2), "Label": HARD}, {"axis": 1}),
    Case(
        CE, "float_labels", {"Logits": (3, 4), "Label": np.array([[0.0], [3.0], [2.0]])}, {"ignore_index": 3}
    ),
    Case(CE, "soft", {"Logits": (3, 4), "Label": Random((3, 4), 0, 1)}, {"soft_label": True}),
    Case(
        CE, "probabilities", {"Logits": positive(3, 4, 2), "Label": HARD}, {"axis": -2, "use_softmax": False}
    ),
    Case(
        CE,
        "soft_probabilities",
        {"Logits": positive(3, 4), "Label": positive(3, 4)},
        {"soft_label": True, "use_softmax": False},
    ),
    Case("onehot_cross_entropy", "", {"X": positive(4, 5), "label": np.array([4.0, 0.0, 2.0, 2.0])}),
    Case(BCE, "", {"X": (4, 5), "Label": Random((4, 5), 0, 1)}),
    Case(
        BCE,
        "weighted",
        {"X": (2, 3), "Label": np.array([[0.0, 1, -1], [1, -1, 0]]), "pos_weight": positive(3)},
        {"normalize": True, "ignore_index": -1},
    ),
    Case("huber_loss", "", {"X": (4, 5), "Y": (4, 5)}, {"delta": 1.2}),
    Case("huber_loss", "broadcast", {"X": (4, 1), "Y": (5,)}, {"delta": 0.5}),
    Case("layer_norm", "", {"X": (3, 2, 4), "Scale": (8,), "Bias": (8,)}),
    Case("layer_norm", "bare", {"X": (3, 2, 5)}, {"begin_norm_axis": 2, "epsilon": 0.1}),
    Case(
        "layer_norm",
        "mixed",
        {"X": (3, 6), "Scale": SINGLE(6), "Bias": SINGLE(6)},
        dtypes=("float16", "bfloat16"),
    ),
    Case("group_norm", "", {"X": (2, 4, 3, 2), **AFFINE}, {"groups": 2}),
    Case(
        "group_norm",
        "channels_last",
        {"X": (2, 3, 2, 4), "Bias": (4,)},
        {"groups": 2, "data_layout": "NHWC", "epsilon": 0.1},
    ),
    Case("batch_norm", "", {"X": (2, 4, 3, 2), **RUNNING}),
    Case("batch_norm", "inference", {"X": (2, 4, 3), **RUNNING}, {"is_test": True, "epsilon": 0.1}),
    Case(
        "batch_norm", "frozen", {"X": (2, 3, 4), **RUNNING}, {"use_global_stats": True, "data_layout": "NHWC"}
    ),
    Case(
        "batch_norm",
        "trainable",
        {
            "X": (6, 4),
            "Mean": SINGLE(4),
            "Variance": Random((4,), 1, 2, "float32"),
            "MomentumTensor": np.array([0.75], np.float32),
        },
        {"is_test": True, "trainable_statistics": True},
        ("float32", "float16"),
        also=("MomentumTensor",),
    ),
    Case("rms_norm", "", {"x": (2, 3, 6), "scale": (6,)}),
    Case("rms_norm", "two_axes", {"x": (2, 3, 4)}, {"normalized_shape": [3, 4], "epsilon": 0.1}),
    Case(
        "conv2d",
        "",
        {"Input": (2, 4, 5, 6), "Filter": (6, 2, 3, 2)},
        {"groups": 2, "strides": [2, 1], "paddings": [1, 2]},
    ),
    Case(
        "conv2d",
        "dilated",
        {"Input": (1, 6, 5, 2), "Filter": (3, 2, 2, 3)},
        {"dilations": [3, 2], "paddings": [0, 1, 2, 0], **LAST},
    ),
    Case(
        "conv2d",
        "same",
        {"Input": (1, 2, 5, 6), "Filter": (2, 1, 2, 3)},
        {"groups": 2, "strides": [2, 2], "dilations": [2, 2], "padding_algorithm": "SAME"},
    ),
    Case(
        "conv2d",
        "valid",
        {"Input": (1, 2, 5, 6), "Filter": (2, 2, 2, 3)},
        {"strides": [2, 2], "paddings": [1, 1], "padding_algorithm": "VALID"},
    ),
    *(
        Case("pool2d", f"{kind}_{label}".strip("_"), IMAGE, {"pooling_type": kind, **attrs})
        for label, attrs in POOLS.items()
        for kind in ("max", "avg")
    ),
    Case(SDPA, "", QKV),
    Case(SDPA, "causal", QKV, {"is_causal": True, "scale": 0.3}),
    Case(SDPA, "bool_mask", {**QKV, "Mask": VISIBLE}),
    Case(SDPA, "additive_mask", {**QKV, "K": (2, 1, 5, 4), "V": (2, 1, 5, 3), "Mask": (4, 1, 5)}),
    Case(
        SDPA,
        "infinite_mask",
        {**QKV, "Mask": np.where(VISIBLE, 0, -np.inf).astype(np.float32)},
        dtypes=("float32",),
    ),
    Case("rope", "", {"X": (2, 2, 3, 6)}),
    Case(
        "rope",
        "positions",
        {"X": (2, 2, 3, 6), "Positions": WHERE * 1000},
        {"interleaved": True, "base": 500.0},
    ),
    Case("rope", "angles", {"X": (2, 3, 6), "Cos": (3, 6), "Sin": (3, 6)}),
    Case(
        "rope",
        "tables",
        {"X": (2, 2, 3, 6), "Cos": (5, 3), "Sin": (5, 3), "Positions": WHERE},
        {"interleaved": True},
    ),
    Case("dropout", "", {"X": (6, 7)}, {"dropout_prob": 0.3, "seed": 5, **UPSCALE}),
    Case("dropout", "seed_tensor", {"X": (6, 7), "Seed": np.array([-9], np.int32)}),
    Case("dropout", "inference", {"X": (6, 7)}, {"dropout_prob": 0.3, "is_test": True}),
    Case("dropout", "upscaled_inference", {"X": (6, 7)}, {"is_test": True, **UPSCALE}),
]

TestTable = table_test(__name__, CASES, REFERENCES)
