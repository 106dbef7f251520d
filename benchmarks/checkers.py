"""optest and four other gradient checkers, each at its defaults, as ``checker(forward, backward, arrays)``.

The kernels are NumPy functions in the registry's convention. A checker rejects by raising.
"""

import importlib
import importlib.util
from functools import partial
from unittest import mock

import numpy as np

import optest
from optest.core.dtypes import BFLOAT16, is_floating

# Paddle's first checker: its step, its limit, and the size below which an error counts as absolute.
CLASSIC_STEP, CLASSIC_LIMIT, CLASSIC_SMALL = 0.005, 0.005, 1e-3
PER_ELEMENT = ("classic", "torch")


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def floating(arrays):
    return [k for k, array in enumerate(arrays) if is_floating(array.dtype)]


def vjp_of(backward, douts, outs, arrays):
    pack = lambda values: tuple(values) if len(values) > 1 else values[0]
    return as_tuple(backward(pack(douts), pack(outs), *arrays))


def with_optest(forward, backward, arrays, outputs=1):
    inputs = {f"X{k}": array for k, array in enumerate(arrays)}
    names = [f"Out{k}" for k in range(outputs)]
    op = optest.register_op("benchmarked", list(inputs), names, replace=True)(forward)
    op.backward(backward)
    test = optest.OpTest()
    test.op_type, test.inputs = op, inputs
    return test.check_grad([f"X{k}" for k in floating(arrays)], names)


def with_classic_rule(forward, backward, arrays):
    """Central differences of the outputs' sum, one element at a time."""
    arrays = [array.copy() for array in arrays]
    outs = as_tuple(forward(*arrays))
    analytic = vjp_of(backward, [np.ones_like(out) for out in outs], outs, arrays)

    def total(array, index, value):
        kept, array[index] = array[index], value
        result = sum(np.sum(out, dtype=np.float64) for out in as_tuple(forward(*arrays)))
        array[index] = kept
        return result

    for k in floating(arrays):
        x, slopes = arrays[k], np.empty(arrays[k].shape)
        for index in np.ndindex(x.shape):
            rise = total(x, index, x[index] + CLASSIC_STEP) - total(x, index, x[index] - CLASSIC_STEP)
            slopes[index] = rise / (2 * CLASSIC_STEP)
        size = np.abs(slopes)
        limit = CLASSIC_LIMIT * np.where(size < CLASSIC_SMALL, 1, size)
        if (
            np.shape(analytic[k]) != x.shape
            or not (np.abs(analytic[k].astype(float) - slopes) <= limit).all()
        ):
            raise AssertionError(f"the gradient of input {k} differs")


def with_torch(forward, backward, arrays, fast_mode):
    import torch

    def tensor(array):
        array = np.array(array, order="C")
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def array(tensor):
        tensor = tensor.detach()
        return (
            tensor.view(torch.int16).numpy().view(BFLOAT16)
            if tensor.dtype == torch.bfloat16
            else tensor.numpy()
        )

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = list(map(array, inputs))
            ctx.outs = as_tuple(forward(*ctx.inputs))
            return tuple(map(tensor, ctx.outs))

        @staticmethod
        def backward(ctx, *douts):
            grads = vjp_of(backward, list(map(array, douts)), ctx.outs, ctx.inputs)
            return tuple(None if grad is None else tensor(grad) for grad in grads)

    inputs = [tensor(a).requires_grad_(is_floating(a.dtype)) for a in arrays]
    # Only to word its message, a failure in fast mode builds both Jacobians: terabytes at real sizes.
    module = importlib.import_module("torch.autograd.gradcheck")
    with mock.patch.object(module, "_run_slow_mode_and_get_error", return_value=""):
        torch.autograd.gradcheck(Kernel.apply, inputs, fast_mode=fast_mode)


def with_jax(forward, backward, arrays):
    import jax
    import jax.test_util

    moving = floating(arrays)

    def filled(values):
        values = iter(values)
        return [np.asarray(next(values)) if k in moving else fixed for k, fixed in enumerate(arrays)]

    def value(*values):
        return as_tuple(forward(*filled(values)))

    def value_and_pullback(*values):
        outs = value(*values)

        def gradients(douts):
            grads = vjp_of(backward, list(map(np.array, douts)), outs, filled(values))
            return tuple(grads[k] for k in moving)

        return outs, gradients

    with jax.enable_x64(True):
        jax.test_util.check_vjp(value, value_and_pullback, tuple(arrays[k] for k in moving))


PEERS = {
    "classic": with_classic_rule,
    "torch": partial(with_torch, fast_mode=False),
    "torch-fast": partial(with_torch, fast_mode=True),
    "jax": with_jax,
}


def add_peers_option(parser):
    framework = lambda name: "numpy" if name == "classic" else name.partition("-")[0]
    installed = [name for name in PEERS if importlib.util.find_spec(framework(name))]
    parser.add_argument(
        "--peers", nargs="*", choices=installed, default=installed, help="default: all that are installed"
    )


def print_table(rows):
    """In Markdown, with the first row as its head."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print(flush=True)
