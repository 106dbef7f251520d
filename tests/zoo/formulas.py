"""Slips in a formula, of the kinds that bug trackers show again and again."""

import numpy as np

from tests.zoo.specimen import (
    FULL,
    Specimen,
    between,
    gaussians,
    logistic,
    probabilities,
    row_mean,
    row_sum,
    times,
)


def embedding_grad(g, y, table, ids, add=np.add.at):
    grad = np.zeros_like(table)
    add(grad, ids, g)
    return grad, None


def nll(x, label):
    kept = label != 3
    return -(np.log(x[np.arange(len(x)), label]) * kept).sum() / int(kept.sum())


def nll_grad(g, y, x, label, kept=None, count=None):
    kept = label != 3 if kept is None else kept
    return -g * (np.eye(x.shape[1], dtype=x.dtype)[label] * kept[:, None]) / x / (
        count or int(kept.sum())
    ), None


def normalise_grad(g, y, x, inside=1e-3, outside=0.0):
    length = np.sqrt(row_sum(x * x) + inside) + outside
    return (g - x * row_sum(g * x) / length**2) / length


def moments_grad(g, y, x, use_variance=1):
    return (g[0][:, None] + use_variance * 2 * g[1][:, None] * (x - row_mean(x))) / x.shape[1]


def cumprod_grad(g, y, x):
    columns = [
        np.where(np.arange(x.shape[1]) == i, 1, x).cumprod(1)[:, i:] * g[:, i:] for i in range(x.shape[1])
    ]
    return np.stack([column.sum(1) for column in columns], 1)


def with_a_zero(rng):
    x = rng.uniform(0.6, 1.4, (4, 6))
    x[2, 1] = 0
    return [x]


def convolve_grad(g, y, x, k, flip=-1):
    return np.convolve(g, k[::flip], "valid"), np.correlate(g, x, "valid")


def solve_grad(g, y, a, b, transposed=True):
    u = np.linalg.solve(a.T if transposed else a, g)
    return -u @ y.T, u


def recurrence(x, decay):
    state, states = 0, []
    for step in x:
        states.append(state := np.tanh(decay * state + step))
    return np.stack(states)


def recurrence_grad(g, y, x, decay, memory=None):
    y, carried, dx = recurrence(x, decay), 0, np.zeros_like(x)
    for t in reversed(range(len(x))):
        dx[t] = (g[t] + carried) * (1 - y[t] ** 2)
        carried = dx[t] * decay * (memory is None or t % memory != 0)
    return dx, (dx[1:] * y[:-1]).sum(0)


softsign_grad = lambda g, y, x: g / (1 + abs(x)) ** 2
atan_grad = lambda g, y, x: g / (1 + x * x)
softmax_grad = lambda g, y, x: probabilities(x) * (g - row_sum(g * probabilities(x)))

SPECIMENS = [
    Specimen(
        "channel_scale",
        gaussians((5, 4, 6), (4, 1)),
        np.multiply,
        {"summed": lambda g, y, x, s: (g * s, (g * x).sum((0, 2))[:, None])},
        {
            "broadcast_not_summed": lambda g, y, x, s: (g * s, (g * x)[0, :, :1]),
            "broadcast_averaged": lambda g, y, x, s: (g * s, (g * x).mean((0, 2))[:, None]),
        },
    ),
    Specimen(
        "embedding",
        lambda rng: [rng.standard_normal((300, 8)), np.r_[rng.permutation(300)[:40], 7, 7]],
        lambda table, ids: table[ids],
        {"adds": embedding_grad},
        {"repeats_overwritten": lambda *a: embedding_grad(*a, add=np.ndarray.__setitem__)},
    ),
    Specimen(
        "sum_last_axis",
        gaussians((4, 4, 4)),
        lambda x: x.sum(-1),
        {"expands": lambda g, y, x: np.expand_dims(g, -1) + 0 * x},
        {"negative_axis_off_by_one": lambda g, y, x: np.expand_dims(g, g.ndim - 1) + 0 * x},
    ),
    Specimen(
        "square_product",
        gaussians((7, 7), (7, 7)),
        np.matmul,
        {"plain": lambda g, y, a, b: (g @ b.T, a.T @ g)},
        {"missing_transpose": lambda g, y, a, b: (g @ b.T, g.T @ a)},
    ),
    Specimen(
        "arctan",
        gaussians((9, 14)),
        np.arctan,
        {"plain": atan_grad, "from_output": lambda g, y, x: g * np.cos(y) ** 2},
        {
            "cotangent_ignored": lambda g, y, x: atan_grad(1, y, x),
            "first_row_of_cotangent": lambda g, y, x: atan_grad(g[:1], y, x),
            "cotangent_clipped": lambda g, y, x: atan_grad(g.clip(-5, 5), y, x),
            "output_for_input": lambda g, y, x: atan_grad(g, y, y),
            "off_by_5e_6": times(atan_grad, 1 + 5e-6),
            "off_by_1e_6": (times(atan_grad, 1 + 1e-6), ("float64",)),
            "one_off_by_1e_4": times(atan_grad, 1.0001, 77),
        },
    ),
    Specimen(
        "moments",
        gaussians((6, 11)),
        lambda x: (x.mean(1), x.var(1)),
        {"both": moments_grad},
        {"second_cotangent_dropped": lambda *a: moments_grad(*a, use_variance=0)},
    ),
    Specimen(
        "tempered_softmax",
        gaussians((5, 12)),
        lambda x: probabilities(x / 0.9),
        {"plain": lambda g, y, x: softmax_grad(g, y, x / 0.9) / 0.9},
        {"attr_missing": softmax_grad, "zeros": lambda g, y, x: 0 * x},
    ),
    Specimen(
        "nll",
        lambda rng: [rng.uniform(0.1, 1, (20, 5)), np.arange(20) % 5],
        nll,
        {"plain": nll_grad},
        {
            "ignored_labels_counted": lambda *a: nll_grad(*a, count=20),
            "ignored_labels_learn": lambda *a: nll_grad(*a, kept=np.ones(20, bool), count=16),
            "cotangent_sign_lost": lambda g, *a: nll_grad(abs(g), *a),
        },
    ),
    Specimen(
        "unit_rows",
        gaussians((6, 10)),
        lambda x: x / np.sqrt(row_sum(x * x) + 1e-3),
        {"plain": normalise_grad},
        {"epsilon_outside_root": lambda *a: normalise_grad(*a, inside=0.0, outside=1e-3)},
    ),
    Specimen(
        "cumprod",
        with_a_zero,
        lambda x: x.cumprod(1),
        {"leaves_out": cumprod_grad},
        {
            "divides_by_zero": lambda g, y, x: (g * y)[:, ::-1].cumsum(1)[:, ::-1] / x,
            "zero_at_zero": lambda g, y, x: cumprod_grad(g, y, x) * (x != 0),
        },
    ),
    Specimen(
        "convolve",
        gaussians(40, 5),
        np.convolve,
        {"plain": convolve_grad},
        {"not_flipped": lambda *a: convolve_grad(*a, flip=1), "border": times(convolve_grad, 0.5, [0, -1])},
    ),
    Specimen(
        "ill_conditioned_solve",
        lambda rng: [1 / (np.arange(6)[:, None] + np.arange(6) * 1.1 + 1), rng.standard_normal((6, 2))],
        np.linalg.solve,
        {"plain": solve_grad},
        {
            "not_transposed": lambda *a: solve_grad(*a, transposed=False),
            "off_by_1e_2": times(solve_grad, 1.01),
        },
        ("float64",),
    ),
    Specimen(
        "recurrence",
        lambda rng: [rng.standard_normal((60, 3)), rng.uniform(0.3, 0.9, 3)],
        recurrence,
        {"through_time": recurrence_grad},
        {"truncated": lambda *a: recurrence_grad(*a, memory=32)},
    ),
    Specimen(
        "softplus",
        between(-40, 8, 150),
        lambda x: np.logaddexp(0, x),
        {"cancelling": lambda g, y, x: g * (1 - np.exp(-y)), "plain": lambda g, y, x: g * logistic(x)},
        {"zero_below_minus_12": lambda g, y, x: g * logistic(x) * (x > -12)},
    ),
    Specimen(
        "softsign_large",
        gaussians((331, 397)),
        lambda x: x / (1 + abs(x)),
        {"plain": softsign_grad},
        {
            "last_partial_block": times(softsign_grad, 0, slice(-(331 * 397 % 32), None)),
            "one_off_by_1e_2": times(softsign_grad, 1.01, 99_991),
        },
        FULL,
    ),
    Specimen(
        "scalar_cube",
        lambda rng: [rng.uniform(0.5, 2)],
        lambda x: x**3,
        {"plain": lambda g, y, x: 3 * g * x * x},
        {"is_the_loss": lambda g, y, x: 3 * x * x, "off_by_1e_5": lambda g, y, x: 3.00003 * g * x * x},
    ),
]
