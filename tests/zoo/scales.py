"""Very large, very small and very uneven values, and the edges of a domain."""

import numpy as np

from tests.zoo.specimen import (
    FULL,
    NO_FLOAT16,
    Specimen,
    between,
    gaussians,
    logistic,
    probabilities,
    row_sum,
    times,
)


def scaled_case(name, make, forward, backward, dtypes=NO_FLOAT16, error=1e-3, **wrong):
    wrong = {"scaled": times(backward, 1 + error), "zeros": times(backward, 0), **wrong}
    return Specimen(name, make, forward, {"plain": backward}, wrong, dtypes)


def strict_square(x):
    if (x < 0).any() or (x > 1).any():
        raise ValueError("a probability is due")
    return (x * x).sum(1)


def on_both_edges(rng):
    return [np.c_[rng.uniform(0, 1, (4, 6)), np.zeros(4), np.ones(4)]]


def masked(fill):
    return lambda rng: [
        np.where(np.arange(12) < np.arange(1, 9)[:, None], rng.standard_normal((8, 12)), fill)
    ]


def log_probabilities(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(row_sum(np.exp(shifted)))


def residual_error(x, t):
    return np.square(x - t).mean()


log_softmax_grad = lambda g, y, x: g - probabilities(x) * row_sum(g)

SPECIMENS = [
    scaled_case("tiny_inputs", gaussians(50, scale=1e-12), logistic, lambda g, y, x: g * y * (1 - y)),
    scaled_case("tiny_and_steep", between(1e-12, 2e-12, 50), np.sqrt, lambda g, y, x: g / (2 * np.sqrt(x))),
    scaled_case("huge_inputs", gaussians(50, scale=1e7), np.cos, lambda g, y, x: -g * np.sin(x), FULL),
    scaled_case("huge_outputs", gaussians(50), lambda x: 1e30 * x**3, lambda g, y, x: 3e30 * g * x * x),
    scaled_case("tiny_outputs", gaussians(50), lambda x: 1e-25 * x**3, lambda g, y, x: 3e-25 * g * x * x),
    scaled_case("large_offset", gaussians(50), lambda x: 1e8 + np.sin(x), lambda g, y, x: g * np.cos(x)),
    scaled_case(
        "uneven_inputs",
        lambda rng: [1e-6 * rng.standard_normal(8), 1e6 * rng.standard_normal((5, 8))],
        np.add,
        lambda g, y, b, x: (g.sum(0), g),
    ),
    scaled_case(
        "sum_of_logs",
        lambda rng: [10 ** rng.uniform(-14, 3, 200)],
        lambda x: np.log(x).sum(),
        lambda g, y, x: g / x,
        clamped=lambda g, y, x: g / np.maximum(x, 1e-12),
    ),
    scaled_case(
        "uneven_sum",
        lambda rng: [10 ** rng.uniform(-20, 0, 200)],
        np.sum,
        lambda g, y, x: g + 0 * x,
        skips_tiny=lambda g, y, x: g * (x > 1e-15),
    ),
    scaled_case(
        "near_one",
        lambda rng: [1 - 10 ** rng.uniform(-6, -1, 60)],
        np.arctanh,
        lambda g, y, x: g / ((1 - x) * (1 + x)),
        FULL,
    ),
    scaled_case("refuses_outside", on_both_edges, strict_square, lambda g, y, x: 2 * g[:, None] * x),
    scaled_case(
        "root_at_zero",
        lambda rng: [np.r_[rng.uniform(0.1, 2, 30), 0, 0]],
        lambda x: (x * np.sqrt(x)).sum(),
        lambda g, y, x: 1.5 * g * np.sqrt(x),
    ),
    scaled_case("masked_by_1e9", masked(-1e9), log_probabilities, log_softmax_grad),
    scaled_case(
        "masked_by_inf",
        masked(-np.inf),
        log_probabilities,
        log_softmax_grad,
        nan_on_mask=lambda g, y, x: log_softmax_grad(g, y, x) + 0 * x,
    ),
    scaled_case("confident_logits", gaussians((6, 9), scale=40), log_probabilities, log_softmax_grad),
    scaled_case(
        "nearly_fitted",
        lambda rng: [t := rng.standard_normal(300), t + 1e-4 * rng.standard_normal(300)],
        residual_error,
        lambda g, y, x, t: (2 * g * (x - t) / x.size, 2 * g * (t - x) / x.size),
        FULL,
    ),
    scaled_case(
        "long_logsumexp",
        gaussians(200_000),
        lambda x: np.log(np.exp(x).sum()),
        lambda g, y, x: g * np.exp(x) / np.exp(x).sum(),
        FULL,
        1e-5,
        last_left_out=times(lambda g, y, x: g * np.exp(x - y), 0, -1),
    ),
    scaled_case(
        "ripple",
        gaussians(80),
        lambda x: x + 1e-4 * np.sin(3000 * x),
        lambda g, y, x: g * (1 + 0.3 * np.cos(3000 * x)),
        FULL,
        ripple_ignored=lambda g, y, x: g,
    ),
    Specimen(
        "at_a_minimum",
        lambda rng: [np.zeros(12)],
        np.cosh,
        {"plain": lambda g, y, x: g * np.sinh(x)},
        {"from_output": lambda g, y, x: g * y},
    ),
    Specimen(
        "shift_invariant",
        gaussians((6, 9), (6, 1)),
        lambda x, c: probabilities(x + c),
        {
            "summed": lambda g, y, x, c: (d := y * (g - row_sum(g * y)), row_sum(d)),
            "exact_zero": lambda g, y, x, c: (y * (g - row_sum(g * y)), 0 * c),
        },
        {"leaks": lambda g, y, x, c: (y * (g - row_sum(g * y)), 1e-3 * row_sum(g))},
    ),
]
