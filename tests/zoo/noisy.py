"""Kernels that keep to a narrow precision whatever they are given, or that approximate."""

import math

import numpy as np

from optest.core.dtypes import BFLOAT16
from tests.zoo.kinks import coarse, network, network_grad
from tests.zoo.specimen import (
    ALL,
    HALF,
    Specimen,
    between,
    gaussians,
    logistic,
    probabilities,
    row_mean,
    row_sum,
    times,
    working_in,
)

single, usual = working_in(np.float32), working_in(None)
NARROW = ALL[1:]


def in_float32(name, make, forward, backward, error=0.01, dtypes=("float32", "bfloat16"), **wrong):
    wrong = {"scaled": times(backward, 1 + error), "zeros": times(backward, 0), **wrong}
    wrong = {label: single(kernel) for label, kernel in wrong.items()}
    return Specimen(name, make, single(forward), {"plain": single(backward)}, wrong, dtypes, raw=True)


def only(dtype, kernel):
    def run(*arrays):
        if arrays[-1].dtype != dtype:
            raise TypeError(f"only {dtype} is compiled")
        return single(kernel)(*arrays)

    return run


def mean_entropy(x, label):
    return -np.log(probabilities(x)[np.arange(len(x)), label]).mean()


def mean_entropy_grad(g, y, x, label):
    return g / len(x) * (probabilities(x) - (np.arange(x.shape[1]) == label[:, None])), None


def whiten(x):
    return (x - row_mean(x)) / x.std(-1, keepdims=True)


def whiten_grad(g, y, x, std=None):
    std = x.std(-1, keepdims=True) if std is None else std
    z = (x - row_mean(x)) / std
    return (g - row_mean(g) - z * row_mean(g * z)) / std


def short_erf(x):
    """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    return np.sign(x) * (1 - series * np.exp(-x * x))


def exact_erf(x):
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def gelu_grad(g, y, x, erf=exact_erf):
    return g * ((1 + erf(x / 2**0.5)) / 2 + x * np.exp(-x * x / 2) / (2 * math.pi) ** 0.5)


def through(dtype, x):
    return x.astype(dtype).astype(x.dtype)


def kepler(x):
    angle = x
    while abs(step := x + 0.5 * np.sin(angle) - angle).max() > 1e-12:
        angle = angle + step
    return angle


def noise_added(x):
    return np.tanh(x + np.random.standard_normal(x.shape).astype(x.dtype))


tanh_grad = lambda g, y, x: g * (1 - y * y)
mean_grad = lambda g, y, x: g / x.size + 0 * x
product_grad = lambda g, y, a, b: (g @ b.T, a.T @ g)

SPECIMENS = [
    in_float32(
        "single_tanh",
        between(-9, 9, 120),
        np.tanh,
        tanh_grad,
        1e-3,
        ALL,
        one_off=times(lambda g, y, x: g / np.cosh(x) ** 2, 1.2, slice(0, 120, 9)),
    ),
    in_float32("single_product", gaussians((20, 300), (300, 24)), np.matmul, product_grad, 1e-3),
    in_float32("single_mean", between(0, 1, 100_000), np.mean, mean_grad),
    in_float32(
        "single_large",
        gaussians(100_000),
        np.sin,
        lambda g, y, x: g * np.cos(x),
        1e-3,
        ("float32",),
        tail=times(lambda g, y, x: g * np.cos(x), 0, slice(-5, None)),
    ),
    in_float32(
        "single_loss",
        lambda rng: [rng.normal(0, 3, (16, 500)), np.arange(16)],
        mean_entropy,
        mean_entropy_grad,
    ),
    in_float32("single_offset", gaussians((4, 40), shift=100), whiten, whiten_grad, 0.02, ("float32",)),
    in_float32(
        "single_tiny", gaussians(40, scale=1e-9), lambda x: np.log(1 + x), lambda g, y, x: g / (1 + x)
    ),
    in_float32(
        "single_relu", coarse(90), lambda x: np.maximum(x, 0) * x, lambda g, y, x: 2 * g * x * (x > 0)
    ),
    in_float32(
        "single_max",
        coarse((12, 6)),
        lambda x: np.exp(x).max(1),
        lambda g, y, x: (g * y)[:, None] * (np.arange(6) == x.argmax(1)[:, None]),
        0.05,
    ),
    in_float32("single_network", gaussians((30, 8), (8, 40), 40), network, network_grad, 0.05),
    in_float32(
        "single_gelu_tail",
        between(-8, 3, 120),
        lambda x: x * (1 + exact_erf(x / 2**0.5)) / 2,
        gelu_grad,
    ),
    Specimen(
        "residual_around_single",
        gaussians(70),
        usual(lambda x: x + single(np.sin)(x)),
        {"plain": usual(lambda g, y, x: g * (1 + np.cos(x)))},
        {"branch_forgotten": usual(lambda g, y, x: g)},
        raw=True,
    ),
    Specimen(
        "single_backward_only",
        between(-25, 10, 120),
        usual(lambda x: np.logaddexp(0, x)),
        {"cancelling": single(lambda g, y, x: g * (1 - np.exp(-y)))},
        {
            "off_by_1e_4": single(lambda g, y, x: g * logistic(x) * 1.0001),
            "through_float16": (single(lambda g, y, x: through(np.float16, g * logistic(x))), ALL[:2]),
        },
        raw=True,
    ),
    Specimen(
        "half_inside",
        gaussians((10, 16), (16, 12)),
        usual(lambda a, b: through(BFLOAT16, a) @ through(BFLOAT16, b)),
        {"plain": usual(lambda g, y, a, b: product_grad(*(through(BFLOAT16, v) for v in (g, y, a, b))))},
        {"off_by_a_third": usual(times(product_grad, 1.33))},
        ("float32", "bfloat16"),
        raw=True,
    ),
    Specimen(
        "half_saved",
        gaussians((6, 20)),
        usual(probabilities),
        {"plain": usual(lambda g, y, x: (p := through(BFLOAT16, y)) * (g - row_sum(g * p)))},
        dtypes=("bfloat16",),
        raw=True,
    ),
    *(
        Specimen(
            f"only_{dtype}",
            gaussians((8, 16)),
            only(dtype, np.tanh),
            {"plain": only(dtype, tanh_grad)},
            {"scaled": only(dtype, times(tanh_grad, factor))},
            (dtype,),
            raw=True,
        )
        for dtype, factor in (("float32", 1.001), ("float16", 1.05), ("bfloat16", 1.2))
    ),
    Specimen(
        "approximate_erf",
        gaussians(200, scale=2.5),
        lambda x: x * (1 + exact_erf(x / 2**0.5)) / 2,
        {"in_backward": lambda *a: gelu_grad(*a, erf=short_erf)},
        {"sigmoid_form": lambda g, y, x: g * (s := logistic(1.702 * x)) * (1 + 1.702 * x * (1 - s))},
        NARROW,
    ),
    Specimen(
        "approximate_forward",
        gaussians(200, scale=2.5),
        lambda x: x * (1 + short_erf(x / 2**0.5)) / 2,
        {"exact_backward": gelu_grad},
        dtypes=NARROW,
    ),
    Specimen(
        "fixed_point",
        gaussians(30),
        working_in(np.float64)(kepler),
        {"implicit": usual(lambda g, y, x: g / (1 - 0.5 * np.cos(y)))},
        {"one_iteration": usual(lambda g, y, x: g * (1 + 0.5 * np.cos(y)))},
        raw=True,
    ),
    Specimen(
        "global_noise", gaussians(60), noise_added, {"plain": tanh_grad}, {"scaled": times(tanh_grad, 1.001)}
    ),
    Specimen(
        "shifted_rows",
        gaussians((4, 64), shift=3000),
        whiten,
        {"two_pass": whiten_grad},
        {
            "one_pass": (
                lambda g, y, x: whiten_grad(g, y, x, np.sqrt(row_mean(x * x) - row_mean(x) ** 2)),
                ALL[1:2],
            )
        },
        ALL[:2],
    ),
    Specimen(
        "sixteen_bit_sums",
        gaussians((6000, 3), 3),
        usual(np.multiply),
        {"widened": usual(lambda g, y, x, s: (g * s, (g * x).sum(0)))},
        {
            "narrow_sum": (
                lambda g, y, x, s: (g * s, (g * (x + 2)).cumsum(0)[-1] - 2 * usual(lambda v: v.sum(0))(g)),
                HALF,
            )
        },
        raw=True,
    ),
    Specimen(
        "sixteen_bit_overflow",
        between(200, 400, (5, 8)),
        usual(lambda x: np.sqrt(row_sum(x * x))),
        {"widened": usual(lambda g, y, x: g * x / np.sqrt(row_sum(x * x)))},
        {"squares_overflow": (lambda g, y, x: g * x / np.sqrt(row_sum(x * x)), ("float16",))},
        raw=True,
    ),
    Specimen(
        "sixteen_bit_path",
        gaussians((12, 30)),
        np.tanh,
        {"narrow_throughout": lambda g, y, x: g * (x.dtype.type(1) - y * y)},
        {
            "off_by_5_percent": (
                lambda g, y, x: times(usual(tanh_grad), 1.05 if x.itemsize == 2 else 1)(g, y, x),
                HALF,
            )
        },
        raw=True,
    ),
]
