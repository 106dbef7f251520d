"""Kinks, ties and jumps, where several gradients are right."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.zoo.specimen import FULL, Specimen, gaussians, row_sum, times


def coarse(*shapes):
    return lambda rng: [rng.integers(-3, 4, shape) / 2 for shape in shapes]


def windows(x):
    return sliding_window_view(x, 4, axis=1)[:, ::2]


def pool_grad(g, y, x, tie="share"):
    top = windows(x) == windows(x).max(-1, keepdims=True)
    weights = {
        "share": top / row_sum(top),
        "last": top & (top[..., ::-1].cumsum(-1)[..., ::-1] == 1),
        "all": top,
        "negated": top * np.where(row_sum(top) > 1, -1, 1),
    }[tie]
    grad = np.zeros_like(x)
    for offset in range(4):
        grad[:, offset : offset + 2 * g.shape[1] : 2] += g * weights[..., offset]
    return grad


def sort_grad(g, y, x, order=None):
    grad = np.zeros_like(x)
    np.put_along_axis(grad, np.argsort(x if order is None else order, 1, kind="stable"), g, 1)
    return grad


def network(x, w, v):
    return (np.maximum(x @ w, 0) @ v).mean()


def network_grad(g, y, x, w, v, gate=np.greater):
    hidden = g / len(x) * v * gate(x @ w, 0)
    return hidden @ w.T, x.T @ hidden, g * np.maximum(x @ w, 0).mean(0)


def padded_batch(rng):
    x = rng.standard_normal((12, 6))
    x[8:] = 0
    return [x, rng.standard_normal((6, 16)), rng.standard_normal(16)]


def with_zero_row(rng):
    return [rng.standard_normal((5, 4)) * (np.arange(5) != 2)[:, None]]


def length_grad(g, y, x):
    return g[:, None] * x / np.where(y == 0, 1, y)[:, None]


hinge_grad = lambda g, y, x: -g * (x < 1) / x.size

SPECIMENS = [
    Specimen(
        "clamp",
        coarse((8, 9)),
        lambda x: x.clip(-1, 0.5),
        {
            "open": lambda g, y, x: g * ((x > -1) & (x < 0.5)),
            "closed": lambda g, y, x: g * (x == y),
        },
        {
            "no_upper_bound": lambda g, y, x: g * (x > -1),
            "too_steep_on_bound": lambda g, y, x: g * (x == y) * np.where(x == 0.5, 1.3, 1),
            "negative_on_one_bound": times(lambda g, y, x: g * (x == y), -1, slice(0, 72, 2)),
        },
    ),
    Specimen(
        "larger_of_two",
        coarse(40, 40),
        np.maximum,
        {
            "first": lambda g, y, a, b: (g * (a >= b), g * (a < b)),
            "halves": lambda g, y, a, b: (g * (np.sign(a - b) + 1) / 2, g * (np.sign(b - a) + 1) / 2),
        },
        {"swapped": lambda g, y, a, b: (g * (a < b), g * (a >= b))},
    ),
    Specimen(
        "overlapping_pool",
        coarse((30, 22)),
        lambda x: windows(x).max(-1),
        {tie: lambda *a, tie=tie: pool_grad(*a, tie=tie) for tie in ("share", "last", "all")},
        {"negated_on_ties": lambda *a: pool_grad(*a, tie="negated"), "off_by_1e_3": times(pool_grad, 1.001)},
    ),
    Specimen(
        "all_tied",
        lambda rng: [np.ones(500)],
        np.min,
        {
            "shared": lambda g, y, x: g * (x == y) / (x == y).sum(),
            "one": lambda g, y, x: g * (np.arange(500) == (321 if x[321] == y else x.argmin())),
        },
        {"doubled": lambda g, y, x: 2 * g * (np.arange(500) == x.argmin())},
    ),
    Specimen(
        "sort",
        coarse((6, 15)),
        lambda x: np.sort(x, 1),
        {"stable": sort_grad, "reverse_ties": lambda g, y, x: sort_grad(g, y, x[:, ::-1])[:, ::-1]},
        {"descending": lambda g, y, x: sort_grad(g, y, x, -x)},
    ),
    Specimen(
        "network_with_padding",
        padded_batch,
        network,
        {"off_at_zero": network_grad, "on_at_zero": lambda *a: network_grad(*a, gate=np.greater_equal)},
        {
            "no_gate": lambda *a: network_grad(*a, gate=lambda z, _: 1 + 0 * z),
            "off_by_1e_3": times(network_grad, 1.001),
        },
    ),
    Specimen(
        "wide_network",
        gaussians((400, 30), (30, 500), 500),
        network,
        {"plain": network_grad},
        {"off_by_1e_4": times(network_grad, 1.0001), "one_doubled": times(network_grad, 2, 5000)},
        FULL,
    ),
    Specimen(
        "length_at_zero",
        with_zero_row,
        lambda x: np.sqrt((x * x).sum(1)),
        {"zero_there": length_grad},
        {"nan_at_zero": lambda g, y, x: g[:, None] * x / y[:, None]},
    ),
    Specimen(
        "root_at_zero_is_steep",
        lambda rng: [np.r_[rng.uniform(0.2, 2, 20), 0]],
        lambda x: np.sqrt(abs(x)),
        {
            "infinite": lambda g, y, x: g / np.copysign(2 * y, x),
            "zero": lambda g, y, x: np.where(x == 0, 0, g / np.copysign(2 * y, x)),
        },
        {"halved": lambda g, y, x: g / np.copysign(4 * y, x)},
    ),
    Specimen(
        "hinge",
        coarse(3000),
        lambda x: np.maximum(1 - x, 0).mean(),
        {"plain": hinge_grad},
        {"off_by_1e_3": times(hinge_grad, 1.001), "wrong_margin": lambda g, y, x: -g * (x < 0.4) / x.size},
    ),
    Specimen(
        "three_decimals",
        gaussians(100, scale=3),
        lambda x: np.round(x, 3),
        {"zero": lambda g, y, x: 0 * g},
        dtypes=FULL,
    ),
    Specimen(
        "quantise",
        gaussians(100),
        lambda x: np.round(8 * x) / 8,
        {"zero": lambda g, y, x: 0 * g},
        {"straight_through": lambda g, y, x: g},
    ),
    Specimen(
        "sawtooth",
        coarse(60),
        lambda x: x % 1,
        {"plain": lambda g, y, x: g},
        {"zero": lambda g, y, x: 0 * g},
    ),
]
