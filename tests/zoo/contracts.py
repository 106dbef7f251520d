"""Kernels whose formula is right, and that keep or break the rest of the contract."""

import numpy as np

from tests.zoo.specimen import Specimen, gaussians, working_in

usual = working_in(None)
cos_grad = usual(lambda g, y, x: -g * np.sin(x))


def scribbling_on(position):
    def backward(*arrays):
        gradient = cos_grad(*arrays)
        arrays[position][0, 0] = 7
        return gradient

    return backward


def with_a_buffer(clear):
    buffers = {}

    def backward(g, y, x):
        buffer = buffers.setdefault(x.dtype, np.zeros(x.shape, x.dtype))
        buffer[clear] = 0
        buffer += cos_grad(g, y, x)
        return buffer

    return backward


def reading_memory_in_order(g, y, x):
    flat = np.lib.stride_tricks.as_strided(x, (x.size,), (x.itemsize,))
    return cos_grad(g, y, flat.reshape(x.shape))


def shuffled_sum(g, y, b, x):
    return np.random.default_rng().permutation(g).sum(0), g


SPECIMENS = [
    Specimen(
        "cosine",
        gaussians((6, 10)),
        np.cos,
        {
            "reuses_its_buffer": with_a_buffer(slice(None)),
            "column_major": lambda *a: np.asfortranarray(cos_grad(*a)),
        },
        {
            "overwrites_dout": scribbling_on(0),
            "overwrites_out": scribbling_on(1),
            "overwrites_input": scribbling_on(2),
            "stale_last_row": with_a_buffer(slice(-1)),
            "ignores_strides": reading_memory_in_order,
            "flattened": lambda *a: cos_grad(*a).reshape(-1),
            "widened": (lambda *a: cos_grad(*a).astype(np.float64), ("float32", "float16", "bfloat16")),
            "none": lambda *a: None,
        },
        raw=True,
    ),
    Specimen(
        "vector_cosine",
        gaussians(17),
        np.cos,
        {"plain": cos_grad},
        {"ignores_strides": reading_memory_in_order},
        raw=True,
    ),
    Specimen("identity", gaussians((3, 4)), lambda x: x, {"returns_dout": lambda g, y, x: g}, raw=True),
    Specimen("atomic_bias", gaussians(5, (20_000, 5)), np.add, {"any_order": shuffled_sum}),
    Specimen(
        "zero_dimensional",
        gaussians(()),
        np.cos,
        {"plain": cos_grad},
        {"one_element": lambda *a: np.atleast_1d(cos_grad(*a))},
        raw=True,
    ),
]
