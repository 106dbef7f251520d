"""What a gradient check costs for each kind of kernel, the slow ones too. Times are ratios within this run.

    python -m benchmarks.costs [--scale 0.1] [--fused]

--fused adds the right kernels of benchmarks/shipped_kernels.py, with no reference. It needs torch.
"""

import argparse
import sys
import time
import warnings
from collections import namedtuple
from statistics import median

import numpy as np

import optest
from benchmarks import workloads
from benchmarks.checkers import print_table
from benchmarks.workloads import Meter, peak_bytes
from optest.core.dtypes import BFLOAT16
from tests.zoo.specimen import times, working_in

Kind = namedtuple("Kind", "name forward backward arrays is_wrong dtypes", defaults=(False, None))

usual, single = working_in(None), working_in(np.float32)
relu = lambda x: np.maximum(x, 0)
relu_grad = lambda g, y, x: g * (x > 0)
through_16_bits = lambda x: x.astype(np.float16).astype(x.dtype)


def cast(arrays, dtype):
    return [array.astype(dtype) for array in arrays]


def network(x, w, u):
    return relu(x @ w) @ u


def network_grad(g, y, x, w, u):
    inner = (g @ u.T) * (x @ w > 0)
    return inner @ w.T, x.T @ inner, relu(x @ w).T @ g


def one_wrong(count, wrap=lambda kernel: kernel, dtype=np.float64):
    silu = workloads.silu(count)
    backward = times(silu.backward, 1.01, int(np.abs(silu.arrays()[0] - 1).argmin()))
    return wrap(silu.forward), wrap(backward), cast(silu.arrays(), dtype), True


def kinds(side):
    norm, silu = workloads.rms_norm(side, side), workloads.silu(side * side)
    x = silu.arrays()[0].reshape(side, side)
    zeros, tied = np.where(np.arange(side) % 10 == 0, 0, x), x.copy()
    tied[::10, 0::2] = tied[::10, 1::2] = 6 + x[::10, 0::2]
    yield Kind("rms_norm in float64", norm.forward, norm.backward, norm.arrays())
    yield Kind(
        "rms_norm in bfloat16", usual(norm.forward), usual(norm.backward), cast(norm.arrays(), BFLOAT16)
    )
    many = list(np.resize(x, (300, x.size // 300 + 1)))
    sines = lambda *w: sum(map(np.sin, w)), lambda g, y, *w: tuple(g * np.cos(each) for each in w)
    yield Kind("a sum over 300 inputs", *sines, many)
    yield Kind("relu, a tenth at zero", relu, relu_grad, [zeros])
    yield Kind("max pooling, a tenth tied", workloads.max_pool_2x2, workloads.max_pool_2x2_grad, [tied])

    def inside(name, forward, backward, arrays):
        return Kind(f"float32 inside: {name}", single(forward), single(backward), cast(arrays, np.float32))

    yield inside("silu", silu.forward, silu.backward, silu.arrays())
    yield inside("rms_norm", norm.forward, norm.backward, norm.arrays())
    yield inside("a loss", lambda x: np.log(np.exp(x).sum()), lambda g, y, x: g * np.exp(x - y), [x])
    yield inside("relu, a tenth at zero", relu, relu_grad, [zeros])
    weights = [w / len(w) ** 0.5 for w in (x[:, : side // 10 + 1], x[: side // 10 + 1, :8])]
    yield inside("a relu network", network, network_grad, [x[::-1], *weights])
    yield inside("a sum over 300 inputs", *sines, many)
    coarse = single(lambda x, scale: norm.forward(through_16_bits(x), through_16_bits(scale)))
    yield Kind("float16 inside: rms_norm", coarse, single(norm.backward), cast(norm.arrays(), np.float32))
    narrow = cast(norm.arrays(), BFLOAT16)
    yield Kind(
        "only bfloat16: rms_norm", single(norm.forward), single(norm.backward), narrow, False, [BFLOAT16]
    )
    yield Kind("silu, one element wrong by 1%", *one_wrong(side * side))
    yield Kind("the same, float32 inside", *one_wrong(side * side, single, np.float32))


def check(kind):
    """The verdict, the check's seconds, and the kernels' meter."""
    meter, start = Meter(), time.perf_counter()
    try:
        forward, backward = meter.around(kind.forward), meter.around(kind.backward)
        status = optest.gradcheck(forward, kind.arrays, backward=backward, dtypes=kind.dtypes).status
    except optest.CheckError:
        status = "failed"
    if (status == "failed") != kind.is_wrong:
        sys.exit(f"{kind.name}: the verdict is {status}")
    return status, time.perf_counter() - start, meter


def costs(side):
    yield [f"About {side * side:,} elements", "Verdict", "Calls", "Own time", "Bytes an element"]
    for kind in kinds(side):
        status, seconds, meter = check(kind)
        each = peak_bytes(lambda kind=kind: check(kind)) / sum(array.size for array in kind.arrays)
        yield [kind.name, status, meter.calls, f"{seconds / meter.seconds - 1:.1f}", f"{each:.0f}"]


def failing_growth(count):
    yield ["A failing check", "Its time", "The kernels' time", "The one over the other"]
    runs = [[check(Kind("silu", *one_wrong(n))) for _ in range(2)] for n in (count, 10 * count)]
    (_, small, ours), (_, large, theirs) = (min(each, key=lambda run: run[1]) for each in runs)
    growth = large / small, theirs.seconds / ours.seconds
    cells = (f"{ratio:.3g}" for ratio in (*growth, growth[0] / growth[1]))
    yield [f"From {count:,} to {10 * count:,} elements", *cells]


def fused():
    import torch

    from benchmarks.shipped_kernels import FAMILIES

    yield ["Fused kernels", "Passed", "With a warning", "Failed", "Median calls", "Most calls"]
    for label, is_only in (("Any dtype is accepted", False), ("Only the test's dtype", True)):
        statuses, calls = [], []
        for family in FAMILIES:
            for variant in family.right:
                for dtype in (torch.float32, torch.float16, torch.bfloat16):
                    kernel, args = family.kernel(variant), family.arguments(dtype, 0)
                    try:
                        result = optest.gradcheck(kernel, args, dtypes=[dtype] if is_only else None)
                    except optest.CheckError:
                        statuses.append("failed")
                    else:
                        statuses.append(result.status)
                        calls.append(result.calls)
        yield [label, *map(statuses.count, ("passed", "weak", "failed")), f"{median(calls):.0f}", max(calls)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="of each axis' length (default: 1)")
    parser.add_argument("--fused", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", optest.WeakCheckWarning)
    side = 2 * max(round(500 * options.scale), 1)
    for table in (costs(side), failing_growth(side * side), *[fused()] * options.fused):
        print_table(list(table))


if __name__ == "__main__":
    main()
