"""Rounding that hides behind kinks, in a few outputs or at long steps, and faults that it hides."""

import numpy as np

from optest.core.dtypes import BFLOAT16
from tests.zoo.bends import first, log_sum_exp, sure_logits
from tests.zoo.noisy import in_float32, only, single, through, usual
from tests.zoo.specimen import FULL, Specimen, between, gaussians, probabilities, row_mean, row_sum, times


def inverse_rms(x, dtype=None):
    value = row_mean(x * x) ** -0.5
    return value if dtype is None else through(dtype, value)


def unit_grad(g, y, x, dtype=None, projection=1):
    r = inverse_rms(x, dtype)
    return r * (g - projection * x * r * r * row_mean(g * x))


def table_exp(x):
    """A table of sixteenths, and three terms between its entries."""
    start = np.floor(16 * x) / 16
    rest = x - start - 1 / 32
    return np.exp(start + 1 / 32) * (1 + rest * (1 + rest * (1 / 2 + rest / 6)))


def some_zeros(rng):
    return [rng.standard_normal(500) * (np.arange(500) % 100 > 0)]


last_row = -1e4 * (np.arange(6) == 5)[:, None].astype(np.float32)
margin_grad = lambda g, y, x: g * (x > 1)
size_grad = lambda g, y, x: g * np.sign(x) / x.size

SPECIMENS = [
    in_float32(
        "single_margin_sum",
        lambda rng: [rng.integers(-8, 9, 400) / 4],
        lambda x: np.maximum(x - 1, 0).sum(),
        margin_grad,
        0.05,
    ),
    in_float32(
        "single_size",
        gaussians(3000),
        lambda x: np.abs(x).mean(),
        size_grad,
        0.05,
        block=times(size_grad, 0, slice(1700, 1704)),
    ),
    in_float32(
        "single_masked_row",
        gaussians((6, 12)),
        lambda x: probabilities(x + last_row),
        lambda g, y, x: y * (g - row_sum(g * y)),
    ),
    in_float32(
        "single_pole",
        lambda rng: [1 - 10 ** rng.uniform(-5, -1, 50)],
        np.arctanh,
        lambda g, y, x: g / ((1 - x) * (1 + x)),
        dtypes=("float32",),
    ),
    in_float32(
        "single_slopes",
        some_zeros,
        lambda x: np.maximum(x, x / 4),
        lambda g, y, x: g * np.where(x > 0, 1, 0.25),
        both_at_zero=lambda g, y, x: g * ((x >= 0) + (x <= 0) / 4),
    ),
    Specimen(
        "single_sure_backward",
        lambda rng: [sure_logits(rng)[0] - 7 * first],
        usual(lambda x: log_sum_exp(x) - x[:, :1]),
        {"plain": single(lambda g, y, x: g * (probabilities(x) - first))},
        {"doubled": single(lambda g, y, x: 2 * g * (probabilities(x) - first))},
        ("float32", "bfloat16"),
        raw=True,
    ),
    Specimen(
        "stored_statistic",
        gaussians((8, 48)),
        lambda x: x * inverse_rms(x, BFLOAT16),
        {"plain": lambda g, y, x: unit_grad(g, y, x, BFLOAT16)},
        {"doubled": lambda g, y, x: 2 * unit_grad(g, y, x, BFLOAT16)},
        ("bfloat16",),
    ),
    Specimen(
        "bfloat16_norm",
        gaussians((16, 48)),
        only(BFLOAT16, lambda x: x * inverse_rms(x)),
        {"plain": only(BFLOAT16, unit_grad)},
        {"no_projection": only(BFLOAT16, lambda g, y, x: unit_grad(g, y, x, projection=0))},
        ("bfloat16",),
        raw=True,
    ),
    Specimen(
        "table_exp",
        between(-4, 2, 200),
        table_exp,
        {"exact": lambda g, y, x: g * np.exp(x)},
        {"scaled": lambda g, y, x: 1.001 * g * np.exp(x)},
        (FULL[1], "float16"),
    ),
]
