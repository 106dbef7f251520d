"""Dense kinks, steep bends and saturation: exact kernels that are easily taken for rounded ones."""

import numpy as np

from tests.zoo.kinks import sort_grad
from tests.zoo.noisy import gelu_grad, short_erf
from tests.zoo.specimen import (
    FULL,
    HALF,
    NO_FLOAT16,
    Specimen,
    gaussians,
    probabilities,
    row_mean,
    row_sum,
    times,
)


def case(name, make, forward, backward, dtypes, **wrong):
    return Specimen(
        name, make, forward, {"plain": backward}, {"scaled": times(backward, 1.001), **wrong}, dtypes
    )


def gated_sum(x, w):
    return np.abs(x @ w).sum(1)


def gated_sum_grad(g, y, x, w):
    inner = g[:, None] * np.sign(x @ w)
    return inner @ w.T, x.T @ inner


def centred_rms(x):
    return np.sqrt(x.var(-1, keepdims=True) + 1e-6)


def flat_norm_grad(g, y, x):
    return (g - row_mean(g) - y * row_mean(g * y)) / centred_rms(x)


def spectrum_grad(g, y, x):
    vectors = np.linalg.eigh(x + x.T)[1]
    return 2 * (vectors * g) @ vectors.T


def triple_eigenvalue(rng):
    basis = np.linalg.qr(rng.standard_normal((4, 4)))[0]
    return [(basis * [0.5, 0.5, 0.5, 2]) @ basis.T]


def sure_logits(rng):
    return [rng.standard_normal((12, 8)) + 19 * (np.arange(8) == 0)]


def log_sum_exp(x):
    top = x.max(-1, keepdims=True)
    return top + np.log(row_sum(np.exp(x - top)))


def wave(x):
    return np.sin(np.arange(len(x), dtype=x.dtype) * x.dtype.type(0.7))


def ordinary_element(rng):
    x = 1.5 * rng.standard_normal(200_000)
    x[777] = 0.2
    return [x]


level_grad = lambda g, y, x: g * np.sign(x - 0.5) / x.size
first = np.arange(8) == 0

SPECIMENS = [
    case(
        "few_levels",
        lambda rng: [rng.integers(0, 32, 20_000) / 32],
        lambda x: np.abs(x - 0.5).mean(),
        level_grad,
        NO_FLOAT16,
        tail=times(level_grad, 0, slice(-100, None)),
    ),
    case("many_gates", gaussians((64, 32), (32, 400)), gated_sum, gated_sum_grad, HALF),
    case("long_sort", gaussians((1, 3000)), np.sort, sort_grad, (*FULL, "float16")),
    case(
        "flat_rows",
        lambda rng: [np.full((3, 24), 5.0)],
        lambda x: (x - row_mean(x)) / centred_rms(x),
        flat_norm_grad,
        NO_FLOAT16,
    ),
    case(
        "near_singular",
        gaussians((48, 48)),
        lambda x: np.linalg.slogdet(x)[1],
        lambda g, y, x: g * np.linalg.inv(x).T,
        HALF,
    ),
    case("equal_eigenvalues", triple_eigenvalue, lambda x: np.linalg.eigvalsh(x + x.T), spectrum_grad, FULL),
    case(
        "arcsine_ends",
        lambda rng: [1 - 10 ** rng.uniform(-6, -1, 80)],
        np.arcsin,
        lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),
        FULL,
        padded=lambda g, y, x: g / np.sqrt((1 - x) * (1 + x) + 1e-8),
    ),
    Specimen(
        "sure_entropy",
        sure_logits,
        lambda x: log_sum_exp(x) - x[:, :1],
        {
            "plain": lambda g, y, x: g * (probabilities(x) - first),
            "saved": lambda g, y, x: g * (np.exp(x - log_sum_exp(x)) - first),
        },
        {"zeros": lambda g, y, x: 0 * x},
        FULL,
    ),
    case("own_table", gaussians(3000), lambda x: x * wave(x), lambda g, y, x: g * wave(x), ("float32",)),
    case(
        "short_forward",
        gaussians(400, scale=2),
        lambda x: x * (1 + short_erf(x / 2**0.5).astype(x.dtype)) / 2,
        gelu_grad,
        ("float32", "float16"),
    ),
    case(
        "heavy_tail",
        ordinary_element,
        log_sum_exp,
        lambda g, y, x: g * np.exp(x - y),
        FULL,
        one=times(lambda g, y, x: g * np.exp(x - y), 1.01, 777),
    ),
    case(
        "below_last_bit",
        lambda rng: [10 ** rng.uniform(-25, 0, 60)],
        lambda x: np.sqrt(1 + x) - 1,
        lambda g, y, x: g / (2 * y + 2),
        FULL,
        masked_by_output=lambda g, y, x: g / (2 * y + 2) * (y > 0),
    ),
]
